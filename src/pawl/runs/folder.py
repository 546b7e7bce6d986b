"""The run folder: who may write to it, what stands where, and its records of rounds and of looks."""

import json
import math
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from pawl.config.raw import parse_yaml
from pawl.errors import InputError, PawlError
from pawl.evaluation.verdict import Verdict
from pawl.files import copy_folder, read_text, remove_folder, write_text
from pawl.runs.logs import json_lines

FORMAT = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.checkpoints = path / "checkpoints"
        self.adapter = path / "adapter"
        self.model = path / "model"
        self.candidate = path / "candidate"
        """What an extension trained, while an adapter that was promoted before it stays in `adapter/`."""
        self.earlier_promotion = path / "promoted.json"
        """The verdict that promoted `adapter/`, once it is no longer the latest."""
        self.looks = path / "looks.json"
        self.judge_cache = path / ".judge-cache"
        self.sft = path / "sft"
        self.rounds = path / "rounds"
        self.arms = path / "arms"
        """Of `pawl sweep`: a run for each choice of values."""
        self.ledger = path / "ledger.jsonl"
        self.audit = path / "audit.json"
        self.full_audit = path / ".full-audit.json"
        """`pawl audit`'s. It is hidden, so that a run can still begin here."""
        self.report = path / "report.html"
        self.heartbeat = path / ".heartbeat.json"
        """There while a command works here, and after one was killed."""
        self._answers = path / "answers.jsonl"
        self._manifest = path / "run.json"
        self._gate = path / "gate.json"

    @classmethod
    def holding(cls, folder: Path) -> "RunFolder | None":
        """The run that `folder` is, or that has it as an adapter, a model or a checkpoint."""
        runs = (cls(path) for path in (folder, *folder.parents[:2])) if folder.is_dir() else ()
        return next((run for run in runs if run.manifest), None)

    @property
    def owner(self) -> "RunFolder":
        """Whose looks its gates count as: for a round or an arm, the run that it is part of."""
        is_part = self.path.parent.name in ("rounds", "arms")
        return (is_part and RunFolder.holding(self.path.parent.parent)) or self

    def warm_start(self) -> "RunFolder":
        return RunFolder(self.sft)

    def round(self, number: int) -> "RunFolder":
        """Of `pawl improve`, from 1."""
        return RunFolder(self.rounds / f"{number:03d}")

    def ranked_arms(self) -> list["RunFolder"]:
        """Of `pawl sweep`, those that have begun: by how far they got, and then by their score there."""
        standing = {
            name: (-number, math.inf if score is None else -score, index)
            for number, rung in enumerate(self.manifest.get("rungs", ()), 1)
            for index, (name, score) in enumerate(rung.items())
        }
        begun = sorted(file.parent for file in self.arms.glob("*/run.json"))
        return [RunFolder(path) for path in sorted(begun, key=lambda path: standing.get(path.name, (0,)))]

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
        settings = parse_yaml(read_text(self.config), lambda line: f"{self.config}:{line}", self.path).values
        with suppress(AttributeError, TypeError, KeyError):
            for reward in (*settings.get("rewards", ()), *settings.get("gate", {}).get("metrics", ())):
                if reward.get("use") == "json":
                    reward.setdefault("score", "recall")  # the only kind there was, if none is stored
            if "keep_best" not in settings["run"]:  # a run that was stored without it went on to its last step
                settings["run"] |= {"keep_best": False, "patience": 0}
        return settings

    @property
    def has_exact_splits(self) -> bool:
        """Whether a stored run here told rows apart by their punctuation. It keeps its splits."""
        begun = self._begun
        return bool(begun) and begun.get("splits", "exact") == "exact"

    @property
    def template_time(self) -> datetime | None:
        """The date that chat templates are given, for as long as the run lasts."""
        time = self._begun.get("template_time")
        return datetime.fromisoformat(time) if time else None

    @property
    def reward_span(self) -> list[float]:
        """The lowest and the highest rewards of training, in each round or arm."""
        folders = (self, *map(RunFolder, (*self.rounds.glob("[0-9]*"), *self.arms.glob("*"))))
        return [reward for folder in folders for reward in folder.manifest.get("reward_span") or ()]

    @property
    def _begun(self) -> dict[str, Any]:
        """The manifest of the run or else of its warm start, if there is work here to keep."""
        folders = (folder for folder in (self, self.warm_start()) if folder.manifest and not folder.failed_at_once())
        return next((folder.manifest for folder in folders), {})

    @property
    def seconds(self) -> float:
        """How long commands have worked on this run, its warm start included. Time while it was stopped is not."""
        warm_start = self.warm_start().seconds if self.sft.is_dir() else 0.0
        known = [warm_start]
        with suppress(InputError, LookupError, TypeError, ValueError):
            known.append(float(read_json(self.heartbeat)["seconds"]))
        with suppress(InputError, OSError, LookupError, TypeError, ValueError, OverflowError):
            recorded = self.manifest.get("seconds")
            known.append(warm_start + self._unrecorded_seconds() if recorded is None else float(recorded))
        return max(filter(math.isfinite, known))

    def _unrecorded_seconds(self) -> float:
        """For a stored run, and for a round or an arm that has not ended."""
        manifest = self.manifest
        if manifest.get("status") == "finished":
            started, finished = (datetime.fromisoformat(manifest[key]) for key in ("started", "finished"))
            return (finished - started).total_seconds()
        if self.heartbeat.exists():  # which has the exact figure
            return 0.0
        whole_lines = (self.path / "metrics.jsonl").read_bytes().split(b"\n")[:-1]
        return sum(json.loads(line)["step_seconds"] for line in whole_lines)

    def record(self, **fields: Any) -> None:
        write_text(self._manifest, json.dumps({"format": FORMAT} | self.manifest | fields, indent=2) + "\n")

    @contextmanager
    def claimed(self, command: str, resume: bool) -> Iterator[None]:
        """Be the folder's only writer, and leave in `status` how that ended, and in `seconds` how long it took."""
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
            earlier, began = self.seconds, time.monotonic()

            def end(**fields: Any) -> None:
                self.record(**fields, seconds=round(earlier + time.monotonic() - began, 2))

            try:
                yield
            except BaseException as error:
                if self.manifest.get("status") == "running":
                    with suppress(OSError):  # a full disk must not hide why the run ended
                        end(status="failed" if isinstance(error, Exception) else "interrupted", reason=_reason(error))
                raise
            end(status="finished", finished=now())

    def read_verdict(self) -> Verdict | None:
        return Verdict.from_json(read_json(self._gate)) if self._gate.exists() else None

    def write_verdict(self, verdict: Verdict, answers: Iterable[Mapping[str, Any]]) -> None:
        write_text(self._answers, json_lines(answers))
        write_text(self._gate, json.dumps(verdict.to_json(), indent=2) + "\n")

    @property
    def latest_adapter(self) -> Path:
        return self.candidate if self.candidate.is_dir() else self.adapter

    def read_promotion(self) -> Verdict | None:
        """The verdict that promoted `adapter/`, if one did. Later ones may speak of `candidate/`."""
        if self.earlier_promotion.exists():
            return Verdict.from_json(read_json(self.earlier_promotion))
        verdict = self.read_verdict()
        return verdict if verdict and verdict.promoted else None

    def withdraw_verdict(self) -> None:
        """It speaks of an earlier adapter or other settings. A promoted model stays, and so does its evidence."""
        if promotion := self.read_promotion():
            write_text(self.earlier_promotion, json.dumps(promotion.to_json(), indent=2) + "\n")
        else:
            remove_folder(self.model)
        self._gate.unlink(missing_ok=True)
        self._answers.unlink(missing_ok=True)

    def adopt_candidate(self) -> None:
        """Once it is promoted. If a kill leaves `candidate/` behind, all this can be done again."""
        copy_folder(self.candidate, self.adapter)
        self.earlier_promotion.unlink(missing_ok=True)
        remove_folder(self.candidate)

    def failed_at_once(self) -> bool:
        """Whether the run here failed before it had scored a single answer, and so has nothing to lose."""
        if self.manifest.get("status") != "failed" or self.rounds.exists() or self.arms.exists():
            return False
        metrics = self.path / "metrics.jsonl"
        if not metrics.exists():
            return True
        with metrics.open("rb") as lines, suppress(ValueError, LookupError):  # a line that is torn, or a warm start's
            return all(json.loads(line)["reward"] is None for line in lines)
        return False

    def refuse_if_taken(self, command: str, resume: bool) -> None:
        if manifest := self.manifest:
            if manifest["command"] != command:
                cause = f"This folder belongs to `pawl {manifest['command']}`. Choose another run.dir."
                raise InputError(cause, str(self.path))
            if not resume and not self.failed_at_once():
                fix = "Add --resume (in Python, resume=True), or set another run.name or run.dir."
                raise InputError(f"There is a run here already. {fix}", str(self.path))
        elif self.path.is_dir() and set(self.path.glob("[!.]*")) - self._left_by_a_warm_start():
            raise InputError("This folder has other files in it. Choose an empty or new run.dir.", str(self.path))

    def _left_by_a_warm_start(self) -> set[Path]:
        return {self.sft, self.report} if self.warm_start().manifest else {self.sft}


def _reason(error: BaseException) -> str:
    """The text of an error that is not pawl's may hold a secret."""
    if isinstance(error, OSError) and error.errno:
        return f"{error.filename or 'A file operation failed'}: {os.strerror(error.errno)}."
    return str(error) if isinstance(error, PawlError) else type(error).__name__


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"This file is damaged: {error}. Restore it from a copy.", str(path)) from None


@dataclass(frozen=True)
class Round:
    """Models are named by the round that trained them, and the original is 0."""

    number: int
    parent: int
    """What it was trained from."""
    incumbent: int
    """The champion that it was gated against."""
    next_draw: int
    verdict: Verdict


def champion(rounds: Sequence[Round]) -> int:
    return max((round.number for round in rounds if round.verdict.promoted), default=0)


def next_parent(rounds: Sequence[Round]) -> int:
    """Only a rejection rolls back. Gains too small to prove one at a time can then add up to one that is not."""
    return champion(rounds) if not rounds or rounds[-1].verdict.verdict == "rejected" else rounds[-1].number


def read_ledger(path: Path) -> list[Round]:
    try:
        lines = [json.loads(line) for line in read_text(path).split("\n") if line] if path.exists() else []
        return [
            TypeAdapter(Round).validate_python(line | {"number": line["round"], "verdict": Verdict.from_json(line)})
            for line in lines
        ]
    except (ValueError, KeyError, TypeError):
        raise InputError("The ledger is damaged. Restore it from a copy.", str(path)) from None


def write_ledger(path: Path, rounds: Sequence[Round]) -> None:
    lines = [
        {"round": round.number, "parent": round.parent, "incumbent": round.incumbent}
        | {"champion": champion(rounds[: round.number]), "next_draw": round.next_draw}
        | round.verdict.to_json()
        for round in rounds
    ]
    write_text(path, "".join(json.dumps(line) + "\n" for line in lines))


def take_look(run: RunFolder, prompts: Collection[bytes], evidence: str) -> int:
    """Record a look, and return its number among those at these prompts, from 1.

    A set that shares a prompt with an earlier one is that set, so adding or dropping rows buys no fresh budget. The
    same `evidence`, which is the same models with the same scores, shows nothing new and keeps its number.
    """
    keys = {key.hex()[:12] for key in prompts}
    try:
        with FileLock(run.path / ".looks.lock"):
            sets = _read(run)
            related = [one for one in sets if keys.intersection(one["prompts"])]
            looks = {name: number for one in related for name, number in one["looks"].items()}
            if evidence not in looks:
                # Looks that are not in the file: the rounds of `pawl improve`, and the count of a stored run.
                looks[evidence] = len(looks) + len(read_ledger(run.ledger)) + run.manifest.get("gates", 0) + 1
                joined = {"prompts": sorted(keys.union(*(one["prompts"] for one in related))), "looks": looks}
                write_text(run.looks, json.dumps([*(one for one in sets if one not in related), joined]) + "\n")
    except PermissionError:
        cause = "The gate counts each look at held-out rows in the run's folder, and cannot write here."
        raise InputError(f"{cause} Gate a copy of the run.", str(run.path)) from None
    return looks[evidence]


def count_looks(run: RunFolder) -> int:
    return sum(len(one["looks"]) for one in _read(run))


def _read(run: RunFolder) -> list[dict[str, Any]]:
    return read_json(run.looks) if run.looks.exists() else []
