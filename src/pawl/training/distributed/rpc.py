"""Joining the processes that a launcher started, and rank 0's calls of methods on the others."""

import asyncio
import atexit
import itertools
import logging
import pickle
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from pawl.errors import PawlError, RunError

log = logging.getLogger(__name__)


@contextmanager
def joined() -> Iterator[Any]:
    """Yields a process group for links. Tensors go through the default group, which uses NCCL between GPUs."""
    try:
        if not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        group = dist.new_group(backend="gloo", timeout=SILENCE)
        dist.barrier(group)
    except (RuntimeError, ValueError) as error:
        fix = "Check the launcher's addresses. With several network interfaces, set GLOO_SOCKET_IFNAME."
        raise RunError(f"The ranks cannot reach each other: {str(error).splitlines()[0]} {fix}") from error
    atexit.unregister(_leave)  # after a failure, NCCL could wait at exit for a rank that is gone
    yield group
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


SILENCE = timedelta(seconds=120)
"""A rank that has not been heard for this long is lost. One whose process ends is missed at once."""
_HEARTBEAT_SECONDS = 5


class Link:
    def __init__(self, group: Any, peer: int, deliver: Callable[[Any], None], ended: Callable[[], None]) -> None:
        """`deliver` gets each message in order, and then `ended` is called, both on a thread of the link's own."""
        self._group, self._peer, self._deliver, self._ended = group, peer, deliver, ended
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=t, name="pawl-link", daemon=True) for t in (self._read, self._write)]
        for thread in self._threads:
            thread.start()

    def send(self, message: Any) -> None:
        self._outbox.put(pickle.dumps(message))

    def close(self) -> None:
        """Waits for the peer to answer, as a thread left inside gloo would abort the process at its exit."""
        self._outbox.put(None)
        for thread in self._threads:
            thread.join()

    def _write(self) -> None:
        """What is ready goes as one list, so that a group's requests are batched. An empty list is a heartbeat."""
        ready: list[bytes | None] = []
        with suppress(RuntimeError):  # the reader reports it
            while None not in ready:
                ready = []
                with suppress(queue.Empty):
                    ready.append(self._outbox.get(timeout=_HEARTBEAT_SECONDS))
                    while True:
                        ready.append(self._outbox.get_nowait())
                payload = torch.frombuffer(bytearray(pickle.dumps(ready)), dtype=torch.uint8)
                dist.send(torch.tensor(len(payload)), self._peer, self._group)
                dist.send(payload, self._peer, self._group)

    def _read(self) -> None:
        received: list[bytes | None] = []
        try:
            with suppress(RuntimeError):
                while None not in received:
                    size = torch.tensor(0)
                    dist.recv(size, self._peer, self._group)
                    payload = torch.empty(int(size), dtype=torch.uint8)
                    dist.recv(payload, self._peer, self._group)
                    received = pickle.loads(payload.numpy().tobytes())
                    for message in filter(None, received):
                        self._deliver(pickle.loads(message))
        finally:
            self._outbox.put(None)
            self._ended()


@dataclass(frozen=True)
class _Call:
    number: int
    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class _Cancel:
    number: int


@dataclass(frozen=True)
class _Return:
    number: int
    value: Any


@dataclass(frozen=True)
class _Farewell:
    """A rank's last message: the job's result, or why it leaves."""

    result: Any = None
    failure: str | None = None


class Workers:
    """Rank 0's side. Any thread may call. Once one rank has failed, every call fails."""

    def __init__(self, group: Any, size: int) -> None:
        self.size = size
        """Rank 0 included."""
        self._numbers, self._lock, self._has_failed = itertools.count(), threading.Lock(), threading.Event()
        self._pending: dict[int, Future[Any]] = {}
        self._failure, self._is_dismissed = "", False
        self._links = {
            rank: Link(group, rank, partial(self._receive, rank), partial(self._fail, _lost(rank)))
            for rank in range(1, size)
        }

    def call(self, rank: int, method: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._failure:
                raise RunError(self._failure)
            self._pending[number := next(self._numbers)] = future
        self._links[rank].send(_Call(number, method, arguments))
        future.add_done_callback(lambda done: self._links[rank].send(_Cancel(number)) if done.cancelled() else None)
        return future

    def call_all(self, method: str, *arguments: Any) -> list[Future[Any]]:
        return [self.call(rank, method, *arguments) for rank in self._links]

    @contextmanager
    def naming_the_lost(self) -> Iterator[None]:
        """A collective that loses a peer raises an error about sockets."""
        try:
            yield
        except RuntimeError as error:
            if self._has_failed.wait(timeout=2):
                raise RunError(self._failure) from error
            raise

    def dismiss(self, result: Any = None, failure: str | None = None) -> None:
        self._is_dismissed = True
        for link in self._links.values():
            link.send(_Farewell(result, failure))
        for link in self._links.values():
            link.close()

    def _receive(self, rank: int, message: _Return | _Farewell) -> None:
        if isinstance(message, _Farewell):
            self._fail(f"Rank {rank} has left: {message.failure}")
        elif future := self._pending.pop(message.number, None):
            with suppress(InvalidStateError):  # it was cancelled
                future.set_result(message.value)

    def _fail(self, cause: str) -> None:
        with self._lock:
            if self._failure or self._is_dismissed:
                return
            self._failure, pending, self._pending = cause, self._pending, {}
        log.warning("%s", cause)  # now, as the launcher is about to end this process too
        self._has_failed.set()
        for future in list(pending.values()):
            with suppress(InvalidStateError):
                future.set_exception(RunError(cause))


async def answer_calls(group: Any, target: Any) -> Any:
    """Another rank's side: await `target`'s methods as rank 0 calls them. Returns the job's result."""
    loop, tasks = asyncio.get_running_loop(), dict[int, asyncio.Task[None]]()
    inbox: asyncio.Queue[_Call | _Cancel | _Farewell | Exception] = asyncio.Queue()

    def deliver(message: Any) -> None:
        loop.call_soon_threadsafe(inbox.put_nowait, message)

    async def answer(call: _Call) -> None:
        value = None
        try:
            value = await getattr(target, call.method)(*call.arguments)
        except Exception as error:
            await inbox.put(error)
            return
        except asyncio.CancelledError:
            pass  # rank 0 ignores the answer, and forgets the call
        finally:
            del tasks[call.number]
        link.send(_Return(call.number, value))

    link = Link(group, 0, deliver, partial(deliver, RunError(_lost(0))))
    try:
        while not isinstance(message := await inbox.get(), _Farewell):
            if isinstance(message, Exception):
                raise message
            if isinstance(message, _Call):
                tasks[message.number] = asyncio.create_task(answer(message))
            elif message.number in tasks:
                loop.call_soon(tasks[message.number].cancel)  # after it has begun
    except BaseException as error:
        link.send(_Farewell(failure=explain(error)))
        raise
    finally:
        link.close()
    if message.failure:
        raise RunError(f"Rank 0 has stopped: {message.failure}")
    return message.result


def explain(error: BaseException) -> str:
    if not isinstance(error, Exception):
        return "it was told to stop."
    return str(error) if isinstance(error, PawlError) else f"{type(error).__name__}: {error}"


def _lost(rank: int) -> str:
    return f"Rank {rank} has died, or cannot be reached. See its log, and go on with --resume on any number of ranks."
