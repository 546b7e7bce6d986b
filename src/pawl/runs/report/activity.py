"""Whether a command is at work in a run folder. `run.json` cannot tell: a killed run stays `running`."""

import json
import math
import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psutil
from pydantic import TypeAdapter

from pawl.runs.folder import RunFolder

SILENCE = 120
"""Seconds without a heartbeat after which a command counts as killed."""
_SILENCE_IN_LOGS = 3600
"""The same where there is no heartbeat, and only a step's end is a sign of life."""
COST_SHARE = 0.01
"""Of a run's time, for its page. Writing that holds the interpreter's lock, so the run may wait all the while."""


@dataclass(frozen=True)
class Invocation:
    """What it takes, beside the saved settings, to give a command again."""

    command: str
    arguments: tuple[str, ...]
    directory: str
    """Where it was given. Paths in the arguments start from there."""


@dataclass(frozen=True)
class Heartbeat:
    invocation: Invocation
    host: str
    pid: int
    time: float
    seconds: float
    """The run's time so far, over all its commands."""
    interval: float
    """Seconds between two editions of the page."""

    @property
    def is_alive(self) -> bool:
        is_gone = self.host == socket.gethostname() and not psutil.pid_exists(self.pid)
        return not is_gone and time.time() - self.time < SILENCE


def write_heartbeat(folder: RunFolder, invocation: Invocation, seconds: float, interval: float) -> None:
    """It does not wait for the disk, and a failure costs only this beat."""
    beat = Heartbeat(invocation, socket.gethostname(), os.getpid(), time.time(), round(seconds, 2), interval)
    staged = folder.heartbeat.with_suffix(".new")
    with suppress(OSError):
        staged.write_text(json.dumps(asdict(beat)), encoding="utf-8")
        staged.replace(folder.heartbeat)


def read_heartbeat(folder: RunFolder) -> Heartbeat | None:
    try:
        return TypeAdapter(Heartbeat).validate_python(json.loads(folder.heartbeat.read_bytes()))
    except (OSError, ValueError):
        return None


@dataclass(frozen=True)
class Activity:
    status: str
    """As in `run.json`, or `killed`. A command that is still loading its model is `running`."""
    seconds: float
    invocation: Invocation | None
    """The latest, if it did not finish."""
    page: Path
    """The one that the command rewrites."""
    longest_silence: float
    """Seconds that may pass between two editions of that page."""
    read_at: float = field(default_factory=time.monotonic)

    def overdue_at(self) -> float:
        """When the edition after the one being written should have come. A slow one puts off the next."""
        return time.time() + self.longest_silence + 2 * (time.monotonic() - self.read_at) / COST_SHARE


def read_activity(folder: RunFolder, manifest: Mapping[str, Any]) -> Activity:
    status = str(manifest.get("status", ""))
    seconds = folder.seconds if manifest else 0.0
    for worked_in in _commanded_from(folder, manifest):
        if beat := read_heartbeat(worked_in):
            if beat.is_alive:
                status = "running"
            elif status == "running":
                status = "killed"
            if manifest.get("command") == "sft" and math.isfinite(beat.seconds):
                seconds = max(seconds, beat.seconds)
            return Activity(status, seconds, beat.invocation, worked_in.report, SILENCE + 3 * beat.interval)
    if status == "running" and _seconds_since_a_write(folder) > _SILENCE_IN_LOGS:
        status = "killed"
    invocation = None
    with suppress(ValueError):
        invocation = TypeAdapter(Invocation).validate_python(manifest.get("resume"))
    return Activity(status, seconds, invocation, folder.report, _SILENCE_IN_LOGS)


def _commanded_from(folder: RunFolder, manifest: Mapping[str, Any]) -> list[RunFolder]:
    """The folders whose command may be the one that works in this one."""
    is_running = manifest.get("status") == "running"
    if manifest.get("command") == "sft":  # until GRPO begins, the warm start stands for the whole run
        is_all_there_is = not (folder.path.parent / "run.json").exists()
        return [RunFolder(folder.path.parent), folder] if is_running or is_all_there_is else [folder]
    return [folder, folder.owner] if is_running else [folder]


def _seconds_since_a_write(folder: RunFolder) -> float:
    files = [folder.path / "run.json", *folder.path.glob("metrics.jsonl"), *folder.path.glob("*/*/metrics.jsonl")]
    return time.time() - max(file.stat().st_mtime for file in files)
