"""Continuous batching: each step admits the sequences that fit, and gives every running one a token."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch

from pawl.errors import RunError
from pawl.model.lora import Adapter, Folded
from pawl.model.policy import Policy
from pawl.sampling.draw import draw
from pawl.sampling.plain_cache import PlainCache
from pawl.sampling.prefix_cache import PrefixCache
from pawl.sampling.sequence import Sequence, Snapshot

Key = TypeVar("Key", bound=Hashable)

_LONG_ANSWER = 8
"""Folding an adapter costs a few steps, so it waits until an answer has reached this many tokens."""


@dataclass(frozen=True)
class Limits:
    """What bounds the engine's memory. A sequence that is over a limit by itself runs alone."""

    batch_size: int
    cache_tokens: int
    prefill_tokens: int
    """A step admits no more once it has this many prompt tokens to compute."""


class Engine:
    def __init__(self, policy: Policy, limits: Limits, decode: Callable[[list[int]], str]) -> None:
        self._policy, self._limits, self._decode = policy, limits, decode
        self.cache = (
            PrefixCache(policy, limits.cache_tokens, keep_finished=limits.batch_size)
            if policy.shares_prefixes
            else PlainCache(policy, limits.cache_tokens)
        )
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._folded: dict[Snapshot, Adapter | Folded] = {}

    @torch.inference_mode()
    def step(self, arrivals: list[Sequence], forgotten: Iterable[Hashable] = ()) -> list[Sequence]:
        """Returns the sequences that ended."""
        for conversation in forgotten:
            self.cache.forget(conversation)
        self._waiting += arrivals
        self._admit()
        batches = _grouped(self._running, lambda sequence: sequence.snapshot)
        self._folded = {snapshot: folded for snapshot, folded in self._folded.items() if snapshot in batches}
        for snapshot, batch in batches.items():
            if not self._folded and len(batch[0].sampled) >= _LONG_ANSWER:
                self._folded[snapshot] = self._policy.for_decoding(snapshot.adapter)
            with self._policy.using(self._folded.get(snapshot, snapshot.adapter)):
                hidden, owners = self.cache.advance(batch)
            logits, rows = self._policy.head.logits(hidden), dict(zip(batch, owners, strict=True))
            for decoding, alike in _grouped(batch, lambda sequence: sequence.decoding).items():
                tokens, logprobs = draw(logits[[rows[sequence] for sequence in alike]], alike, decoding)
                if any(map(math.isnan, logprobs)):
                    raise RunError("The logits are not finite. Lower train.learning_rate, or set model.dtype: float32.")
                for sequence, token, logprob in zip(alike, tokens, logprobs, strict=True):
                    sequence.append(token, logprob, self._decode)
        by_fate = _grouped(self._running, lambda sequence: bool(sequence.stop_reason or sequence.abandoned))
        self._running, ended = by_fate.get(False, []), by_fate.get(True, [])
        for sequence in ended:
            self.cache.release(sequence)
        return ended

    def _admit(self) -> None:
        prefill = 0
        while self._waiting and len(self._running) < self._limits.batch_size:
            sequence = self._waiting[0]
            if not sequence.abandoned:
                if prefill >= self._limits.prefill_tokens and sequence.prompt != self._running[-1].prompt:
                    break
                if (added := self.cache.admit(sequence)) is None:
                    break
                prefill += added
                self._running.append(sequence)
            self._waiting.popleft()


def _grouped(sequences: list[Sequence], key: Callable[[Sequence], Key]) -> dict[Key, list[Sequence]]:
    groups: dict[Key, list[Sequence]] = {}
    for sequence in sequences:
        groups.setdefault(key(sequence), []).append(sequence)
    return groups
