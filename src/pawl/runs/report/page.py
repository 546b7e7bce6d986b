"""Putting the page together. Text from a run reaches it in two ways only: escaped by Jinja, or as JSON."""

import base64
import hashlib
import logging
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path

import jinja2
from filelock import FileLock
from markupsafe import Markup, escape

from pawl.config.raw import format_yaml
from pawl.files import write_text
from pawl.runs.folder import RunFolder, champion, now
from pawl.runs.report.advice import Diagnosis
from pawl.runs.report.charts import charts
from pawl.runs.report.conclusion import Conclusion, conclude
from pawl.runs.report.costs import costs, duration
from pawl.runs.report.diagnoses import MIN_STEPS, diagnose
from pawl.runs.report.evidence import differing_parts, guard_figures, models_compared
from pawl.runs.report.headline import Headline, facts, headline
from pawl.runs.report.reading import Run, read_runs
from pawl.runs.report.stop import Stop, resumption, stop_of
from pawl.runs.report.transcripts import ANSWER_BYTES, ROLLOUT_BYTES, as_text, sample_answers, sample_rollouts
from pawl.text import count
from pawl.version import __version__

log = logging.getLogger(__name__)

_SCRIPTS = ("elements.js", "search.js", "charts.js", "answers.js", "rollouts.js", "place.js", "live.js", "main.js")
_LONGEST_WAIT = 60
"""Seconds, for another writer of the same page."""


@dataclass(frozen=True)
class Findings:
    """What the page says first of one run."""

    name: str
    headline: Headline
    diagnoses: Sequence[Diagnosis]


@dataclass(frozen=True)
class Report:
    path: Path
    runs: Sequence[Findings]
    stops: Sequence[Stop]
    """For each run or sweep that failed, was interrupted or was killed."""
    conclusion: Conclusion | None
    """None for a single run."""


def leave_report(folder: Path) -> None:
    """Write the report of a run that is ending. A fault here must not hide how the run ended, so it only warns."""
    try:
        for path in dict.fromkeys([page_of(folder), RunFolder(folder).report]):
            rewrite_page(folder, path)
    except Exception as error:
        log.warning("report.html could not be written (%s: %s).", type(error).__name__, error)


def rewrite_page(folder: Path, path: Path) -> None:
    with sole_writer(path):
        write_page(read_runs(folder), path)


def page_of(path: Path) -> Path:
    """Where the report of a folder goes. After `pawl sft` alone, that is in `sft/`."""
    folder = RunFolder(path)
    return (folder if _is_in_use(folder) else folder.warm_start()).report


@contextmanager
def sole_writer(page: Path) -> Iterator[None]:
    """Read a run and write its own page in this block, so that no page replaces one that was read later."""
    folder = RunFolder(page.parent)
    with ExitStack() as stack:
        if page == folder.report and _is_in_use(folder):
            with suppress(OSError, NotImplementedError):  # a time-out, or a disk without locks
                stack.enter_context(FileLock(folder.path / ".report.lock", timeout=_LONGEST_WAIT))
        yield


def _is_in_use(folder: RunFolder) -> bool:
    return (folder.path / "run.json").is_file() or folder.heartbeat.is_file()


def write_page(runs: Sequence[Run], path: Path) -> Report:
    names = _names(runs)
    findings = [Findings(name, headline(run), _diagnoses(run)) for name, run in zip(names, runs, strict=True)]
    wholes = list({(run.sweep or run).path: run.sweep or run for run in runs}.values())
    stops = [stop for name, run in zip(_names(wholes), wholes, strict=True) if (stop := stop_of(run, name))]
    report = Report(path.absolute(), findings, stops, conclude(dict(zip(names, runs, strict=True))))
    activity = wholes[0].activity
    # Only the run's own page is rewritten, so no other follows it.
    is_live = len(wholes) == 1 and activity.status == "running" and path.resolve() == activity.page.resolve()
    data = {
        "charts": charts(runs),
        "runs": [
            {
                "name": name,
                "roundStarts": [training.earlier_steps for training in run.trainings[1:]],
                "answers": sample_answers(run, ANSWER_BYTES // len(runs)) | models_compared(run),
                "rollouts": sample_rollouts(run, ROLLOUT_BYTES // len(runs)),
            }
            for name, run in zip(names, runs, strict=True)
        ],
        "live": {"overdueAt": activity.overdue_at()} if is_live else None,
    }
    scripts, hashes = _scripts()
    page = _template().render(
        runs=list(zip(runs, findings, strict=True)),
        report=report,
        data=data,
        differences=_differences(runs),
        resumption=is_live and resumption(wholes[0]),
        written=now(),
        edition=time.time_ns(),
        scripts=scripts,
        hashes=hashes,
    )
    write_text(path, page.encode(errors="backslashreplace").decode())
    return report


def _diagnoses(run: Run) -> list[Diagnosis]:
    latest = next((training for training in reversed(run.trainings) if training.steps), None)
    if latest is None:
        return []
    found = diagnose(latest.steps, latest.watch, latest.verdict)
    # The headline may be an earlier round's.
    return [replace(one, evidence=f"Round {latest.round}: {one.evidence}") if latest.round else one for one in found]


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
    """The scripts, and the hashes by which the page's security policy lets these run and no others.

    The first goes in the page's head.
    """
    assets = files("pawl.runs.report") / "assets"
    paths = [assets / "edition.js", files("plotly") / "package_data" / "plotly.min.js"]
    paths += [assets / name for name in _SCRIPTS]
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
    environment.globals.update(differing_parts=differing_parts, guard_figures=guard_figures)
    environment.filters.update(yaml=format_yaml, text=as_text, with_code=_with_code)
    environment.filters["time"] = lambda moment: str(moment).replace("T", " ").replace("+00:00", " UTC")
    return environment.get_template("page.html")
