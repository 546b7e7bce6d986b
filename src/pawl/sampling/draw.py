"""From logits to the next token of each sequence."""

import torch
from torch import Tensor

from pawl.model.filters import keep_likeliest
from pawl.sampling.sampler import Decoding
from pawl.sampling.sequence import Sequence


def draw(logits: Tensor, sequences: list[Sequence], decoding: Decoding) -> tuple[list[int], list[float]]:
    """`logits` is [sequences, vocabulary] in float32, and is overwritten.

    The log-probabilities are after temperature and before everything else, which is what the trainer computes.
    Alternatives, if they are asked for, are noted on the sequences.
    """
    if decoding.temperature not in (0, 1):
        logits /= decoding.temperature
    logprobs = logits.log_softmax(dim=-1)
    if decoding.alternatives:
        values, ids = logprobs.topk(min(decoding.alternatives, logits.shape[1]))
        for sequence, *likeliest in zip(sequences, ids.tolist(), values.tolist(), strict=True):
            sequence.alternatives.append(dict(zip(*likeliest, strict=True)))
    if decoding.repetition_penalty != 1:
        _penalise(logits, sequences, decoding.repetition_penalty)
    if too_short := [row for row, sequence in enumerate(sequences) if len(sequence.sampled) < decoding.min_tokens]:
        stop_ids = torch.tensor(sorted(decoding.stop_ids), dtype=torch.long, device=logits.device)
        logits[torch.tensor(too_short, device=logits.device)[:, None], stop_ids] = -torch.inf
    if decoding.temperature == 0:
        tokens = logits.argmax(dim=-1, keepdim=True)
    else:
        kept = keep_likeliest(logits.softmax(dim=-1), decoding.top_k, decoding.top_p, decoding.min_p)
        cumulative = kept.cumsum_(dim=-1)
        points = torch.tensor([[1 - sequence.random.random()] for sequence in sequences], device=logits.device)
        tokens = torch.searchsorted(cumulative, points * cumulative[:, -1:]).clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


def _penalise(logits: Tensor, sequences: list[Sequence], penalty: float) -> None:
    seen = [[*sequence.prompt, *sequence.sampled] for sequence in sequences]
    longest = max(map(len, seen))
    tokens = torch.tensor([row + row[:1] * (longest - len(row)) for row in seen], device=logits.device)
    scores = logits.gather(1, tokens)
    logits.scatter_(1, tokens, torch.where(scores < 0, scores * penalty, scores / penalty))
