"""From logits to the next token of each sequence."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pawl.errors import RunError
from pawl.model.filters import keep_likeliest
from pawl.sampling.sequence import Sequence, grouped

_BUCKET = 128


def sample(logits: Tensor, rows: dict[Sequence, int], decode: Callable[[list[int]], str]) -> None:
    """Give each sequence a token from its row of `logits`, which are float32 and may be overwritten."""
    for sequences in grouped(list(rows), lambda sequence: sequence.decoding).values():
        own = [rows[sequence] for sequence in sequences]
        is_all = len(rows) == len(logits) and own == list(range(len(logits)))
        drawn = draw(logits if is_all else logits[_on(logits, own)], sequences)
        for sequence, (token, logprob, *likeliest) in zip(sequences, drawn.tolist(), strict=True):  # the one wait
            if math.isnan(logprob):
                raise RunError("The logits are not finite. Lower train.learning_rate, or set model.dtype: float32.")
            if likeliest:
                half = len(likeliest) // 2
                sequence.alternatives.append(dict(zip(map(int, likeliest[:half]), likeliest[half:], strict=True)))
            sequence.append(int(token), logprob, decode)


def draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """For sequences with the same settings: a token, its log-probability, then any alternatives, then theirs.

    The log-probabilities are after temperature and before everything else, as the trainer computes them.
    """
    decoding = sequences[0].decoding
    if decoding.temperature not in (0, 1):
        logits /= decoding.temperature
    logprobs = logits.log_softmax(dim=-1)
    if (penalty := decoding.repetition_penalty) != 1:
        longest = max(len(sequence.tokens) for sequence in sequences)
        seen = _on(logits, np.stack([np.resize(sequence.tokens, longest) for sequence in sequences]))
        scores = logits.gather(1, seen)
        logits.scatter_(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))
    too_short = [row for row, sequence in enumerate(sequences) if len(sequence.sampled) < decoding.min_tokens]
    if too_short and decoding.stop_ids:
        barred = np.add.outer(np.array(too_short) * logits.shape[1], list(decoding.stop_ids))
        logits.view(-1).index_fill_(0, _on(logits, barred.reshape(-1)), -torch.inf)
    if decoding.temperature == 0:
        tokens = logits.argmax(dim=-1, keepdim=True)
    else:
        kept = keep_likeliest(logits.softmax(dim=-1), decoding.top_k, decoding.top_p, decoding.min_p)
        tokens = _quantile(kept, _on(logits, [[sequence.random_point()] for sequence in sequences]))
    columns = [tokens, logprobs.gather(1, tokens)]
    if decoding.alternatives:
        columns += reversed(logprobs.topk(min(decoding.alternatives, logits.shape[1])))
    return torch.cat(columns, dim=1)  # float32 holds any token's number exactly


def _quantile(weights: Tensor, points: Tensor) -> Tensor:
    """The token at each point of (0, 1]. A running sum over a whole vocabulary is slow, so a bucket is found first."""
    vocabulary = weights.shape[1]
    if vocabulary % _BUCKET:
        weights = pad(weights, (0, -vocabulary % _BUCKET))
    buckets = weights.unflatten(1, (-1, _BUCKET))
    edges = pad(buckets.sum(dim=2).cumsum(dim=1), (1, 0))
    points = points * edges[:, -1:]
    bucket = (torch.searchsorted(edges, points) - 1).clamp_(0, buckets.shape[1] - 1)
    low, high = edges.gather(1, bucket), edges.gather(1, bucket + 1)
    inside = buckets.take_along_dim(bucket[:, :, None], dim=1)[:, 0].cumsum(dim=1)
    offset = torch.searchsorted(inside, (points - low) / (high - low) * inside[:, -1:])
    return (bucket * _BUCKET + offset).clamp_(max=vocabulary - 1)


def _on(logits: Tensor, values: object) -> Tensor:
    return torch.as_tensor(values).to(logits.device, non_blocking=True)
