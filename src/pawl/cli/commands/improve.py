"""`pawl improve`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

import pawl
from pawl.cli.arguments import ConfigFile, Json, Overrides, Resume, check_early
from pawl.cli.results import Parts, comparison_cells, paths, quoted, short, table
from pawl.cli.terminal import NEGATIVE_VERDICT, terminal

if TYPE_CHECKING:
    from pawl.jobs.improve import Improvement


def command(
    config: ConfigFile,
    rounds: Annotated[int, typer.Option(metavar="N", help="Rounds in all, counting those before a resume.")],
    overrides: Overrides = None,
    patience: Annotated[int | None, typer.Option(metavar="N", help="Stop after N rounds with no promotion.")] = None,
    resume: Resume = False,
    json: Json = False,
) -> None:
    """Train, gate, promote or roll back, and repeat. Exits 3 if no round is promoted."""
    with terminal(json) as show:
        check_early(config, overrides, resume, "improve")
        result = pawl.improve(config, *overrides or (), rounds=rounds, patience=patience, resume=resume)
        summary = {"champion": result.champion, "verdicts": [round.verdict.verdict for round in result.rounds]}
        overall = {"against_original": result.verdict and result.verdict.to_json()["metrics"]}
        show(paths(result) | summary | overall, _summary(result))
    raise typer.Exit(0 if result.champion else NEGATIVE_VERDICT)


def _summary(result: Improvement) -> Parts:
    from pawl.runs.folder import RunFolder

    yield ""
    yield table(
        ["round", "from", "against", "before", "after", "gain", "bounds", "verdict"],
        (
            [
                str(round.number),
                str(round.parent or "original"),
                str(round.incumbent or "original"),
                *comparison_cells(round.verdict.metrics[round.verdict.deciding_metric])[:-1],
                round.verdict.verdict,
            ]
            for round in result.rounds
        ),
    )
    if result.verdict is None or result.adapter is None:
        last = quoted(RunFolder(result.run_dir).round(len(result.rounds)).path)
        yield f"\nNo round was promoted, so the original stays champion. If you disagree: pawl export {last} DIR"
        return
    name = result.verdict.deciding_metric
    yield f"\nThe champion is round {result.champion}, in {short(result.model or result.adapter)}."
    yield f"Against the original, {name} went {result.verdict.metrics[name]}. These rows chose it, so that flatters it."
