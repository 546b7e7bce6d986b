"""Where a step's time goes, and which side waits for the other."""

import asyncio
import time
from collections.abc import Hashable
from typing import Literal

from pawl.episode import Turn
from pawl.model.lora import Adapter
from pawl.sampling.sampler import Request, Sampler

_ROUNDS_TO_ASK = 16
"""An episode that waits for nothing asks for its next turn within this many rounds of the event loop."""


class TimedSampler:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self.replicas = sampler, sampler.replicas
        self._is_idle = asyncio.Event()
        self._state = 0, 0.0, 0.0
        """Requests under way, since when, and the busy seconds before that. One value, as other threads read it."""

    @property
    def busy_seconds(self) -> float:
        requests, since, before = self._state
        return before + (time.perf_counter() - since if requests else 0)

    async def drained(self) -> None:
        """Returns once it has nothing to do. An episode that is waiting for its environment is not waited for."""
        while True:
            for _ in range(_ROUNDS_TO_ASK):
                await asyncio.sleep(0)
            if not self._state[0]:
                return
            self._is_idle.clear()
            await self._is_idle.wait()

    async def sample(self, request: Request) -> Turn:
        self._count(+1)
        try:
            return await self._sampler.sample(request)
        finally:
            self._count(-1)

    async def update(self, slot: str, adapter: Adapter, version: int = 0) -> None:
        await self._sampler.update(slot, adapter, version)

    def forget(self, conversation: Hashable) -> None:
        self._sampler.forget(conversation)

    def _count(self, change: int) -> None:
        self._state = self._state[0] + change, time.perf_counter(), self.busy_seconds
        if not self._state[0]:
            self._is_idle.set()


class Stopwatch:
    def __init__(self, sampler: TimedSampler) -> None:
        self._sampler = sampler

    def start(self) -> None:
        self._laps: dict[str, float] = {}
        self._last, self._busy_before = time.perf_counter(), self._sampler.busy_seconds

    def lap(self, phase: Literal["sync", "sample", "train"]) -> None:
        now = time.perf_counter()
        self._laps[phase], self._last = now - self._last, now

    def metrics(self) -> dict[str, float]:
        step, busy = sum(self._laps.values()), self._sampler.busy_seconds - self._busy_before
        return {
            "step_seconds": step,
            **{f"{phase}_seconds": seconds for phase, seconds in self._laps.items()},
            "trainer_idle": self._laps["sample"] / step,
            "sampler_idle": max(0.0, 1 - busy / step),
        }
