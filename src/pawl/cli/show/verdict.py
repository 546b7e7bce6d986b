"""Verdicts, and what a report finds, in the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.text import Text

from pawl.cli.show.parts import Parts, short, table
from pawl.text import excerpt, number, printable

if TYPE_CHECKING:
    from pawl.commands.project import Report
    from pawl.evaluation.stats import Comparison
    from pawl.evaluation.verdict import Verdict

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
        yield f"  before  {excerpt(row.before)}"
        yield f"  after   {excerpt(row.after)}"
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
    for run in report.runs:
        yield f"{run.name}: {run.headline.title}. {run.headline.sentence}"
        yield from (f"  {diagnosis.title}. {diagnosis.evidence}" for diagnosis in run.diagnoses)
    yield f"Wrote {short(report.path)}."
