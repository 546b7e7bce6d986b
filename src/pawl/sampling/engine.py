"""The built-in engine. A step schedules a pass, runs it, and gives a token to every sequence that is ready for one."""

from collections.abc import Callable, Hashable, Iterable
from itertools import accumulate

import torch

from pawl.model.hardware import free_memory
from pawl.model.policy import Policy
from pawl.sampling.kv_cache import KvCache
from pawl.sampling.model_runner import ModelRunner
from pawl.sampling.sample import sample
from pawl.sampling.scheduler import Batch, Limits, Scheduler
from pawl.sampling.sequence import Sequence, Snapshot

_CUDA_SHARE = 0.9
"""Of the free memory. The rest is for fragmentation, and for whatever else runs meanwhile."""


class Engine:
    def __init__(self, policy: Policy, limits: Limits, decode: Callable[[list[int]], str]) -> None:
        assert policy.fast
        self._policy, self._limits, self._decode = policy, limits, decode
        self._runner = ModelRunner(policy, policy.fast)
        self._workspace: int | None = None
        self._put_back: list[Sequence] = []
        self.scheduler: Scheduler | None = None
        """With the cache. There is none while the engine rests."""
        policy.cache_owners.add(self)

    @torch.inference_mode()
    def step(self, arrivals: list[Sequence], forgotten: Iterable[Hashable] = ()) -> list[Sequence]:
        """Returns the sequences that ended."""
        arrivals, self._put_back = self._put_back + arrivals, []
        if self.scheduler is None and not arrivals:
            return []
        scheduler = self.scheduler = self.scheduler or self._wake(arrivals[0].snapshot)
        scheduler.waiting += arrivals
        for conversation in forgotten:
            scheduler.cache.forget(conversation)
        batches = scheduler.schedule()
        self._runner.keep_only({sequence.snapshot for sequence in scheduler.running})
        for snapshot, batch in batches.items():
            self._run(snapshot, batch, scheduler.cache)
        return scheduler.end_pass()

    def rest(self) -> None:
        """Drop the cache and any sequences, which leaves their memory to the trainer. The graphs stay."""
        self.scheduler, self._put_back = None, []
        self._runner.keep_only(set())

    def free_cache(self) -> bool:
        scheduler, self.scheduler = self.scheduler, None
        if scheduler:
            self._put_back = [*scheduler.running, *scheduler.waiting]
        return scheduler is not None

    def _run(self, snapshot: Snapshot, batch: Batch, cache: KvCache) -> None:
        hidden = self._runner.run(snapshot, batch.chunks, cache.storage)
        if not batch.ready:
            return
        rows = {chunk: row for row, chunk in enumerate(dict.fromkeys(batch.ready.values()))}
        ends = dict(zip(batch.chunks, accumulate(len(chunk.tokens) for chunk in batch.chunks), strict=True))
        last = torch.tensor([ends[chunk] - 1 for chunk in rows]).to(hidden.device, non_blocking=True)
        logits = self._policy.head.logits(hidden.index_select(0, last))
        sample(logits, {sequence: rows[chunk] for sequence, chunk in batch.ready.items()}, self._decode)

    def _wake(self, snapshot: Snapshot) -> Scheduler:
        limits, storage = self._limits, self._runner.new_storage()
        capacity = limits.cache_tokens * storage.shape.bytes_per_token(storage.dtype)
        if limits.is_measured:
            if self._workspace is None:
                self._workspace = self._runner.workspace(snapshot, limits.prefill_tokens, limits.batch_size)
            capacity = int(_CUDA_SHARE * free_memory(storage.device)) - self._workspace
        return Scheduler(KvCache(storage, capacity, keep_finished=limits.batch_size), limits)
