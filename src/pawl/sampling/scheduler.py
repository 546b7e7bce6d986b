"""Continuous batching: which tokens each pass computes. Sequences join and leave at any token."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby, islice

from pawl.model.kernels.operands import Chunk
from pawl.model.trie import shared_length
from pawl.sampling.kv_cache import CacheFull, KvCache
from pawl.sampling.sample import Sequence, Snapshot


@dataclass(frozen=True)
class Limits:
    """What bounds the engine's memory. A sequence that is over a limit by itself runs alone."""

    batch_size: int
    cache_tokens: int
    prefill_tokens: int
    """The most prompt tokens in one pass."""
    is_measured: bool = False
    """Whether `cache_tokens` gives way to what a CUDA device is found to have free."""


@dataclass
class ScheduledBatch:
    """One forward pass, under one adapter."""

    chunks: list[Chunk] = field(default_factory=list)
    ready: dict[Sequence, Chunk] = field(default_factory=dict)
    """The sequences that get a token, each from the last hidden state of a chunk."""


class Scheduler:
    """First come, first served. When the cache is full, the newest sequence is put back, to be computed again."""

    def __init__(self, cache: KvCache, limits: Limits) -> None:
        self.cache, self._limits = cache, limits
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._is_full = False
        """Until a sequence ends, there is no use in trying to admit one."""

    def schedule(self) -> dict[Snapshot, ScheduledBatch]:
        """Run all of these, then call `end_pass`."""
        batches: dict[Snapshot, ScheduledBatch] = {}
        budget, done = self._limits.prefill_tokens, 0
        while done < len(self.running) or (budget > 0 and self._admit()) or self._admit_twin():
            sequence = self.running[done]
            try:
                chunk = self.cache.extend(sequence, max(budget, bool(sequence.sampled)))
            except CacheFull:
                self._preempt()
                continue
            done += 1
            batch = batches.setdefault(sequence.snapshot, ScheduledBatch())
            if chunk is not None:
                batch.chunks.append(chunk)
                budget -= len(chunk.tokens) - bool(sequence.sampled)
            if last := self.cache.last_chunk(sequence):
                batch.ready[sequence] = last
        return {snapshot: batch for snapshot, batch in batches.items() if batch.chunks}

    def end_pass(self) -> list[Sequence]:
        """Returns the sequences that ended."""
        self.cache.end_pass()
        ended = [sequence for sequence in self.running if sequence.is_over]
        for sequence in ended:
            self.running.remove(sequence)
            self.cache.release(sequence)
            self._is_full = False
        return ended

    def _admit(self) -> bool:
        while self.waiting and self.waiting[0].abandoned:
            self.waiting.popleft()
        if not self.waiting or len(self.running) >= self._limits.batch_size or (self._is_full and self.running):
            return False
        self._is_full = not self.cache.admit(self.waiting[0], self._forks())
        if not self._is_full:
            self.running.append(self.waiting.popleft())
        return not self._is_full

    def _admit_twin(self) -> bool:
        """The rest of a group adds nothing to a pass that has its prompt."""
        if not (self.running and self.waiting):
            return False
        return self.waiting[0].prompt == self.running[-1].prompt and self._admit()

    def _forks(self) -> Iterable[int]:
        """How much the next in line shares with the two distinct prompts after it."""
        prompts = (prompt for prompt, _ in groupby(sequence.prompt for sequence in islice(self.waiting, 1, None)))
        return (shared_length(self.waiting[0].prompt, prompt) for prompt in islice(prompts, 2))

    def _preempt(self) -> None:
        self.waiting.appendleft(self.running.pop())
        self.cache.release(self.waiting[0])
        self._is_full = True
