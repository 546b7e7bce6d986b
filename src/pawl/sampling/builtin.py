"""The built-in engine as a Sampler: requests come from the event loop, and steps run on the model's thread."""

import asyncio
import traceback
from collections.abc import Callable, Hashable

from pawl.episode import Turn
from pawl.model.lora import Adapter, copy_adapter
from pawl.model.policy import Policy
from pawl.sampling.engine import Engine
from pawl.sampling.plain_engine import PlainEngine
from pawl.sampling.sampler import Request
from pawl.sampling.scheduler import Limits
from pawl.sampling.sequence import Sequence, Snapshot
from pawl.threads import Worker

_ARRIVAL_GAP = 0.005
"""Seconds between the requests of one batch, when they come over a network."""


class BuiltinSampler:
    replicas = 1

    def __init__(
        self, policy: Policy, worker: Worker, limits: Limits, decode: Callable[[list[int]], str], serving: bool = False
    ) -> None:
        """When `serving`, requests trickle in, and there is no trainer to leave the cache's memory to."""
        self._policy, self._worker, self._limits, self._serving = policy, worker, limits, serving
        self._engine = (Engine if policy.fast else PlainEngine)(policy, limits, decode)
        self._watchers: dict[Sequence, Callable[[], None]] = {}
        self._slots: dict[str, Snapshot] = {}
        self._arrivals: list[Sequence] = []
        self._pending: dict[Sequence, asyncio.Future[Turn]] = {}
        self._conversations: set[Hashable] = set()
        self._forgotten: list[Hashable] = []
        self._driver: asyncio.Task[None] | None = None

    async def sample(self, request: Request) -> Turn:
        return await self.run(Sequence(request, self._slots[request.slot]))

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
        copy = await self._worker(copy_adapter, adapter, self._policy.device, self._policy.dtype)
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
                for sequence in await self._worker(self._engine.step, *news):
                    if (turn := self._pending.pop(sequence, None)) and not turn.done():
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
