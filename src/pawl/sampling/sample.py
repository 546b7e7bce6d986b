"""A request on its way through the engine, and the draw of its next token."""

import math
import random
from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pawl.errors import CannotLearn
from pawl.model.grammar import Matcher
from pawl.model.logprobs import keep_allowed, keep_likeliest
from pawl.model.lora import Adapter
from pawl.types import Request, SamplingParams, StopReason, Turn

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """An adapter as it was at one version. Cached keys belong to one snapshot, and serve no other."""

    adapter: Adapter
    version: int


class Sequence:
    def __init__(self, request: Request, snapshot: Snapshot, matcher: Matcher | None = None) -> None:
        """`matcher` is for the request's grammar."""
        self.matcher = matcher
        self.prompt, self.params, self.snapshot = request.prompt_ids, request.params, snapshot
        self._random = random.Random(request.seed)
        self.tokens = array("q", self.prompt)
        """The prompt, then what has been sampled."""
        self.conversation = request.conversation
        self.top_logprobs: list[dict[int, float]] = []
        self.sampled: list[int] = []
        self.logprobs: list[float] = []
        self.stop_reason: StopReason | None = None
        self.abandoned = False

    @property
    def is_over(self) -> bool:
        return self.stop_reason is not None or self.abandoned

    def random_point(self) -> float:
        """In (0, 1], one for each token. So a draw depends on the seed and the position, and not on the batch."""
        return 1 - self._random.random()

    def append(self, token: int, logprob: float, decode: Callable[[list[int]], str]) -> None:
        self.tokens.append(token)
        self.sampled.append(token)
        self.logprobs.append(logprob)
        self.stop_reason = reason_to_stop(self.sampled, self.params, decode)
        if self.matcher and not self.stop_reason:
            self.matcher.advance(token)

    def turn(self) -> Turn:
        assert self.stop_reason is not None
        sampled, logprobs, top_logprobs = tuple(self.sampled), tuple(self.logprobs), tuple(self.top_logprobs)
        version, allowed = self.snapshot.version, tuple(self.matcher.masks) if self.matcher else ()
        return Turn(self.prompt, sampled, logprobs, version, self.stop_reason, top_logprobs, allowed=allowed)


def reason_to_stop(sampled: list[int], params: SamplingParams, decode: Callable[[list[int]], str]) -> StopReason | None:
    """Whether the last token ends the answer. Every engine keeps to this one rule."""
    if sampled[-1] in params.stop_ids:
        return "eos"
    strings = params.stop_strings
    if strings and len(sampled) >= params.min_tokens:
        recent = sampled[-max(len(string.encode()) for string in strings) - 1 :]  # a token is a byte or more
        before, now = decode(recent[:-1]), decode(recent)
        if any(now.count(string) > before.count(string) for string in strings):
            return "stop_string"
    return "length" if len(sampled) == params.max_tokens else None


def grouped(sequences: list[Sequence], key: Callable[[Sequence], Key]) -> dict[Key, list[Sequence]]:
    groups: dict[Key, list[Sequence]] = {}
    for sequence in sequences:
        groups.setdefault(key(sequence), []).append(sequence)
    return groups


_BUCKET = 128


def sample(logits: Tensor, rows: dict[Sequence, int], decode: Callable[[list[int]], str]) -> None:
    """Give each sequence a token from its row of `logits`, which are float32 and may be overwritten."""
    for sequences in grouped(list(rows), lambda sequence: sequence.params).values():
        own = [rows[sequence] for sequence in sequences]
        is_all = len(rows) == len(logits) and own == list(range(len(logits)))
        drawn = draw(logits if is_all else logits[_on(logits, own)], sequences)
        for sequence, (token, logprob, *likeliest) in zip(sequences, drawn.tolist(), strict=True):  # the one wait
            if math.isnan(logprob):
                raise CannotLearn("The logits are not finite. Lower train.learning_rate, or set model.dtype: float32.")
            if likeliest:
                half = len(likeliest) // 2
                pairs = zip(likeliest[:half], likeliest[half:], strict=True)
                sequence.top_logprobs.append({int(other): value for other, value in pairs if value > -math.inf})
            sequence.append(int(token), logprob, decode)


def draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """For sequences with the same settings: a token, its log-probability, then any alternatives, then theirs.

    The log-probabilities are after temperature and any grammar, and before all else, as the trainer computes them.
    """
    params = sequences[0].params
    if params.temperature not in (0, 1):
        logits /= params.temperature
    if params.grammar:
        keep_allowed(logits, [sequence.matcher.masks[-1] for sequence in sequences if sequence.matcher])
    logprobs = logits.log_softmax(dim=-1)
    penalty = params.repetition_penalty
    if penalty != 1:
        longest = max(len(sequence.tokens) for sequence in sequences)
        seen = _on(logits, np.stack([np.resize(sequence.tokens, longest) for sequence in sequences]))
        scores = logits.gather(1, seen)
        logits.scatter_(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))
    too_short = [row for row, sequence in enumerate(sequences) if len(sequence.sampled) < params.min_tokens]
    if too_short and params.stop_ids:
        barred = np.add.outer(np.array(too_short) * logits.shape[1], list(params.stop_ids))
        logits.view(-1).index_fill_(0, _on(logits, barred.reshape(-1)), -torch.inf)
    if params.temperature == 0:
        tokens = logits.argmax(dim=-1, keepdim=True)
    else:
        kept = keep_likeliest(logits.softmax(dim=-1), params.top_k, params.top_p, params.min_p)
        tokens = _quantile(kept, _on(logits, [[sequence.random_point()] for sequence in sequences]))
    columns = [tokens, logprobs.gather(1, tokens)]
    if params.top_logprobs:
        columns += reversed(logprobs.topk(min(params.top_logprobs, logits.shape[1])))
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
