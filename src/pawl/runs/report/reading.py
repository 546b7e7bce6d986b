"""Reading a run folder that may be half written. What is missing is skipped, and what is damaged is also noted."""

import json
import math
import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pawl.errors import InputError, did_you_mean
from pawl.evaluation.verdict import Verdict
from pawl.runs.folder import Round, RunFolder, champion, read_ledger
from pawl.runs.gates import GATES_FILE, GateRecord
from pawl.runs.report.activity import Activity, read_activity

T = TypeVar("T")

Step = Mapping[str, float | None]
"""A line of `metrics.jsonl`, or of `watch.jsonl` with its metrics as `metric/NAME`. `step` is always there."""

DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)
"""What comes of using text that is not JSON, or JSON of another shape."""


@dataclass(frozen=True)
class Training:
    """A `pawl train` run, or one round of `pawl improve`."""

    path: Path
    round: int | None
    earlier_steps: int
    """Those of the rounds before it."""
    steps: Sequence[Step]
    watch: Sequence[Step]
    verdict: Verdict | None
    manifest: Mapping[str, Any]

    @property
    def has_unreadable_verdict(self) -> bool:
        return self.verdict is None and (self.path / "gate.json").exists()

    @property
    def last_step(self) -> int:
        return int(self.steps[-1]["step"] or 0) if self.steps else 0

    @property
    def kept_step(self) -> int:
        """The one that its adapter is from."""
        return int(number(self.manifest.get("kept_step")) or self.last_step)


@dataclass(frozen=True)
class Run:
    path: Path
    manifest: Mapping[str, Any]
    settings: Mapping[str, Any]
    trainings: Sequence[Training]
    rounds: Sequence[Round]
    warm_start: Sequence[Step]
    audits: Sequence[Mapping[str, Any]]
    earlier_promotion: Verdict | None
    gates: Sequence[GateRecord]
    """Further verdicts, such as those of `pawl gate`, the newest first."""
    activity: Activity
    damage: list[str]
    """A sentence for each file that could not be read in full. Later readers add theirs."""
    sweep: "Run | None" = None
    """The sweep that it was read as an arm of."""

    @property
    def status(self) -> str:
        return self.activity.status

    def incumbent_of(self, round: int) -> int:
        """The round that it was gated against. 0 is the original model."""
        return next((entry.incumbent for entry in self.rounds if entry.number == round), champion(self.rounds))

    @property
    def steps(self) -> list[Step]:
        return [step for training in self.trainings for step in training.steps]

    @property
    def judged(self) -> Training | None:
        """The training whose verdict speaks for the run: the champion's, or else the latest."""
        judged = [training for training in self.trainings if training.verdict]
        best = champion(self.rounds)
        return next((training for training in judged if training.round == best), judged[-1] if judged else None)

    def setting(self, key: str) -> Any:
        section, name = key.split(".")
        values = self.settings.get(section)
        return values.get(name) if isinstance(values, Mapping) else None


def read_runs(path: Path) -> list[Run]:
    """A sweep stands for its arms."""
    run, folder = read_run(path), RunFolder(path)
    arms = [replace(read_run(arm.path), sweep=run) for arm in folder.ranked_arms()] if folder.arms.is_dir() else []
    if not arms:
        return [run]
    first, *others = arms
    return [replace(first, gates=[*run.gates, *first.gates], damage=[*run.damage, *first.damage]), *others]


def read_run(path: Path) -> Run:
    """After `pawl sft` alone, the run is the one in `sft/`."""
    if not (path / "run.json").is_file():
        if (path / "sft" / "run.json").is_file():
            return read_run(path / "sft")
        raise InputError(_not_a_run(path), str(path))
    folder, damage = RunFolder(path), list[str]()
    # `_whole` would note the refusal of a newer format as damage, so the file is tested first and then read.
    manifest = folder.manifest if _whole(path / "run.json", _format, damage) else {}
    is_warm_start = manifest.get("command") == "sft"
    audits = folder.audit, folder.round(1).audit, folder.full_audit
    # First, so that a page never calls a run finished on logs that were read before its end.
    activity = read_activity(folder, manifest)
    rounds = _whole(folder.ledger, read_ledger, damage) or []
    gates = [gate for at in (path, folder.sft) for gate in read_lines(at / GATES_FILE, GateRecord.from_json, damage)]
    if is_warm_start and (verdict := _whole(path / "gate.json", _verdict, damage)):
        gates += [GateRecord(str(manifest.get("finished", "")), "the warm start", "the original model", verdict)]
    return Run(
        path,
        manifest,
        _whole(folder.config, lambda _: dict(folder.read_settings()), damage) or {},
        [] if is_warm_start else list(_trainings(folder, rounds, damage)),
        rounds,
        list(read_lines((path if is_warm_start else folder.sft) / "metrics.jsonl", _step, damage)),
        [audit for file in audits if (audit := _whole(file, _audit, damage))],
        _whole(folder.earlier_promotion, _verdict, damage),
        sorted(gates, key=lambda gate: gate.time)[::-1],
        activity,
        damage,
    )


def _trainings(run: RunFolder, ledger: Sequence[Round], damage: list[str]) -> Iterator[Training]:
    rounds = sorted((int(path.name), path) for path in run.rounds.glob("*") if re.fullmatch("[0-9]+", path.name))
    earlier_steps = 0
    for round, path in rounds or [(0, run.path)]:
        steps = list(read_lines(path / "metrics.jsonl", _step, damage))
        looks = list(read_lines(path / "watch.jsonl", _look, damage))
        in_the_ledger = next((entry.verdict for entry in ledger if entry.number == round), None)
        verdict = _whole(path / "gate.json", _verdict, damage) or (in_the_ledger if round else None)
        manifest = _whole(path / "run.json", lambda file: dict(_json(file)), []) or {}
        training = Training(path, round or None, earlier_steps, steps, looks, verdict, manifest)
        yield training
        earlier_steps += training.last_step


def read_lines(path: Path, convert: Callable[[Any], T], damage: list[str]) -> Iterator[T]:
    """A last line that does not end yet is no damage: the run may be writing it."""
    if not path.is_file():
        return
    damaged = []
    with path.open("rb") as file:
        for place, line in enumerate(file, 1):
            try:
                yield convert(json.loads(line))
            except DAMAGE:
                damaged += [place] if line.endswith(b"\n") and line.strip() else []
    if damaged:
        others = f", as are {len(damaged) - 1:,} more" if damaged[1:] else ""
        damage.append(f"Line {damaged[0]:,} of {_short(path)} is damaged and left out{others}.")


def number(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _step(line: Mapping[str, Any]) -> Step:
    # A long run's lines share one copy of each key.
    step = {sys.intern(key): number(value) for key, value in line.items()} | {"step": int(line["step"])}
    episodes = step.get("episodes")
    ratios = {
        "length": ("completion_tokens", episodes),
        "tied_share": ("tied_groups", step.get("groups")),
        "unscored_share": ("unscored", episodes),
        "truncated_share": ("truncated_completions", episodes),
        "stale_share": ("stale_dropped", episodes and episodes + (step.get("stale_dropped") or 0)),
    }
    return step | {
        name: number(count / whole)
        for name, (key, whole) in ratios.items()
        if whole and (count := step.get(key)) is not None
    }


def _look(line: Mapping[str, Any]) -> Step:
    metrics = {f"metric/{name}": number(value) for name, value in line["metrics"].items() if name != "reward"}
    return {"step": int(line["step"]), "reward": number(line["reward"])} | metrics


def _verdict(path: Path) -> Verdict:
    return Verdict.from_json(_json(path))


def _audit(path: Path) -> dict[str, Any]:
    def finding(found: Mapping[str, Any]) -> dict[str, Any]:
        example = found.get("example") or {}
        answers = [(answer["label"], answer["text"], number(answer["score"])) for answer in example.get("answers", ())]
        return {**found, **example, "answers": answers, "fix": str(found["fix"])}

    audit = _json(path)
    return {**audit, "groups": int(audit["groups"]), "findings": list(map(finding, audit["findings"]))}


def _whole(path: Path, read: Callable[[Path], T], damage: list[str]) -> T | None:
    try:
        return read(path) if path.exists() else None
    except (*DAMAGE, InputError, OSError):
        damage.append(f"{_short(path)} cannot be read, and is left out.")
        return None


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _short(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _format(path: Path) -> int:
    return operator.index(_json(path)["format"])


def _not_a_run(path: Path) -> str:
    if not path.exists():
        return f"There is no such folder.{did_you_mean(path.name, (near.name for near in path.parent.glob('*')))}"
    inside = sorted(file.parent for pattern in ("*/run.json", "runs/*/run.json") for file in path.glob(pattern))
    fix = f"Did you mean {inside[0]}?" if inside else "Name the folder in run.dir, which is runs/NAME by default."
    return f"This is not a run folder: it has no run.json. {fix}"
