"""One request on its way through the engine."""

import random
from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

from pawl.episode import StopReason, Turn
from pawl.model.lora import Adapter
from pawl.sampling.sampler import Decoding, Request

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """An adapter as it was at one version. Cached keys belong to one snapshot, and serve no other."""

    adapter: Adapter
    version: int


class Sequence:
    def __init__(self, request: Request, snapshot: Snapshot) -> None:
        self.prompt, self.decoding, self.snapshot = request.prompt_ids, request.decoding, snapshot
        self._random = random.Random(request.seed)
        self.tokens = array("q", self.prompt)
        """The prompt, then what has been sampled."""
        self.conversation = request.conversation
        self.alternatives: list[dict[int, float]] = []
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
        self.stop_reason = reason_to_stop(self.sampled, self.decoding, decode)

    def turn(self) -> Turn:
        assert self.stop_reason is not None
        sampled, logprobs, alternatives = tuple(self.sampled), tuple(self.logprobs), tuple(self.alternatives)
        return Turn(self.prompt, sampled, logprobs, self.snapshot.version, self.stop_reason, alternatives)


def reason_to_stop(sampled: list[int], decoding: Decoding, decode: Callable[[list[int]], str]) -> StopReason | None:
    """Whether the last token ends the answer. Every engine keeps to this one rule."""
    if sampled[-1] in decoding.stop_ids:
        return "eos"
    if (strings := decoding.stop_strings) and len(sampled) >= decoding.min_tokens:
        recent = sampled[-max(len(string.encode()) for string in strings) - 1 :]  # a token is a byte or more
        before, now = decode(recent[:-1]), decode(recent)
        if any(now.count(string) > before.count(string) for string in strings):
            return "stop_string"
    return "length" if len(sampled) == decoding.max_tokens else None


def grouped(sequences: list[Sequence], key: Callable[[Sequence], Key]) -> dict[Key, list[Sequence]]:
    groups: dict[Key, list[Sequence]] = {}
    for sequence in sequences:
        groups.setdefault(key(sequence), []).append(sequence)
    return groups
