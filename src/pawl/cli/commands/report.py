"""`pawl report`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import pawl
from pawl.cli.arguments import Json
from pawl.cli.results import Parts, short
from pawl.cli.terminal import terminal

if TYPE_CHECKING:
    from pawl.jobs.report import Report


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders. They may still be in use.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: RUN/report.html, or comparison.html for several.")
    ] = None,
    json: Json = False,
) -> None:
    """Write one offline HTML page about a run, or compare several."""
    with terminal(json) as show:
        report = pawl.report(*runs, output=output)
        show(asdict(report), _summary(report))


def _summary(report: Report) -> Parts:
    for run in report.runs:
        yield f"{run.name}: {run.headline.title}. {run.headline.sentence}"
        yield from (f"  {diagnosis.title}. {diagnosis.evidence}" for diagnosis in run.diagnoses)
    yield f"Wrote {short(report.path)}."
