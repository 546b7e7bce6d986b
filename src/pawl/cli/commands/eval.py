"""`pawl eval`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

import pawl
from pawl.cli.arguments import MODEL_HELP, ConfigFile, Json, Overrides, load
from pawl.cli.results import Parts, table
from pawl.cli.terminal import terminal
from pawl.jobs.progress import number

if TYPE_CHECKING:
    from pawl.jobs.eval import Evaluation


def command(
    config: ConfigFile,
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(metavar="MODEL", help=f"{MODEL_HELP} Default: the config's.")] = None,
    json: Json = False,
) -> None:
    """Score a model on the held-out rows, with intervals."""
    with terminal(json) as show:
        settings = load(config, overrides)
        evaluation = pawl.eval(settings, model=model)
        show(evaluation.to_json(), _summary(evaluation))


def _summary(evaluation: Evaluation) -> Parts:
    first, *others = evaluation.metrics.items()
    yield table(
        ["metric", "mean", f"{evaluation.confidence * 100:g}% interval", "prompts", "unscored"],
        (
            [
                name,
                number(score.mean),
                f"{'about ' * score.approximate}{score.low:.3f} to {score.high:.3f}",
                f"{score.rows:,}",
                f"{score.unscored:,}",
            ]
            for name, score in (first, *((f"  {name}", score) for name, score in evaluation.types.items()), *others)
        ),
    )
