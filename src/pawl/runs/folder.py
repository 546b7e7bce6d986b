"""The run folder: who may write to it, and what stands where."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pawl.config.yaml_text import parse_yaml
from pawl.errors import InputError, PawlError
from pawl.files import read_text, write_text
from pawl.runs.logs import json_lines
from pawl.verdict.record import Verdict

FORMAT = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.checkpoints = path / "checkpoints"
        self.adapter = path / "adapter"
        self.model = path / "model"
        self.sft = path / "sft"
        self.rounds = path / "rounds"
        self.ledger = path / "ledger.jsonl"
        self.audit = path / "audit.json"
        self.full_audit = path / ".full-audit.json"
        """`pawl audit`'s. It is hidden, so that a run can still begin here."""
        self._answers = path / "answers.jsonl"
        self._manifest = path / "run.json"
        self._gate = path / "gate.json"

    def warm_start(self) -> "RunFolder":
        return RunFolder(self.sft)

    def round(self, number: int) -> "RunFolder":
        """Of `pawl improve`, from 1."""
        return RunFolder(self.rounds / f"{number:03d}")

    @property
    def manifest(self) -> dict[str, Any]:
        """`run.json`; empty if no run has begun here, or if the file is another tool's."""
        manifest = read_json(self._manifest) if self._manifest.is_file() else None
        if not (isinstance(manifest, dict) and isinstance(manifest.get("format"), int)):
            return {}
        if manifest["format"] > FORMAT:
            raise InputError(f"A newer pawl wrote this run (format {manifest['format']}). Upgrade.", str(self.path))
        return manifest

    def read_settings(self) -> dict[str, Any]:
        """`config.yaml` as plain YAML, since the files that it names may have moved."""
        if not self.config.exists():
            return {}
        return parse_yaml(read_text(self.config), lambda line: f"{self.config}:{line}", self.path).values

    def record(self, **fields: Any) -> None:
        write_text(self._manifest, json.dumps({"format": FORMAT} | self.manifest | fields, indent=2) + "\n")

    @contextmanager
    def claimed(self, command: str, resume: bool) -> Iterator[None]:
        """Be the folder's only writer, and leave in `status` how that ended."""
        self.refuse_if_taken(command, resume)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock", blocking=False, thread_local=False).acquire()
        except Timeout:
            raise InputError(
                "Another process is running here. Wait, or choose another run.dir.", str(self.path)
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write here: {error.strerror}. Choose another run.dir.", str(self.path)) from None
        with lock:
            try:
                yield
            except BaseException as error:
                if self.manifest.get("status") == "running":
                    reason = str(error) if isinstance(error, PawlError) else type(error).__name__
                    with suppress(OSError):  # a full disk must not hide why the run ended
                        self.record(status="failed" if isinstance(error, Exception) else "interrupted", reason=reason)
                raise
            self.record(status="finished", finished=now())

    def read_verdict(self) -> Verdict | None:
        return Verdict.from_json(read_json(self._gate)) if self._gate.exists() else None

    def write_verdict(self, verdict: Verdict, answers: Iterable[Mapping[str, Any]]) -> None:
        write_text(self._answers, json_lines(answers))
        write_text(self._gate, json.dumps(verdict.to_json(), indent=2) + "\n")

    def withdraw_verdict(self) -> None:
        """Remove the merged model and then its evidence, which both speak of an earlier adapter or other settings."""
        if self.model.exists():
            shutil.rmtree(hidden := self.path / ".model.withdrawn", ignore_errors=True)
            shutil.rmtree(self.model.rename(hidden))
        self._gate.unlink(missing_ok=True)
        self._answers.unlink(missing_ok=True)

    def failed_at_once(self) -> bool:
        """Whether the run here failed before it had scored a single answer, and so has nothing to lose."""
        if self.manifest.get("status") != "failed" or self.rounds.exists():
            return False
        if not (metrics := self.path / "metrics.jsonl").exists():
            return True
        with metrics.open("rb") as lines:
            return all(b'"reward": null' in line for line in lines)

    def refuse_if_taken(self, command: str, resume: bool) -> None:
        if manifest := self.manifest:
            if manifest["command"] != command:
                cause = f"This folder belongs to `pawl {manifest['command']}`. Choose another run.dir."
                raise InputError(cause, str(self.path))
            if not resume and not self.failed_at_once():
                fix = "Add --resume, or set another run.name or run.dir."
                raise InputError(f"There is a run here already. {fix}", str(self.path))
        elif self.path.is_dir() and set(self.path.glob("[!.]*")) - {self.sft}:
            raise InputError("This folder has other files in it. Choose an empty or new run.dir.", str(self.path))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"This file is damaged: {error}. Restore it from a copy.", str(path)) from None
