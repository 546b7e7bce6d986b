"""One request on its way through the engine."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from pawl.episode import StopReason, Turn
from pawl.model.lora import Adapter
from pawl.sampling.sampler import Request


@dataclass(frozen=True, eq=False)
class Snapshot:
    """An adapter as it was at one version. Cached keys belong to one snapshot, and serve no other."""

    adapter: Adapter
    version: int


class Sequence:
    def __init__(self, request: Request, snapshot: Snapshot) -> None:
        self.prompt, self.decoding, self.snapshot = request.prompt_ids, request.decoding, snapshot
        self.random = random.Random(request.seed)  # its own stream, so that a draw does not depend on the batch
        self.conversation = request.conversation
        self.alternatives: list[dict[int, float]] = []
        self.sampled: list[int] = []
        self.logprobs: list[float] = []
        self.stop_reason: StopReason | None = None
        self.abandoned = False

    def append(self, token: int, logprob: float, decode: Callable[[list[int]], str]) -> None:
        self.sampled.append(token)
        self.logprobs.append(logprob)
        if token in self.decoding.stop_ids:
            self.stop_reason = "eos"
        elif self._said_stop_string(decode):
            self.stop_reason = "stop_string"
        elif len(self.sampled) == self.decoding.max_tokens:
            self.stop_reason = "length"

    def turn(self) -> Turn:
        assert self.stop_reason is not None
        sampled, logprobs, alternatives = tuple(self.sampled), tuple(self.logprobs), tuple(self.alternatives)
        return Turn(self.prompt, sampled, logprobs, self.snapshot.version, self.stop_reason, alternatives)

    def _said_stop_string(self, decode: Callable[[list[int]], str]) -> bool:
        strings = self.decoding.stop_strings
        if not strings or len(self.sampled) < self.decoding.min_tokens:
            return False
        recent = self.sampled[-max(len(string.encode()) for string in strings) - 1 :]  # a token is a byte or more
        before, now = decode(recent[:-1]), decode(recent)
        return any(now.count(string) > before.count(string) for string in strings)
