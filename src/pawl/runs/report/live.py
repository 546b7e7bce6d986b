"""Rewriting `report.html` while a run goes on, from a thread of its own."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path

from pawl.errors import PawlError, WarnOnce
from pawl.runs.folder import RunFolder
from pawl.runs.report.activity import COST_SHARE, Invocation, write_heartbeat
from pawl.runs.report.page import rewrite_page

log = logging.getLogger(__name__)

BEAT = 5.0
"""Seconds between heartbeats, and before the first page."""
SHORTEST_INTERVAL = 15.0
_BUSY_SHARE = 0.1
"""As `COST_SHARE` is for processor time, so this is for wall time, which on a slow disk is mostly waiting."""
_AGE_SHARE, _LONGEST_FOR_AGE = 0.02, 120.0
"""A page is megabytes, and an older run changes less from one minute to the next."""

_followed: set[Path] = set()


def interval_after(cpu_seconds: float, wall_seconds: float, age: float) -> float:
    """The wait after a page that took this long, in a command that is `age` seconds old."""
    for_age = min(_AGE_SHARE * age, _LONGEST_FOR_AGE)
    return max(SHORTEST_INTERVAL, for_age, cpu_seconds / COST_SHARE, wall_seconds / _BUSY_SHARE)


@contextmanager
def kept_current(folder: RunFolder, command: str, arguments: Sequence[str] = ()) -> Iterator[None]:
    """For the command that has claimed the folder. Once the block has ended, it writes no further page."""
    invocation = Invocation(command, tuple(arguments), _directory())
    follower = _Follower(folder, invocation)
    _followed.add(folder.path)
    try:
        follower.start()
        yield
    except BaseException:
        with suppress(OSError, PawlError):  # a full disk must not hide why the run ended
            begun = folder if folder.manifest else folder.warm_start()
            if begun.manifest.get("status") == "running" or (begun is not folder and begun.manifest):
                begun.record(resume=asdict(invocation))
        raise
    finally:
        _followed.discard(folder.path)
        follower.stop()


def warm_start_kept_current(folder: RunFolder) -> AbstractContextManager[None]:
    """Under `pawl sft` it has a page of its own. Under any other command, that command's page shows it."""
    if folder.path.parent not in _followed:
        return kept_current(folder, "sft")
    with suppress(OSError):
        folder.report.unlink(missing_ok=True)  # it says that the warm start has stopped
    return nullcontext()


def _directory() -> str:
    try:
        return str(Path.cwd())
    except OSError:  # it has been deleted
        return ""


class _Follower:
    """The heartbeat has its own thread, as a page of a very long run may take longer than the silence allowed."""

    def __init__(self, folder: RunFolder, invocation: Invocation) -> None:
        self._folder, self._invocation = folder, invocation
        self._earlier, self._began = folder.seconds, time.monotonic()
        self._interval = SHORTEST_INTERVAL
        self._ended, self._warn_once = threading.Event(), WarnOnce(log)
        self._threads = [
            threading.Thread(target=self._keep_beating, name="pawl-heartbeat", daemon=True),
            threading.Thread(target=self._keep_writing, name="pawl-report", daemon=True),
        ]

    def start(self) -> None:
        self._beat()
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._ended.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        with suppress(OSError):
            self._folder.heartbeat.unlink(missing_ok=True)

    @property
    def _age(self) -> float:
        return time.monotonic() - self._began

    def _beat(self) -> None:
        write_heartbeat(self._folder, self._invocation, self._earlier + self._age, self._interval)

    def _keep_beating(self) -> None:
        while not self._ended.wait(BEAT):
            self._beat()

    def _keep_writing(self) -> None:
        wait = BEAT
        while not self._ended.wait(wait):
            if any((path / "run.json").exists() for path in (self._folder.path, self._folder.sft)):
                cpu, wall = time.thread_time(), time.monotonic()
                self._write()
                wait = self._interval = interval_after(time.thread_time() - cpu, time.monotonic() - wall, self._age)

    def _write(self) -> None:
        try:
            rewrite_page(self._folder.path, self._folder.report)
        except Exception as error:
            self._warn_once("report.html could not be updated (%s: %s). The run goes on.", type(error).__name__, error)
