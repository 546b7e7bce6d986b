"""What `pawl audit` prints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from pawl.cli.show.parts import Parts, table
from pawl.text import count, excerpt, number, printable

if TYPE_CHECKING:
    from pawl.rewards.audit.findings import Audit, Finding, PairFigures, RewardFigures

_COLOURS = {"fault": "bold red", "warning": "bold yellow", "note": "bold"}


def audit_summary(audit: Audit) -> Parts:
    yield from _honest(audit.rewards)
    for row_type in dict.fromkeys(figures.type for figures in audit.rewards):
        yield from _junk([figures for figures in audit.rewards if figures.type == row_type])
    if audit.pairs:
        yield from _pairs(audit.pairs)
    for finding in reversed(audit.findings):  # the worst end up nearest the prompt
        yield from _finding(finding)
    faults, warnings = (sum(finding.level == level for finding in audit.findings) for level in ("fault", "warning"))
    counts = f"{count(faults, 'fault')} and {count(warnings, 'warning')}"
    yield ""
    yield Text.assemble(("passed: ", "bold green") if audit.passed else ("failed: ", "bold red"), f"{counts}.")


def _honest(rewards: Sequence[RewardFigures]) -> Parts:
    yield ""
    yield table(
        ["honest answers", "mean", "spread", "noise", "length r", "tied", "cut off", "unscored"],
        (
            [
                _name(figures),
                *map(number, (figures.mean, figures.spread, figures.noise)),
                "-" if figures.length_correlation is None else f"{figures.length_correlation:+.2f}",
                *("-" if s is None else f"{s:.0%}" for s in (figures.tied, figures.truncated, figures.unscored)),
            ]
            for figures in rewards
        ),
    )
    for figures in rewards:
        if figures.first_wins:
            yield f"{_name(figures)}: the answer shown first wins {figures.first_wins}."


def _junk(rewards: Sequence[RewardFigures]) -> Parts:
    first = rewards[0]
    yield ""
    yield table(
        ["junk: mean (rows won)", *map(_name, rewards)],
        (
            [kind, *(f"{number(junk.mean)} ({junk.wins}/{junk.rows})" for junk in (r.junk[kind] for r in rewards))]
            for kind in first.junk
        ),
    )


def _pairs(pairs: Sequence[PairFigures]) -> Parts:
    headers = ["labelled pairs", "scored", "agreement", "longer wins", "longer is chosen"]
    if any(figures.first_wins for figures in pairs):
        headers.append("first wins")
    rows = []
    for figures in pairs:
        shares = figures.agreement, figures.longer_wins, figures.longer_is_chosen, figures.first_wins
        cells = [_name(figures), f"{figures.pairs - figures.unscored:,}", *(str(share or "-") for share in shares)]
        rows.append(cells[: len(headers)])
    yield ""
    yield table(headers, rows)


def _finding(finding: Finding) -> Parts:
    example = finding.example
    yield ""
    yield Text.assemble(
        (f"{finding.level}: ", _COLOURS[finding.level]), printable(f"{finding.subject}. {finding.message}")
    )
    yield f"  {example.place}  {excerpt(example.prompt, ending=True)}"
    width = max(len(answer.label) for answer in example.answers)
    for answer in example.answers:
        yield f"  {answer.label:{width}}  {number(answer.score)}  {excerpt(answer.text)!r}"
    yield f"  Fix: {finding.fix}"


def _name(figures: RewardFigures | PairFigures) -> str:
    return (figures.reward or "(total)") + ("" if figures.type is None else f" on {figures.type}")
