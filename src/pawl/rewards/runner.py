"""One call of a reward function: where it runs, how it is ended if it takes too long, and what it may return."""

import asyncio
import inspect
import json
import math
import os
import reprlib
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection, Pipe
from numbers import Real
from typing import Any

from pawl.config.rewards import RewardSettings, VerifierSettings
from pawl.errors import RunError
from pawl.threads import on_calling_thread, on_daemon_thread
from pawl.types import MAX_SCORE
from pawl.usercode import layers, place_of, summary

Function = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Log:
    """What a function reports beside its scores."""

    extras: dict[str, list[Any]] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras.setdefault(str(column), []).extend(map(_as_json, values))

    def log_metric(self, name: str, value: float) -> None:
        value = float(value)
        if abs(value) <= MAX_SCORE:
            self.metrics.append((str(name), value))


@dataclass(frozen=True, slots=True)
class Call:
    """Plain data, as its outcome is, so that it can run in any process."""

    arguments: dict[str, Any]
    size: int | None = None
    """The length of the list to be returned, or None for a single score."""
    log: Log = field(default_factory=Log)
    takes_mapping: bool = False
    """The single score may come as `{"score": ...}`, with more to be logged beside it."""


@dataclass(frozen=True, slots=True)
class Returned:
    scores: list[float | None]
    """Finite, or None for unscored."""
    log: Log
    applies: bool
    """False if the function itself returned None for every answer."""


@dataclass(frozen=True, slots=True)
class Failed:
    """The function raised, timed out or crashed, which an answer can cause."""

    reason: str


@dataclass(frozen=True, slots=True)
class Malformed:
    """The function returned something other than scores, which is its own bug."""

    reason: str


Outcome = Returned | Failed | Malformed


def invoke(function: Function, call: Call) -> Outcome:
    try:
        return _read(function(**call.arguments), call)
    except (Exception, SystemExit) as error:  # code written by the policy may call exit()
        return _failed(error)


async def invoke_async(function: Function, call: Call) -> Outcome:
    try:
        return _read(await function(**call.arguments), call)
    except (Exception, SystemExit) as error:
        return _failed(error)


def _failed(error: BaseException) -> Failed:
    place = place_of(error)
    return Failed(f"raised {summary(error)}" + (f" at {place}" if place else ""))


def _read(result: Any, call: Call) -> Outcome:
    if call.takes_mapping and isinstance(result, Mapping) and "score" in result:
        values = [result["score"]]
        for name in [name for name in result if name != "score"]:
            call.log.log_extra(name, [result[name]])
            if isinstance(result[name], Real):
                call.log.log_metric(name, result[name])
    elif call.size is None:
        values = [result]
    elif isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable) or _is_scalar_array(result):
        return Malformed(
            f"returned {reprlib.repr(result)}, not a list with a number or None for each completion. "
            "To score one answer at a time, mark it with @pawl.reward"
        )
    elif len(values := list(result)) != call.size:
        return Malformed(f"returned {len(values)} scores for {call.size} completions. It must return one for each")
    scores = []
    for value in values:
        try:
            scores.append(_as_score(value))
        except (TypeError, ValueError, RuntimeError):
            return Malformed(f"returned {reprlib.repr(value)} as a score. A score is a number or None")
    if huge := [score for score in scores if score is not None and MAX_SCORE < abs(score) < math.inf]:
        return Failed(f"returned {huge[0]:g}, and a score must lie within {MAX_SCORE:g} of 0")
    finite = [score if score is not None and math.isfinite(score) else None for score in scores]
    return Returned(finite, call.log, applies=any(score is not None for score in scores))


def _is_scalar_array(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0


def _as_score(value: Any) -> float | None:
    if isinstance(value, str | bytes):  # float() would take "1"
        raise TypeError
    try:
        return None if value is None else float(value)
    except OverflowError:
        return math.inf


def _as_json(value: Any) -> Any:
    """A copy that can be pickled, and written to `rollouts.jsonl`."""
    try:
        text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    except (TypeError, ValueError):
        return repr(value)
    return json.loads(text, parse_constant=str)


ASYNC_CONCURRENCY = 32


Loader = Callable[[], Function]
"""Gives the function. It is pickled, and called in the child."""


class Runner:
    """Runs calls of `function`. `load` gives it again in another process, and is None if it exists only in this one."""

    def __init__(self, spec: RewardSettings, function: Function, load: Loader | None) -> None:
        self._spec, self._function, self._load = spec, function, load
        self._is_async = any(map(inspect.iscoroutinefunction, layers(function)))
        self._concurrency = spec.concurrency or (ASYNC_CONCURRENCY if self._is_async else 1)
        self._slots = asyncio.Semaphore(self._concurrency)
        self._idle: list[RewardProcess] = []
        self._busy: set[RewardProcess] = set()

    async def __call__(self, call: Call) -> Outcome:
        async with self._slots:  # before any clock starts
            return await self._run(call)

    def close(self) -> None:
        for process in [*self._idle, *self._busy]:
            process.stop()
        self._idle.clear()

    async def _run(self, call: Call) -> Outcome:
        timeout, work = self._spec.timeout, partial(invoke, self._function, call)
        if self._is_async:
            return await _within(timeout, asyncio.ensure_future(invoke_async(self._function, call)))
        if timeout and self._load:
            return await self._in_child(self._load, call, timeout)
        if isinstance(self._spec, VerifierSettings):
            return work()  # quicker than a change of thread
        if timeout or self._concurrency > 1:
            return await _within(timeout, on_daemon_thread(work))
        return await on_calling_thread(work)

    async def _in_child(self, load: Loader, call: Call, timeout: float) -> Outcome:
        process = self._idle.pop() if self._idle else RewardProcess(load)
        self._busy.add(process)
        try:
            outcome = await on_daemon_thread(partial(process.call, call, timeout))
        except BaseException:
            process.stop()
            raise
        finally:
            self._busy.remove(process)
        if process.is_running:
            self._idle.append(process)
        return outcome


async def _within(timeout: float | None, work: asyncio.Future[Outcome]) -> Outcome:
    """Unlike `asyncio.wait_for`, this does not wait for work that ignores its cancellation."""
    try:
        done, _ = await asyncio.wait([work], timeout=timeout)
        return work.result() if done else timed_out(timeout)
    finally:
        work.cancel()


def timed_out(seconds: float | None) -> Failed:
    return Failed(f"took longer than its timeout of {seconds:g} s")


class RewardProcess:
    """A child process that runs one reward function, and can be killed whatever that function is doing.

    The child forks at once. One half runs the function. The other waits on a pipe from pawl, and kills the first, with
    all that it started, when pawl writes to the pipe or dies. A thread could not do that: `9**9**9**9` holds the GIL.
    """

    def __init__(self, load: Loader) -> None:
        self._load: Loader | None = load
        self._stopping = threading.Lock()
        self._connection, theirs = Pipe()
        with theirs:
            # Not multiprocessing: its spawn would run the user's script again, and a fork would copy the model.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import main; main({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=2,  # standard output may be promised to --json
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONUNBUFFERED": "1"},
                start_new_session=True,  # Ctrl-C is for pawl, which may want to finish the step
            )

    @property
    def is_running(self) -> bool:
        return self._process.returncode is None

    def call(self, call: Call, timeout: float) -> Outcome:
        """Blocks. After a time-out or a crash, the process is no longer running."""
        if self._load is not None:
            self._start()
        try:
            self._connection.send(call)
            if self._connection.poll(timeout):
                return self._connection.recv()
            failure = timed_out(timeout)
        except (EOFError, OSError):
            failure = Failed("ended the process that it ran in")
        self.stop()
        return failure

    def stop(self) -> None:
        with self._stopping:
            if self.is_running:
                self._process.communicate(b"stop")

    def _start(self) -> None:
        try:
            self._connection.send(self._load)
            problem = self._connection.recv()
        except (EOFError, OSError):
            problem = "The process ended."
        if problem:
            raise RunError(f"A reward with a timeout runs in a process of its own, where it failed to load. {problem}")
        self._load = None


def main(descriptor: int) -> None:
    connection = Connection(descriptor)
    child = os.fork()
    if child == 0:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.set_inheritable(descriptor, False)
        with suppress(EOFError, ConnectionError):
            _serve(connection)
        return
    connection.close()
    with suppress(OSError):
        os.setpgid(child, child)  # in both halves, since either may run first
    os.read(0, 1)
    with suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    os.waitpid(child, 0)
    os._exit(0)


def _serve(connection: Connection) -> None:
    try:
        function = connection.recv()()
    except Exception as error:
        connection.send(summary(error))
        return
    connection.send(None)
    while True:
        connection.send(invoke(function, connection.recv()))
