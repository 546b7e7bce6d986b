"""Where a reward function runs, and how a call that takes too long is ended."""

import asyncio
import inspect
from functools import partial

from pawl.config.scoring import RewardSettings
from pawl.config.verifiers import VerifierSettings
from pawl.rewards.calls import Call, Function, Outcome, invoke, invoke_async
from pawl.rewards.decorator import layers
from pawl.rewards.worker import Loader, Worker, timed_out
from pawl.threads import Slots, on_calling_thread, on_daemon_thread

ASYNC_CONCURRENCY = 32


class Runner:
    """Runs calls of `function`. `load` gives it again in another process, and is None if it exists only in this one."""

    def __init__(self, spec: RewardSettings, function: Function, load: Loader | None) -> None:
        self._spec, self._function, self._load = spec, function, load
        self._is_async = any(map(inspect.iscoroutinefunction, layers(function)))
        self._concurrency = spec.concurrency or (ASYNC_CONCURRENCY if self._is_async else 1)
        self._slots = Slots(self._concurrency)
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()

    async def __call__(self, call: Call) -> Outcome:
        async with self._slots():  # before any clock starts
            return await self._run(call)

    def close(self) -> None:
        for worker in [*self._idle, *self._busy]:
            worker.stop()
        self._idle.clear()

    async def _run(self, call: Call) -> Outcome:
        timeout, work = self._spec.timeout, partial(invoke, self._function, call)
        if self._is_async:
            return await _within(timeout, asyncio.ensure_future(invoke_async(self._function, call)))
        if timeout and self._load:
            return await self._in_worker(self._load, call, timeout)
        if isinstance(self._spec, VerifierSettings):
            return work()  # quicker than a change of thread
        if timeout or self._concurrency > 1:
            return await _within(timeout, on_daemon_thread(work))
        return await on_calling_thread(work)

    async def _in_worker(self, load: Loader, call: Call, timeout: float) -> Outcome:
        worker = self._idle.pop() if self._idle else Worker(load)
        self._busy.add(worker)
        try:
            outcome = await on_daemon_thread(partial(worker.call, call, timeout))
        except BaseException:
            worker.stop()
            raise
        finally:
            self._busy.remove(worker)
        if worker.is_running:
            self._idle.append(worker)
        return outcome


async def _within(timeout: float | None, work: asyncio.Future[Outcome]) -> Outcome:
    """Unlike `asyncio.wait_for`, this does not wait for work that ignores its cancellation."""
    try:
        done, _ = await asyncio.wait([work], timeout=timeout)
        return work.result() if done else timed_out(timeout)
    finally:
        work.cancel()
