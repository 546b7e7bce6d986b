"""Verdicts, and what a report finds, in the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.text import Text

from pawl.cli.show.parts import Parts, short, table
from pawl.text import contrasted, count, excerpt, number, printable

if TYPE_CHECKING:
    from pawl.evaluation.stats import Comparison
    from pawl.evaluation.verdict import Verdict
    from pawl.runs.report.page import Report

_COLOURS = {"promoted": "bold green", "inconclusive": "bold yellow", "rejected": "bold red"}


def judged(verdict: Verdict) -> Parts:
    from pawl.evaluation.verdict import comparisons

    rows = comparisons(verdict, type_prefix="  ")
    yield ""
    yield table(
        ["held out", "before", "after", "gain", "bounds", "prompts"],
        ([name, *comparison_cells(result)] for name, result in rows),
    )
    disagreements = verdict.hacking.rows if verdict.hacking else ()
    for row in disagreements:
        yield f"\n{row.place}  reward {row.reward_gain:+.2f}, metric {row.metric_gain:+.2f}"
        yield f"  prompt  {excerpt(row.prompt, ending=True)}"
        before, after = contrasted(row.before, row.after)
        yield f"  before  {before}"
        yield f"  after   {after}"
    yield ""
    yield from verdict.notes
    yield Text.assemble((f"{verdict.verdict}: ", _COLOURS[verdict.verdict]), printable("\n".join(verdict.reasons)))


def comparison_cells(result: Comparison) -> list[str]:
    gain = "-" if result.gain is None else f"{result.gain:+.3f}"
    return [
        number(result.before),
        number(result.after),
        gain,
        f"{result.low:+.3f} to {result.high:+.3f}",
        f"{result.rows:,}",
    ]


def report_summary(report: Report) -> Parts:
    for stop in report.stops:
        yield f"{stop.name}: {stop.title}. {stop.reason}".rstrip()
        yield from (
            f"  {error.source}, on {count(error.episodes, 'episode')}: {error.message}" for error in stop.errors
        )
        yield f"  {stop.saved}"
        yield f"  {stop.advice}"
        if stop.command:
            yield f"    {stop.command}"
    for run in report.runs:
        yield f"{run.name}: {run.headline.title}. {run.headline.sentence}"
        yield from (f"  {diagnosis.title}. {diagnosis.evidence}" for diagnosis in run.diagnoses)
    if conclusion := report.conclusion:
        yield f"\n{conclusion.title}. {conclusion.sentence}"
        yield from (f"  {note}" for note in conclusion.notes)
        if conclusion.command:
            yield f"{conclusion.advice}\n  {conclusion.command}"
        elif conclusion.advice:
            yield conclusion.advice
    yield f"Wrote {short(report.path)}."
