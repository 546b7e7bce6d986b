"""vLLM as a Sampler: which adapter is in which slot, and when an old one can go."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Protocol

import torch

from pawl.episode import Turn
from pawl.model.lora import BASE, Adapter
from pawl.sampling.sampler import Request
from pawl.sampling.vllm.shelf import Shelf, Shelved
from pawl.sampling.vllm.turns import Replica, draw_turn
from pawl.threads import Worker, cancel

log = logging.getLogger(__name__)

Draw = Callable[[Replica], Awaitable[Turn]]


class Backend(Protocol):
    """Where vLLM runs."""

    replicas: int

    async def run(self, draw: Draw, request: Request, adapter: Shelved | None) -> Turn:
        """Call `draw` with a replica that has `adapter`, and again with another if that one fails."""

    async def unload(self, adapter: Shelved) -> bool:
        """Whether it is now certain that nothing will read the adapter's files."""

    def forget(self, conversation: Hashable) -> None: ...


class VllmSampler:
    def __init__(
        self,
        backend: Backend,
        shelf: Shelf,
        worker: Worker,
        dtype: torch.dtype,
        decode: Callable[[list[int]], str],
        for_the_base: Adapter = BASE,
    ) -> None:
        """`for_the_base` is sent in place of no adapter, and must change nothing."""
        self._for_the_base = for_the_base
        self._backend, self._shelf, self._worker, self._dtype, self._decode = backend, shelf, worker, dtype, decode
        self.replicas = backend.replicas
        self._slots: dict[str, tuple[Shelved | None, int]] = {}
        self._users: Counter[Shelved | None] = Counter()
        """An adapter's slot, and the requests that began on it."""
        self._retiring: set[asyncio.Task[None]] = set()

    async def sample(self, request: Request) -> Turn:
        adapter, version = self._slots[request.slot]
        self._users[adapter] += 1
        try:
            draw = partial(draw_turn, request=request, version=version, decode=self._decode)
            return await self._backend.run(draw, request, adapter)
        finally:
            self._release(adapter)

    async def update(self, slot: str, adapter: Adapter, version: int = 0) -> None:
        """This only writes the files. A replica loads them when it gets its first request for them."""
        adapter = adapter or self._for_the_base
        shelved = await self._worker(self._shelf.put, adapter, version, self._dtype) if adapter else None
        self._users[shelved] += 1
        replaced, self._slots[slot] = self._slots.get(slot), (shelved, version)
        if replaced:
            self._release(replaced[0])

    def forget(self, conversation: Hashable) -> None:
        self._backend.forget(conversation)

    async def aclose(self) -> None:
        await cancel(list(self._retiring))
        held = await self._worker(self._shelf.held.copy)  # behind a write that was cancelled too late to stop it
        await asyncio.gather(*map(self._retire, held))
        if self._shelf.held:
            log.warning("A server did not answer, so the adapters that it had were left in %s.", self._shelf.folder)
        self._shelf.close()

    def _release(self, adapter: Shelved | None) -> None:
        self._users[adapter] -= 1
        if adapter and not self._users[adapter]:
            del self._users[adapter]
            self._retiring.add(task := asyncio.create_task(self._retire(adapter)))
            task.add_done_callback(self._retiring.discard)

    async def _retire(self, adapter: Shelved) -> None:
        if await self._backend.unload(adapter):
            await asyncio.to_thread(self._shelf.remove, adapter)
