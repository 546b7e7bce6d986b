"""From logits to the next token of each sequence."""

import torch
from torch import Tensor

from pawl.sampling.sampler import Decoding
from pawl.sampling.sequence import Sequence


def draw(logits: Tensor, sequences: list[Sequence], decoding: Decoding) -> tuple[list[int], list[float]]:
    """`logits` is [sequences, vocabulary] in float32, and is overwritten.

    The log-probabilities are after temperature and before everything else, which is what the trainer computes.
    """
    if decoding.temperature not in (0, 1):
        logits /= decoding.temperature
    logprobs = logits.log_softmax(dim=-1)
    if decoding.repetition_penalty != 1:
        _penalise(logits, sequences, decoding.repetition_penalty)
    if too_short := [row for row, sequence in enumerate(sequences) if len(sequence.sampled) < decoding.min_tokens]:
        stop_ids = torch.tensor(sorted(decoding.stop_ids), dtype=torch.long, device=logits.device)
        logits[torch.tensor(too_short, device=logits.device)[:, None], stop_ids] = -torch.inf
    if decoding.temperature == 0:
        tokens = logits.argmax(dim=-1, keepdim=True)
    else:
        cumulative = keep_likeliest(logits.softmax(dim=-1), decoding).cumsum_(dim=-1)
        points = torch.tensor([[1 - sequence.random.random()] for sequence in sequences], device=logits.device)
        tokens = torch.searchsorted(cumulative, points * cumulative[:, -1:]).clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


def keep_likeliest(probabilities: Tensor, decoding: Decoding) -> Tensor:
    """Zero what top-k, then top-p, then min-p leave out. Each comes down to a floor on the probability."""
    vocabulary = probabilities.shape[1]
    if 0 < decoding.top_k < vocabulary:
        probabilities *= probabilities >= probabilities.topk(decoding.top_k).values[:, -1:]
    if decoding.top_p < 1:
        probabilities *= probabilities >= _nucleus_floor(probabilities, decoding.top_p)
    if decoding.min_p > 0:
        probabilities *= probabilities >= decoding.min_p * probabilities.amax(dim=-1, keepdim=True)
    return probabilities


def _nucleus_floor(probabilities: Tensor, top_p: float, candidates: int = 256) -> Tensor:
    """Sorting a whole vocabulary is slow and seldom needed, so look further only in the rows that need it."""
    likeliest = probabilities.topk(min(candidates, probabilities.shape[1])).values
    short = likeliest.cumsum(dim=-1) < top_p * probabilities.sum(dim=-1, keepdim=True)
    floor = likeliest.gather(1, short[:, :-1].sum(dim=-1, keepdim=True))
    if candidates < probabilities.shape[1] and (unreached := short[:, -1]).any():
        floor[unreached] = _nucleus_floor(probabilities[unreached], top_p, candidates * 32)
    return floor


def _penalise(logits: Tensor, sequences: list[Sequence], penalty: float) -> None:
    seen = [[*sequence.prompt, *sequence.sampled] for sequence in sequences]
    longest = max(map(len, seen))
    tokens = torch.tensor([row + row[:1] * (longest - len(row)) for row in seen], device=logits.device)
    scores = logits.gather(1, tokens)
    logits.scatter_(1, tokens, torch.where(scores < 0, scores * penalty, scores / penalty))
