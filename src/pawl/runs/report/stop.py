"""A run that stopped before its end: what failed, what was saved, and the command that goes on from there."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pawl.config.sweep import split_axes
from pawl.errors import InputError
from pawl.runs.checkpoint import last_whole_checkpoint
from pawl.runs.folder import RunFolder
from pawl.runs.report.reading import DAMAGE, Run, read_run
from pawl.runs.report.transcripts import as_text, episodes_at
from pawl.text import excerpt
from pawl.usercode import IN_MEMORY

STEPS_SEARCHED = 3
MOST_ERRORS = 5

_TITLES = {"failed": "failed", "interrupted": "was interrupted", "killed": "seems to have been killed"}


@dataclass(frozen=True)
class Error:
    source: str
    """The reward or the environment, with its server's address if it has one."""
    message: str
    """Its commonest."""
    episodes: int
    """How many it left unscored in the last steps."""


@dataclass(frozen=True)
class Resumption:
    advice: str
    command: str | None
    """For a shell. None if no command line can resume the run."""


@dataclass(frozen=True)
class Stop:
    name: str
    status: str
    """`failed`, `interrupted` or `killed`."""
    title: str
    reason: str
    errors: Sequence[Error]
    checkpoint: Path | None
    saved: str
    """A sentence on where a resume starts."""
    advice: str
    command: str | None


def stop_of(run: Run, name: str) -> Stop | None:
    if run.status not in _TITLES:
        return None
    part, where = _part_that_stopped(run)
    errors = _errors(part) if run.status == "failed" else []
    reasons = {
        "failed": as_text(run.manifest.get("reason") or ""),
        "killed": "Its process has ended, or has shown no sign of life for a long time.",
    }
    reason = reasons.get(run.status, "")
    if errors:  # they say more than this last line does
        reason = reason.partition("\nThe last error was from")[0]
    checkpoint, saved = _saved(part)
    again = resumption(run)
    title = f"The run {_TITLES[run.status]}{where}"
    return Stop(name, run.status, title, reason, errors, checkpoint, saved, again.advice, again.command)


def _part_that_stopped(run: Run) -> tuple[Run, str]:
    """The run itself, or its round, arm or warm start."""
    folder = RunFolder(run.path)
    if run.manifest.get("command") == "sft":
        return run, " in its warm start"
    manifests = [*folder.rounds.glob("*/run.json"), *folder.arms.glob("*/run.json")]
    if not manifests:
        return run, ""
    latest = read_run(max(manifests, key=lambda file: (file.stat().st_mtime_ns, file)).parent)
    name = latest.path.name
    return latest, f" in arm {name}" if latest.path.parent == folder.arms else f" in round {name.lstrip('0')}"


def _saved(run: Run) -> tuple[Path | None, str]:
    folder = RunFolder(run.path.absolute())
    found = last_whole_checkpoint(folder.checkpoints)
    trained = run.manifest.get("steps")
    if isinstance(trained, int) and folder.latest_adapter.is_dir() and (not found or found[1].step < trained):
        return None, f"There is no checkpoint of the last step. The trained adapter is in {folder.latest_adapter}."
    if found is None:
        return None, "There is no checkpoint, so its steps will be taken again."
    return found[0], f"The last checkpoint is of step {found[1].step:,}, in {found[0]}."


def _errors(run: Run) -> list[Error]:
    messages: dict[str, Counter[str]] = defaultdict(Counter)
    for name, message in _recent_errors(run):
        messages[name][message] += 1
    errors = [
        Error(_source(name, run), excerpt(counts.most_common(1)[0][0], 600), counts.total())
        for name, counts in messages.items()
    ]
    return sorted(errors, key=lambda error: -error.episodes)[:MOST_ERRORS]


def _recent_errors(run: Run) -> Iterator[tuple[str, str]]:
    if not (run.path / "rollouts.jsonl").is_file():
        return
    for step in run.steps[-STEPS_SEARCHED:]:
        for episode in episodes_at(run.path, int(step["step"] or 0)):
            notes = episode.get("notes")
            if episode.get("reward") is None and isinstance(notes, dict):
                failed = (key for key in notes if key.endswith("/error"))
                yield from ((key.removesuffix("/error"), as_text(notes[key])) for key in failed)


def _source(name: str, run: Run) -> str:
    if name == "env":
        source, urls = "The environment", [run.setting("env.url")]
    else:
        source, urls = f'Reward "{name}"', []
        with suppress(*DAMAGE):
            urls = [spec.get("url") for spec in run.settings["rewards"] if (spec.get("name") or spec["use"]) == name]
    return f"{source} at {urls[0]}" if urls and isinstance(urls[0], str) else source


def resumption(run: Run) -> Resumption:
    """The saved `config.yaml` holds the overrides too, so the command needs none of them."""
    folder = RunFolder(run.path.resolve())
    owner = folder.owner
    if owner is not folder and owner.manifest.get("status") != "finished":  # a round or an arm, read by itself
        return resumption(read_run(owner.path))
    invocation = run.activity.invocation
    command = invocation.command if invocation else str(run.manifest.get("command", "train"))
    if _needs_python(run, command):
        call = f"pawl.{command} as before, with resume=True"
        return Resumption(f"Its rows or its code were passed from Python. To resume it, call {call}.", None)

    advice = "Once the cause is fixed, resume it with:" if run.status == "failed" else "Resume it with:"
    arguments = list(invocation.arguments if invocation else ())
    if command == "sweep":
        arguments = _axes(run.manifest.get("axes")) or arguments
        if not arguments:
            return Resumption("To resume it, give the same pawl sweep command again, with --resume.", None)
    if command == "improve" and not arguments:
        arguments = ["--rounds", str(max(1, len(run.trainings)))]
        advice = f"Raise --rounds if you want rounds after this one. {advice}"
    line = shlex.join(["pawl", command, *settings_of(run), *arguments, "--resume"])
    if command == "sweep" and invocation and invocation.directory and any(map(_may_name_a_file, arguments)):
        line = f"cd {shlex.quote(invocation.directory)} && {line}"
    return Resumption(advice, line)


def settings_of(run: Run) -> list[str]:
    """The arguments that give a command this run's settings and folder, even if that has been moved."""
    path = run.path.resolve()
    run_dir = path.parent if run.manifest.get("command") == "sft" else path
    stored = run.setting("run.dir")
    is_in_place = isinstance(stored, str) and "\0" not in stored and Path(stored).resolve() == run_dir
    return [str(RunFolder(path).config), *([] if is_in_place else [f"run.dir={run_dir}"])]


def _needs_python(run: Run, command: str) -> bool:
    def holds_an_object(value: Any) -> bool:
        if isinstance(value, Mapping):  # a run can be resumed without its callbacks
            return any(holds_an_object(part) for key, part in value.items() if key != "callbacks")
        if isinstance(value, list):
            return any(map(holds_an_object, value))
        return isinstance(value, str) and value.startswith(IN_MEMORY)

    has_no_rows = "data" in run.settings and not (run.setting("data.train") or run.setting("env.url"))
    return command != "sft" and (has_no_rows or holds_an_object(run.settings))


def _axes(axes: Any) -> list[str]:
    """As overrides. A value is quoted only where it would otherwise be read as another."""

    def override(key: str, values: list[str]) -> str:
        plain = f"{key}={','.join(values)}"
        with suppress(InputError):
            if split_axes([plain])[0] == {key: values}:
                return plain
        return f"{key}={','.join(json.dumps(value, ensure_ascii=False) for value in values)}"

    try:
        return [override(key, values) for key, values in axes.items()]
    except DAMAGE:
        return []


def _may_name_a_file(override: str) -> bool:
    return any(mark in override for mark in (".py:", "schema", "model"))
