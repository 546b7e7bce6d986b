"""Putting the page together. Text from a run reaches it in two ways only: escaped by Jinja, or as JSON."""

import base64
import hashlib
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from pawl.config.yaml_text import format_yaml
from pawl.files import write_text
from pawl.runs.folder import now
from pawl.runs.ledger import champion
from pawl.runs.report import summary
from pawl.runs.report.charts import charts
from pawl.runs.report.diagnoses import MIN_STEPS, Diagnosis, diagnose
from pawl.runs.report.reading import Run, read_run
from pawl.runs.report.transcripts import ANSWER_BYTES, ROLLOUT_BYTES, as_text, sample_answers, sample_rollouts
from pawl.version import __version__

log = logging.getLogger(__name__)

FILE = "report.html"
_SCRIPTS = ("elements.js", "charts.js", "answers.js", "rollouts.js", "main.js")


@dataclass(frozen=True)
class Findings:
    """What the page says first of one run."""

    name: str
    headline: summary.Headline
    diagnoses: Sequence[Diagnosis]


def leave_report(folder: Path) -> None:
    """Write the report of a run that is ending. A fault here must not hide how the run ended, so it only warns."""
    try:
        write_page([run := read_run(folder)], run.path / FILE)
    except Exception as error:
        log.warning("%s could not be written (%s: %s).", FILE, type(error).__name__, error)


def write_page(runs: Sequence[Run], path: Path) -> list[Findings]:
    findings = [
        Findings(name, summary.headline(run), _diagnoses(run)) for name, run in zip(_names(runs), runs, strict=True)
    ]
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
    environment.globals.update(summary=summary, champion=champion, min_steps=MIN_STEPS, version=__version__)
    environment.filters.update(yaml=format_yaml, text=as_text, with_code=_with_code)
    environment.filters["time"] = lambda moment: str(moment).replace("T", " ").replace("+00:00", " UTC")
    return environment.get_template("page.html")
