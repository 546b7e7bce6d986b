"""Which thread runs what.

A job uses three. The event loop has its own, so that pawl works where a loop is already running, as in a notebook.
A `Worker` owns the model. The thread that called pawl is kept for the user's synchronous functions, because
much existing reward code (`signal.alarm`, SQLite connections) works only where it was imported.
"""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_Errands = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
_errands: contextvars.ContextVar[_Errands | None] = contextvars.ContextVar("errands", default=None)


def run(job: Coroutine[Any, Any, T]) -> T:
    """Run `job` to its end, and serve its `on_calling_thread` calls meanwhile."""
    errands: _Errands = queue.SimpleQueue()
    started: Future[asyncio.Task[Any]] = Future()
    outcome: Future[T] = Future()

    async def main() -> T:
        _errands.set(errands)
        task = asyncio.ensure_future(job)
        started.set_result(task)
        return await task

    def host_loop() -> None:
        _settle(outcome, lambda: asyncio.run(main()), BaseException)
        errands.put(None)

    thread = threading.Thread(target=host_loop, name="pawl-loop", daemon=True)
    thread.start()
    try:
        _serve(errands, Exception)
    except BaseException:
        if not (task := started.result()).done():
            task.get_loop().call_soon_threadsafe(task.cancel)
        thread.join()
        raise
    return outcome.result()


async def on_calling_thread(function: Callable[[], T]) -> T:
    """Call `function` on the thread that entered `run`, or on any spare thread under a loop that is not ours."""
    if (errands := _errands.get()) is None:
        return await asyncio.to_thread(_call, function)
    result: Future[T] = Future()
    errands.put((function, result))
    return await asyncio.wrap_future(result)


def on_daemon_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    with DaemonThread() as thread:
        return thread(function)


class DaemonThread:
    """For user code that may get stuck: Python would wait at exit for a pool's thread. Calls run in order."""

    def __init__(self) -> None:
        self._errands: _Errands = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(self._errands, BaseException), name="pawl-user", daemon=True).start()

    def __call__(self, function: Callable[[], T]) -> asyncio.Future[T]:
        result: Future[T] = Future()
        self._errands.put((function, result))
        return asyncio.wrap_future(result)

    def __enter__(self) -> "DaemonThread":
        return self

    def __exit__(self, *_: object) -> None:
        self._errands.put(None)


async def all_of(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure ends the rest, and each is cancelled once and can clean up."""
    if not (tasks := [asyncio.ensure_future(job) for job in jobs]):
        return []
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        return [task.result() for task in tasks if task.done()]  # unless all are done, one of these raises
    except BaseException:
        await cancel(tasks)
        raise


async def to_the_end(job: Awaitable[T]) -> T:
    """For saving work on the way out, which a further signal must not cut short."""
    task = asyncio.ensure_future(job)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()


async def cancel(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel `tasks`, and wait until they have cleaned up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Slots:
    """A limit on calls at once. A semaphore serves only one event loop, and a job can outlive several."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._current: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    def __call__(self) -> asyncio.Semaphore:
        if (loop := asyncio.get_running_loop()) not in self._current:
            self._current = {loop: asyncio.Semaphore(self._count)}
        return self._current[loop]


def on_passing_thread(function: Callable[[], T]) -> T:
    """For tensor work before there is a `Worker`. The thread's OpenMP team ends with it."""
    with ThreadPoolExecutor(max_workers=1) as thread:
        return thread.submit(function).result()


def _serve(errands: _Errands, caught: type[BaseException]) -> None:
    while (errand := errands.get()) is not None:
        function, result = errand
        if result.set_running_or_notify_cancel():
            _settle(result, function, caught)


def _settle(future: Future[T], function: Callable[[], T], caught: type[BaseException]) -> None:
    try:
        future.set_result(_call(function))
    except caught as error:
        future.set_exception(error)


def _call(function: Callable[..., T], *arguments: Any) -> T:
    """asyncio cannot put a StopIteration in a future, and would wait for that future for ever."""
    try:
        return function(*arguments)
    except StopIteration as error:
        raise RuntimeError("StopIteration: next() was called on an iterator with nothing left") from error


class Worker:
    """The one thread that touches tensors.

    Besides keeping the event loop free, this leaves OpenMP with a single team of threads. With a second team on
    another thread it finds more threads than cores and stops spinning, which slows every small operator.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="pawl-model")

    async def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, _call, function, *arguments)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(cancel_futures=True)
