"""Continuous batching: each step admits the sequences that fit, and gives every running one a token or a few."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import torch

from pawl.model.policy import Policy
from pawl.model.projections import Adapted
from pawl.model.sizing import STRIDE_SHARE
from pawl.sampling.draw import Draw
from pawl.sampling.plain_cache import PlainCache
from pawl.sampling.prefix_cache import PrefixCache
from pawl.sampling.sequence import Sequence, Snapshot, grouped
from pawl.sampling.stride import Pace, Stride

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
        self._pace = Pace.on(policy.device)
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._forgotten: list[Hashable] = []
        self._adapted: dict[Snapshot, Adapted] = {}
        self._folded: Snapshot | None = None
        self._strides: list[Stride] = []
        self._could_admit = False
        self._is_too_large = False
        """For strides, until a sequence ends."""

    @torch.inference_mode()
    def step(self, arrivals: list[Sequence], forgotten: Iterable[Hashable] = ()) -> list[Sequence]:
        """Returns the sequences that ended."""
        self._waiting += arrivals
        self._forgotten += forgotten
        self._could_admit |= bool(arrivals) and len(self._running) < self._limits.batch_size
        if self._is_time_to_regroup():
            self._settle()
            self._admit()
            self._begin_strides()
        self._prepare_adapters()
        unfinished = [sequence for sequence in self._running if not sequence.stop_reason]
        if self._strides:
            self._advance_strides()
        else:
            self._advance_one_token()
        ended = [sequence for sequence in unfinished if sequence.is_over]
        self._could_admit |= bool(ended)
        if all(sequence.is_over for sequence in self._running):
            self._settle()
        return ended

    def _advance_strides(self) -> None:
        for stride in self._strides:
            with self._adapted[stride.sequences[0].snapshot]:
                stride.advance(self._decode)

    def _advance_one_token(self) -> None:
        for snapshot, batch in self._batches().items():
            with self._adapted[snapshot]:
                hidden, owners = self.cache.advance(batch)
            draw = Draw(batch, 1, self._policy.device)
            draw(self._policy.head.logits(hidden)[owners])
            draw.deliver(self._decode)

    def _batches(self) -> dict[Snapshot, list[Sequence]]:
        return grouped(self._running, lambda sequence: sequence.snapshot)

    def _is_time_to_regroup(self) -> bool:
        if not self._strides or any(stride.is_spent for stride in self._strides):
            return True
        return bool(self._waiting) and self._could_admit and self._strides[0].steps_taken >= self._pace.patience

    def _settle(self) -> None:
        """End the strides, and let go of what has ended or been forgotten meanwhile."""
        while isinstance(self.cache, PrefixCache) and self._strides:
            stride = self._strides.pop()
            self.cache.end_stride(stride.sequences, stride.layout)
        by_fate = grouped(self._running, lambda sequence: sequence.is_over)
        self._running = by_fate.get(False, [])
        for sequence in by_fate.get(True, []):
            self.cache.release(sequence)
            self._is_too_large = False
        while self._forgotten:
            self.cache.forget(self._forgotten.pop())

    def _begin_strides(self) -> None:
        """For every batch or for none, so that all move at one pace."""
        if self._is_too_large or not isinstance(self.cache, PrefixCache):
            return
        batches, pace = self._batches().values(), self._pace
        plans = [
            (batch, layout) for batch in batches if (layout := self.cache.plan_stride(batch, pace.steps, pace.slack))
        ]
        self._is_too_large = sum(layout.size for _, layout in plans) > STRIDE_SHARE * self._limits.cache_tokens
        if len(plans) == len(batches) and not self._is_too_large:
            self._strides = [Stride(self._policy, batch, layout, pace) for batch, layout in plans]

    def _prepare_adapters(self) -> None:
        """Only one is folded at a time, as that takes a copy of the weights."""
        batches = self._batches()
        self._adapted = {key: self._adapted.get(key) or self._policy.adapted(key.adapter) for key in batches}
        if self._folded not in batches and self._policy.footprint.can_fold:
            self._folded = next((key for key, batch in batches.items() if len(batch[0].sampled) >= _LONG_ANSWER), None)
            if self._folded:
                self._adapted[self._folded] = self._policy.adapted(self._folded.adapter, fold=True)

    def _admit(self) -> None:
        prefill, self._could_admit = 0, False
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
