"""The built-in sampler and its two engines. A step schedules a pass, runs it, and finishes what has ended."""

import asyncio
import inspect
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pawl.model.grammar import Grammars
from pawl.model.hardware import free_memory
from pawl.model.linear import Factors, applying
from pawl.model.lora import Adapter, copy_adapter
from pawl.model.policy import Policy
from pawl.sampling.kv_cache import KvCache
from pawl.sampling.model_runner import ModelRunner
from pawl.sampling.sample import Sequence, Snapshot, sample
from pawl.sampling.scheduler import Limits, ScheduledBatch, Scheduler
from pawl.threads import ModelThread
from pawl.types import Request, Tokens, Turn

_ARRIVAL_GAP = 0.005
"""Seconds between the requests of one batch, when they come over a network."""


class BuiltinSampler:
    """Requests come from the event loop, and the engine's steps run on the model's thread."""

    replicas = 1

    def __init__(
        self,
        policy: Policy,
        model_thread: ModelThread,
        limits: Limits,
        decode: Callable[[list[int]], str],
        serving: bool = False,
        grammars: Callable[[], Grammars] | None = None,
    ) -> None:
        """When `serving`, requests trickle in, and there is no trainer to leave the cache's memory to."""
        self._policy, self._model_thread, self._limits, self._serving = policy, model_thread, limits, serving
        self._engine = (Engine if policy.fast else PlainEngine)(policy, limits, decode)
        self._grammars = grammars
        self._watchers: dict[Sequence, Callable[[], None]] = {}
        self._slots: dict[str, Snapshot] = {}
        self._arrivals: list[Sequence] = []
        self._pending: dict[Sequence, asyncio.Future[Turn]] = {}
        self._conversations: set[Hashable] = set()
        self._forgotten: list[Hashable] = []
        self._driver: asyncio.Task[None] | None = None

    async def sample(self, request: Request) -> Turn:
        return await self.run(self.sequence(request, self._slots[request.slot]))

    def sequence(self, request: Request, snapshot: Snapshot) -> Sequence:
        if not request.params.grammar:
            return Sequence(request, snapshot)
        assert self._grammars is not None
        return Sequence(request, snapshot, self._grammars().matcher(request.params.grammar))

    async def run(self, sequence: Sequence, watch: Callable[[], None] | None = None) -> Turn:
        """`watch` is called between steps, which is when `sequence` can be read."""
        if watch:
            self._watchers[sequence] = watch
        self._pending[sequence] = turn = asyncio.get_running_loop().create_future()
        self._arrivals.append(sequence)
        if sequence.conversation is not None:
            self._conversations.add(sequence.conversation)
        if self._driver is None:
            # It starts after the tasks that are ready now, so requests made together are batched the same way
            # every time. Exact resume needs that: the shape of a batch changes the last bits of its results.
            self._driver = asyncio.create_task(self._drive())
        try:
            return await turn
        finally:
            sequence.abandoned = True
            self._pending.pop(sequence, None)
            self._watchers.pop(sequence, None)

    async def update(self, slot: str, adapter: Adapter, version: int = 0) -> None:
        copy = await self._model_thread(copy_adapter, adapter, self._policy.device, self._policy.dtype)
        self._slots[slot] = Snapshot(copy, version)

    def forget(self, conversation: Hashable) -> None:
        if conversation in self._conversations:
            self._conversations.remove(conversation)
            self._forgotten.append(conversation)
            self._rest()

    async def _drive(self) -> None:
        try:
            arrived = 0
            while self._serving and arrived < (arrived := len(self._arrivals)) < self._limits.batch_size:
                await asyncio.sleep(_ARRIVAL_GAP)  # on the plain path, latecomers would wait for the whole batch
            while self._pending:
                news, self._arrivals, self._forgotten = (self._arrivals, self._forgotten), [], []
                for sequence in await self._model_thread(self._engine.step, *news):
                    turn = self._pending.pop(sequence, None)
                    if turn and not turn.done():
                        turn.set_result(sequence.turn())
                for watch in self._watchers.values():
                    watch()
        except Exception as error:
            self._engine.rest()
            traceback.clear_frames(error.__traceback__)  # which would keep the whole cache alive
            for turn in self._pending.values():
                if not turn.done():
                    turn.set_exception(error)
        finally:
            self._driver = None
            self._rest()

    def _rest(self) -> None:
        """The cache lives only while there is work, which leaves its memory to the trainer in between."""
        if self._driver is None and not self._conversations and not self._serving:
            self._forgotten = []
            self._engine.rest()


CUDA_SHARE = 0.9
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

    def _run(self, snapshot: Snapshot, batch: ScheduledBatch, cache: KvCache) -> None:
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
            capacity = int(CUDA_SHARE * free_memory(storage.device)) - self._workspace
        return Scheduler(KvCache(storage, capacity, keep_finished=limits.batch_size), limits)


_KEYWORDS = ("cache", "past_key_values", "cache_params")  # it varies with the architecture and the library's version


class PlainEngine:
    """The model's own cache, over a left-padded batch. It suits any architecture.

    A group's prompt is still computed once. Finished rows leave, but new ones wait until the whole batch is done.
    Nothing is kept between turns: these caches cannot in general be cut back to where a template rewrites the history,
    nor be joined into a new batch.
    """

    def __init__(self, policy: Policy, limits: Limits, decode: Callable[[list[int]], str]) -> None:
        self._policy, self._limits, self._decode = policy, limits, decode
        parameters = inspect.signature(policy.decoder.forward).parameters
        self._keyword = next(keyword for keyword in _KEYWORDS if keyword in parameters)
        self._cache: Any = None
        self.rest()

    @torch.inference_mode()
    def step(self, arrivals: list[Sequence], forgotten: Iterable[Hashable] = ()) -> list[Sequence]:
        """Returns the sequences that ended."""
        self._waiting += arrivals
        if not self._rows:
            self._admit()
        if not self._rows:
            return []
        with applying(self._policy.projections, self._factors):
            hidden = self._prefill() if self._cache is None else self._extend()
        sample(self._policy.head.logits(hidden), self._rows, self._decode)
        ended = [sequence for sequence in self._rows if sequence.is_over]
        for sequence in ended:
            del self._rows[sequence]
        if not self._rows:
            self._cache = None
        return ended

    def rest(self) -> None:
        """Drop the cache and any sequences."""
        self._waiting: deque[Sequence] = deque()
        self._rows: dict[Sequence, int] = {}
        self._factors: list[Factors | None] = []
        self._cache = None
        self._mask = torch.empty(0)

    def _admit(self) -> None:
        """A batch has one adapter, and room for its longest prompt and answer in every row."""
        limits, prompts, batch = self._limits, dict[Tokens, int](), list[Sequence]()
        while self._waiting and len(batch) < limits.batch_size:
            sequence = self._waiting[0]
            if not sequence.abandoned:
                wider = [*batch, sequence]
                longest = max(len(row.prompt) for row in wider) + max(row.params.max_tokens for row in wider)
                fits = len(wider) * longest <= limits.cache_tokens and sequence.snapshot is wider[0].snapshot
                can_prefill = sequence.prompt in prompts or sum(map(len, prompts)) < limits.prefill_tokens
                if batch and not (fits and can_prefill):
                    break
                self._rows[sequence] = prompts.setdefault(sequence.prompt, len(prompts))
                batch = wider
            self._waiting.popleft()
        if batch:
            self._factors = self._policy.factors(batch[0].snapshot.adapter)

    def _prefill(self) -> Tensor:
        prompts = list(dict.fromkeys(sequence.prompt for sequence in self._rows))
        longest = max(map(len, prompts))
        mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        self._mask = torch.tensor(mask, device=self._policy.device)
        return self._run([(0,) * (longest - len(prompt)) + prompt for prompt in prompts])

    def _extend(self) -> Tensor:
        rows = list(self._rows.values())
        if rows != list(range(len(self._mask))):
            self._cache.reorder_cache(torch.tensor(rows, device=self._policy.device))
            self._rows = {sequence: row for row, sequence in enumerate(self._rows)}
        self._mask = pad(self._mask[rows], (0, 1), value=1)
        return self._run([(sequence.sampled[-1],) for sequence in self._rows])

    def _run(self, rows: list[Tokens]) -> Tensor:
        tokens = torch.tensor(rows, device=self._policy.device)
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": self._mask, "position_ids": positions}
        output = self._policy.decoder(**inputs, use_cache=True, **{self._keyword: self._cache})
        self._cache = next(output[keyword] for keyword in _KEYWORDS if keyword in output)
        return output.last_hidden_state[:, -1]
