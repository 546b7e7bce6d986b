"""Putting the page together. Text from a run reaches it in two ways only: escaped by Jinja, or as JSON."""

import base64
import hashlib
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from importlib.resources import files
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from pawl.config.raw import format_yaml
from pawl.evaluation.verdict import Verdict
from pawl.files import write_text
from pawl.runs.folder import RunFolder, champion, now
from pawl.runs.report.charts import charts
from pawl.runs.report.diagnoses import MIN_STEPS, Diagnosis, diagnose
from pawl.runs.report.reading import DAMAGE, Run, read_runs
from pawl.runs.report.transcripts import ANSWER_BYTES, ROLLOUT_BYTES, as_text, sample_answers, sample_rollouts
from pawl.text import count
from pawl.version import __version__

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Headline:
    outcome: str
    """A verdict, or `none`."""
    title: str
    sentence: str


def headline(run: Run) -> Headline:
    latest = _latest_outcome(run)
    if run.earlier_promotion is None or latest.outcome == "promoted":
        return latest
    kept = f"The model that was promoted earlier stays. {_finding(run.earlier_promotion)}"
    return replace(latest, sentence=f"{latest.sentence} {kept}")


def _latest_outcome(run: Run) -> Headline:
    judged = run.judged
    if judged and (verdict := judged.verdict):
        if judged.round is None:
            return Headline(verdict.verdict, verdict.verdict.capitalize(), _finding(verdict))
        incumbent = next(
            (round.incumbent for round in run.rounds if round.number == judged.round), champion(run.rounds)
        )
        against = f"round {incumbent}" if incumbent else "the original model"
        sentence = f"Round {judged.round} was gated against {against}. {_finding(verdict)}"
        title = f"Round {judged.round} is the champion" if verdict.promoted else "No round has been promoted"
        return Headline(verdict.verdict, title, sentence)

    status, steps = run.manifest.get("status"), run.steps or run.warm_start
    progress = f"It has taken {count(len(steps), 'step')}."
    if status in ("failed", "interrupted"):
        return Headline(
            "none", status.capitalize(), f"The run stopped after {count(len(steps), 'step')}, with no verdict."
        )
    if status == "running":
        return Headline("none", "No verdict yet", f"The run had not ended when this page was written. {progress}")
    if dropped := run.manifest.get("dropped"):
        return Headline("none", "Dropped", str(dropped))
    if run.manifest.get("command") == "sft":
        return Headline("none", "Warm start finished", f"{progress} A warm start alone is not gated.")
    why = "The gate was off" if run.setting("gate.enabled") is False else "There is no verdict in the run folder"
    return Headline("none", "Not gated", f"{why}, so nothing shows that this model is better. {progress}")


def _finding(verdict: Verdict) -> str:
    name, result = verdict.deciding_metric, verdict.metrics[verdict.deciding_metric]
    if None in (result.before, result.after, result.gain):
        return f"No held-out prompt was scored by {name} for both models."
    finding = (
        f"On {count(result.rows, 'held-out prompt')}, {name} went from {result.before:.3f} to {result.after:.3f}: "
        f"a change of {result.gain:+.3f}, with bounds of {result.low:+.3f} to {result.high:+.3f}."
    )
    is_vetoed = verdict.verdict == "rejected" and result.high >= verdict.min_gain
    return f"{finding} Another check vetoed the model." if is_vetoed else finding


def facts(run: Run) -> list[str]:
    """The line under the headline."""
    hardware, seconds, judged = run.manifest.get("hardware"), elapsed(run), run.judged
    found = [
        run.setting("model.name"),
        len(run.trainings) > 1 and count(len(run.trainings), "round"),
        count(len(run.steps or run.warm_start), "step"),
        judged and judged.kept_step != judged.last_step and f"step {judged.kept_step} kept",
        seconds and duration(seconds),
        isinstance(hardware, dict) and ", ".join(map(str, hardware.values())),
        str(run.manifest.get("started", ""))[:10],
        (status := run.manifest.get("status")) != "finished" and status,
    ]
    return [str(fact) for fact in found if fact]


@dataclass(frozen=True)
class Costs:
    seconds: dict[str, float]
    """By activity."""
    totals: dict[str, str]


def costs(run: Run) -> Costs:
    sums: Counter[str] = Counter()
    for step in (steps := run.steps):
        sums.update({key: value for key, value in step.items() if value})
    warm_start = sum(step.get("step_seconds") or 0 for step in run.warm_start)
    sampling = "Waiting for scored answers" if run.setting("train.max_staleness") else "Sampling and scoring"
    seconds = {
        "Warm start": warm_start,
        sampling: sums["sample_seconds"],
        "Training": sums["train_seconds"],
        "Sending the adapter": sums["sync_seconds"],
        "Start-up, held-out rows, saving, pauses": (elapsed(run) or 0) - sums["step_seconds"] - warm_start,
    }
    memory = max((step.get("peak_memory_gb") or 0 for step in steps), default=0)
    totals = {
        "Mean step": sums["step_seconds"] and duration(sums["step_seconds"] / len(steps)),
        "Episodes": sums["episodes"] and f"{sums['episodes']:,.0f}",
        "Tokens sampled": sums["completion_tokens"] and f"{sums['completion_tokens']:,.0f}",
        "Tokens trained": sums["trained_tokens"] and f"{sums['trained_tokens']:,.0f}",
        "Peak memory": memory and f"{memory:.1f} GB",
    }
    for key in sorted(key for key in sums if key.startswith(("calls/", "tokens/"))):
        what, _, name = key.partition("/")
        totals[f"{what.capitalize()}: {name}"] = f"{sums[key]:,.0f}"
    return Costs(
        {name: spent for name, spent in seconds.items() if spent > 0},
        {name: str(total) for name, total in totals.items() if total},
    )


def elapsed(run: Run) -> float | None:
    """Seconds from the first start to the end, for a run that has finished."""
    try:
        started, finished = (datetime.fromisoformat(run.manifest[key]) for key in ("started", "finished"))
        return (finished - started).total_seconds() if run.manifest["status"] == "finished" else None
    except DAMAGE:
        return None


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


FILE = "report.html"
_SCRIPTS = ("elements.js", "charts.js", "answers.js", "rollouts.js", "main.js")


@dataclass(frozen=True)
class Findings:
    """What the page says first of one run."""

    name: str
    headline: Headline
    diagnoses: Sequence[Diagnosis]


def leave_report(folder: Path) -> None:
    """Write the report of a run that is ending. A fault here must not hide how the run ended, so it only warns."""
    try:
        runs = read_runs(folder)
        write_page(runs, page_of(folder, runs))
    except Exception as error:
        log.warning("%s could not be written (%s: %s).", FILE, type(error).__name__, error)


def page_of(folder: Path, runs: Sequence[Run]) -> Path:
    """Where the report of `folder` goes, given what it was read as."""
    return (folder if RunFolder(folder).arms.is_dir() else runs[0].path) / FILE


def write_page(runs: Sequence[Run], path: Path) -> list[Findings]:
    findings = [Findings(name, headline(run), _diagnoses(run)) for name, run in zip(_names(runs), runs, strict=True)]
    data = {
        "charts": charts(runs),
        "runs": [
            {
                "name": found.name,
                "roundStarts": [training.earlier_steps for training in run.trainings[1:]],
                "answers": sample_answers(run, ANSWER_BYTES // len(runs)),
                "rollouts": sample_rollouts(run, ROLLOUT_BYTES // len(runs)),
            }
            for run, found in zip(runs, findings, strict=True)
        ],
    }
    scripts, hashes = _scripts()
    page = _template().render(
        runs=list(zip(runs, findings, strict=True)),
        data=data,
        differences=_differences(runs),
        written=now(),
        scripts=scripts,
        hashes=hashes,
    )
    write_text(path, page.encode(errors="backslashreplace").decode())
    return findings


def _diagnoses(run: Run) -> list[Diagnosis]:
    latest = next((training for training in reversed(run.trainings) if training.steps), None)
    return diagnose(latest.steps, latest.watch, latest.verdict) if latest else []


def _names(runs: Sequence[Run]) -> list[str]:
    names = [str(run.setting("run.name") or run.path.resolve().name) for run in runs]
    uses = Counter(names)
    return [name if uses[name] == 1 else str(run.path) for name, run in zip(names, runs, strict=True)]


def _differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The settings that are not the same in every run."""

    def flat(value: object, key: str) -> dict[str, str]:
        if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
            value = dict(enumerate(value))
        if not (isinstance(value, dict) and value):
            return {key[1:]: as_text(value)}
        return {k: text for name, part in value.items() for k, text in flat(part, f"{key}.{name}").items()}

    settings = [flat(run.settings, "") if run.settings else {} for run in runs]
    table = {key: [each.get(key, "") for each in settings] for one in settings for key in one}
    return {key: row for key, row in table.items() if len(set(row)) > 1 and key not in ("run.name", "run.dir")}


def _with_code(sentence: str) -> Markup:
    """Set commands, which are in backticks, and the names of settings apart from the prose."""
    pattern = r"`([^`]+)`|\b((?:model|sampling|train|gate|run)\.[a-z_]+)"
    return Markup(re.sub(pattern, r"<code>\1\2</code>", str(escape(sentence))))


@cache
def _scripts() -> tuple[list[str], list[str]]:
    """The scripts, and the hashes by which the page's security policy lets these run and no others."""
    paths = [files("plotly") / "package_data" / "plotly.min.js"]
    paths += [files("pawl.runs.report") / "assets" / name for name in _SCRIPTS]
    scripts = [path.read_text(encoding="utf-8") for path in paths]
    return scripts, [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("pawl.runs.report", "assets")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.ChainableUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.globals.update(facts=facts, costs=costs, duration=duration, count=count)
    environment.globals.update(champion=champion, min_steps=MIN_STEPS, version=__version__)
    environment.filters.update(yaml=format_yaml, text=as_text, with_code=_with_code)
    environment.filters["time"] = lambda moment: str(moment).replace("T", " ").replace("+00:00", " UTC")
    return environment.get_template("page.html")
