"""`run.report_to`: copying a run's logs to wandb and TensorBoard.

Each tracker has a process of its own, which is sent lines of JSON. Whatever the library does there (raise, crash, wait
for a network, hook the exit) costs the run a warning and nothing more.
"""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from pawl.config.settings import Config
from pawl.errors import InputError
from pawl.runs.trackers_lines import Line, completions, scalars, verdict_summary
from pawl.warn_once import WarnOnce

log = logging.getLogger(__name__)

TABLE_STEPS = 10
TABLE_GROUPS = 4
BACKLOG = 5000
"""Messages that may wait for a tracker. Further ones are dropped."""
PATIENCE = 60.0
"""Seconds that trackers get to finish once the run has."""


def check_trackers(config: Config) -> None:
    for name in config.run.report_to:
        # A folder called `wandb` in the current directory has a spec too, but no origin.
        if not ((spec := find_spec(name)) and spec.origin):
            fix = f"Run `pip install 'pawl-rl[{name}]'`, or take it out of run.report_to."
            raise InputError(f"run.report_to names {name}, which is not installed. {fix}")


@contextmanager
def open_trackers(config: Config, folder: Path, step: int = 0) -> Iterator["Trackers"]:
    """`step` is how many steps the run in `folder` has taken already."""
    start = {"name": config.run.name, "step": step, "config": config.model_dump(mode="json", by_alias=True)}
    links = []
    for name in dict.fromkeys(config.run.report_to):
        try:
            links.append(_Link(name, folder.absolute() / name, start))
        except OSError as error:
            log.warning("%s could not start (%s). The run goes on without it.", name, error)
    trackers, failed = Trackers(links, step), True
    try:
        yield trackers
        failed = False
    finally:
        trackers.close(failed)


class Trackers:
    """No method but `close` waits for a tracker. With none configured, they do nothing."""

    def __init__(self, links: Sequence["_Link"], step: int) -> None:
        self._links, self._step = links, step
        self._unsent_table: dict[str, Any] | None = None

    def append(self, name: str, lines: Iterable[Line]) -> None:
        """The lines that go into `NAME.jsonl`: `metrics`, `watch`, or one step's `rollouts`."""
        if not self._links:
            return
        if name == "rollouts":
            groups = islice(groupby(lines, lambda line: line["group"]), TABLE_GROUPS)
            if shown := [line for _, group in groups for line in group]:
                self._unsent_table = {"step": (step := shown[0]["step"]), **completions(shown)}
                if step == 1 or step % TABLE_STEPS == 0:
                    self._send_table()
        else:
            for line in lines:
                self._step = line["step"]
                self._send("scalars", step=self._step, values=scalars(name, line))

    def verdict(self, verdict: Line) -> None:
        """What goes into `gate.json`."""
        self._send("verdict", step=self._step, summary=verdict_summary(verdict))

    def close(self, failed: bool) -> None:
        self._send_table()
        self._send("finish", failed=failed)
        deadline = time.monotonic() + PATIENCE
        try:
            for link in self._links:
                link.wait(deadline)
        finally:
            for link in self._links:
                link.kill()

    def _send_table(self) -> None:
        if self._unsent_table:
            self._send("table", **self._unsent_table)
        self._unsent_table = None

    def _send(self, kind: str, **fields: Any) -> None:
        for link in self._links:
            link.send(kind, fields)


class _Link:
    """One tracker's process, with a thread that feeds it and one that passes on what it says."""

    def __init__(self, name: str, folder: Path, start: Mapping[str, Any]) -> None:
        self._name, self._log = name, folder / "pawl.log"
        self._outbox: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._warn_once = WarnOnce(log)
        folder.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pawl.runs.trackers_process", name, str(folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
                encoding="utf-8",
                start_new_session=True,  # Ctrl-C is for the run, which then lets its trackers finish
            )
        self.send("start", start)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        threading.Thread(target=self._feed, daemon=True).start()

    def send(self, kind: str, fields: Mapping[str, Any]) -> None:
        if self._outbox.qsize() < BACKLOG or kind == "finish":
            self._outbox.put(json.dumps([kind, fields]))
        else:
            self._warn("is not keeping up, and will miss steps")

    def wait(self, deadline: float) -> None:
        self._listener.join(max(0, deadline - time.monotonic()))
        if self._listener.is_alive():
            self._warn(f"had not finished {PATIENCE:.0f} seconds after the run, and was stopped")

    def kill(self) -> None:
        self._outbox.put(None)
        self._process.kill()
        self._process.wait()

    def _feed(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            for message in iter(self._outbox.get, None):
                print(message, file=pipe, flush=True)

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            for kind, text in map(json.loads, pipe):
                if kind == "failure":
                    self._warn(f"failed ({text})")
                else:
                    log.info("%s: %s", self._name, text)
        if code := self._process.wait():
            self._warn(f"ended with exit code {code}")

    def _warn(self, what: str) -> None:
        self._warn_once("%s %s. The run and its own logs are not affected. See %s.", self._name, what, self._log)
