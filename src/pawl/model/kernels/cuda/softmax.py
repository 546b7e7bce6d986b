"""The log-probability head's softmax, which reads the logits twice and overwrites them once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pawl.model.kernels.cuda.launch import launch, padded
from pawl.model.kernels.cuda.scores import scaling, score
from pawl.model.kernels.cuda.tiles import LOWEST
from pawl.model.kernels.operands import Scoring

_LANES = 4096


def softmax_(logits: Tensor, scoring: Scoring, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    rows, vocabulary = logits.shape
    normalisers, tops = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    results = normalisers, tops, logits.new_empty(rows, dtype=torch.long)
    settings = logits.stride(0), vocabulary, *scaling(scoring), 1 / temperature
    launch(_softmax, (rows,), logits, *results, *settings, LANES=min(_LANES, padded(vocabulary)), num_warps=16)
    return results


@triton.jit
def _softmax(
    logits: tl.tensor,
    normalisers: tl.tensor,
    tops: tl.tensor,
    likeliest: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    scale: tl.tensor,
    softcap: "tl.tensor | None",
    coldness: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """The likeliest token is kept out of the sum. Where its `p` rounds to 1, the others' sum still gives `p - 1`."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    lane = tl.arange(0, LANES)

    # Each lane has its own best token, and the weight of its others relative to that one.
    best = tl.full([LANES], LOWEST, tl.float32)
    best_token = lane
    rest = tl.zeros([LANES], tl.float32)
    for first in range(0, vocabulary, LANES):
        token = first + lane
        scores, slope = score(tl.load(logits + token, token < vocabulary, 0.0).to(tl.float32), scale, softcap)
        scores = tl.where(token < vocabulary, scores, float("-inf"))
        ratio = tl.exp(-tl.abs(scores - best) * coldness)
        is_better = scores > best
        rest = tl.where(is_better, (rest + 1) * ratio, rest + ratio)
        best = tl.where(is_better, scores, best)
        best_token = tl.where(is_better, token, best_token)

    top = tl.max(best, 0)
    winner = tl.min(tl.where(best == top, best_token, vocabulary), 0)
    others = tl.sum(tl.exp((best - top) * coldness) * tl.where(best_token == winner, rest, rest + 1), 0)
    tl.store(normalisers + row, top * coldness + tl.log(1 + others))
    tl.store(tops + row, top)
    tl.store(likeliest + row, winner)

    highest = 1 / (1 + others)
    for first in range(0, vocabulary, LANES):
        token = first + lane
        scores, slope = score(tl.load(logits + token, token < vocabulary, 0.0).to(tl.float32), scale, softcap)
        excess = tl.where(token == winner, -others, tl.exp((scores - top) * coldness)) * highest
        tl.store(logits + token, excess * slope, token < vocabulary)
