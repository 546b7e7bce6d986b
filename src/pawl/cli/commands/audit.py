"""`pawl audit`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

import pawl
from pawl.cli.arguments import ConfigFile, Json, Overrides, load
from pawl.cli.results import Parts, table
from pawl.cli.terminal import NEGATIVE_VERDICT, terminal
from pawl.jobs.progress import excerpt, number, printable

if TYPE_CHECKING:
    from pawl.rewards.audit.findings import Audit, Finding, PairFigures, RewardFigures

_COLOURS = {"fault": "bold red", "warning": "bold yellow", "note": "bold"}


def command(
    config: ConfigFile,
    overrides: Overrides = None,
    pairs: Annotated[
        str | None, typer.Option(metavar="FILE", help="Labelled pairs, with prompt, chosen and rejected.")
    ] = None,
    json: Json = False,
) -> None:
    """Test the rewards before training on them. Exits 3 if it finds a fault."""
    with terminal(json) as show:
        settings = load(config, overrides)
        audit = pawl.audit(settings, pairs=pairs)
        show(audit.to_json(), _summary(audit))
    raise typer.Exit(0 if audit.passed else NEGATIVE_VERDICT)


def _summary(audit: Audit) -> Parts:
    yield from _honest(audit.rewards)
    for row_type in dict.fromkeys(figures.type for figures in audit.rewards):
        yield from _junk([figures for figures in audit.rewards if figures.type == row_type])
    if audit.pairs:
        yield from _pairs(audit.pairs)
    for finding in reversed(audit.findings):  # the worst end up nearest the prompt
        yield from _finding(finding)
    faults, warnings = (sum(finding.level == level for finding in audit.findings) for level in ("fault", "warning"))
    counts = f"{faults} fault{'s' * (faults != 1)} and {warnings} warning{'s' * (warnings != 1)}"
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
    ranked = any(figures.first_wins for figures in pairs)
    yield ""
    yield table(
        ["labelled pairs", "scored", "agreement", "longer wins", "longer is chosen", *["first wins"] * ranked],
        (
            [
                _name(f),
                f"{f.pairs - f.unscored:,}",
                *(str(s or "-") for s in (f.agreement, f.longer_wins, f.longer_is_chosen, *[f.first_wins] * ranked)),
            ]
            for f in pairs
        ),
    )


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
