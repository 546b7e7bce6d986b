"""Which thread runs what.

A job uses three. The event loop has its own, so that pawl works where a loop is already running, as in a notebook.
A `ModelThread` owns the model. The thread that called pawl is kept for the user's synchronous functions, because
much existing reward code (`signal.alarm`, SQLite connections) works only where it was imported.
"""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_Calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
_calls: contextvars.ContextVar[_Calls | None] = contextvars.ContextVar("calls", default=None)


class EventLoop:
    """A command's one event loop. It runs on a thread of its own, and only during `run`."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def run(self, job: Coroutine[Any, Any, T]) -> T:
        """Run `job` to its end, and serve its `on_calling_thread` calls meanwhile."""
        calls: _Calls = queue.SimpleQueue()
        started: Future[asyncio.Task[Any]] = Future()
        outcome: Future[T] = Future()

        async def main() -> T:
            _calls.set(calls)
            task = asyncio.ensure_future(job)
            started.set_result(task)
            return await task

        def host_loop() -> None:
            _settle(outcome, lambda: self._runner.run(main()), BaseException)
            calls.put(None)

        thread = threading.Thread(target=host_loop, name="pawl-loop", daemon=True)
        thread.start()
        try:
            _serve(calls, Exception)
        except BaseException:
            task = started.result()
            if not task.done():
                task.get_loop().call_soon_threadsafe(task.cancel)
            thread.join()
            raise
        return outcome.result()

    def __enter__(self) -> "EventLoop":
        return self

    def __exit__(self, *_: object) -> None:
        if not self._runner.get_loop().is_running():  # as it still is after a second Ctrl-C
            on_passing_thread(self._runner.close)


def run(job: Coroutine[Any, Any, T]) -> T:
    with EventLoop() as loop:
        return loop.run(job)


async def on_calling_thread(function: Callable[[], T]) -> T:
    """Call `function` on the thread that entered `run`, or on any spare thread under a loop that is not ours."""
    calls = _calls.get()
    if calls is None:
        return await asyncio.to_thread(_call, function)
    result: Future[T] = Future()
    calls.put((function, result))
    return await asyncio.wrap_future(result)


def on_daemon_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    with DaemonThread() as thread:
        return thread(function)


class DaemonThread:
    """For user code that may get stuck: Python would wait at exit for a pool's thread. Calls run in order."""

    def __init__(self) -> None:
        self._errands: _Calls = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(self._errands, BaseException), name="pawl-user", daemon=True).start()

    def __call__(self, function: Callable[[], T]) -> asyncio.Future[T]:
        result: Future[T] = Future()
        self._errands.put((function, result))
        return asyncio.wrap_future(result)

    def __enter__(self) -> "DaemonThread":
        return self

    def __exit__(self, *_: object) -> None:
        self._errands.put(None)


class DaemonPool(ThreadPoolExecutor):
    """A daemon thread for each call, as a loop's default executor where the user's code may block or get stuck."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        result: Future[T] = Future()
        calls: _Calls = queue.SimpleQueue()
        calls.put((partial(function, *arguments, **keywords), result))
        calls.put(None)
        threading.Thread(target=_serve, args=(calls, BaseException), name="pawl-user", daemon=True).start()
        return result


async def all_of(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure ends the rest, and each is cancelled once and can clean up."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    if not tasks:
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


def on_passing_thread(function: Callable[[], T]) -> T:
    """As for tensor work before there is a `ModelThread`. The thread's OpenMP team ends with it."""
    with ThreadPoolExecutor(max_workers=1) as thread:
        return thread.submit(function).result()


def _serve(calls: _Calls, caught: type[BaseException]) -> None:
    while (call := calls.get()) is not None:
        function, result = call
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


class ModelThread:
    """The one thread that touches tensors.

    Besides keeping the event loop free, this leaves OpenMP with a single team of threads. With a second team on
    another thread it finds more threads than cores and stops spinning, which slows every small operator.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="pawl-model")

    async def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, _call, function, *arguments)

    def __enter__(self) -> "ModelThread":
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(cancel_futures=True)
