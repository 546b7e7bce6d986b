"""`pawl sample`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

import pawl
from pawl.cli.arguments import Json, Model, Trust
from pawl.cli.results import Parts, table
from pawl.cli.terminal import terminal

if TYPE_CHECKING:
    from pawl.jobs.sample import Answers


def command(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="It fills the template that the model trained with.")],
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which of env.tasks words the prompt. Default: the first.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    max_tokens: Annotated[int | None, typer.Option(help="Default: the limit in training.")] = None,
    seed: int = 0,
    device: Annotated[str, typer.Option(help="auto, cpu, mps, cuda or cuda:N.")] = "auto",
    trust_remote_code: Trust = False,
    json: Json = False,
) -> None:
    """Show answers from the trained model and from its base, side by side."""
    with terminal(json) as show:
        options: dict[str, Any] = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed, "device": device}
        answers = pawl.sample(model, prompt, task=task, **options, trust_remote_code=trust_remote_code)
        show(vars(answers), _summary(answers))


def _summary(answers: Answers) -> Parts:
    if answers.base is None:
        yield answers.trained
    else:
        yield table(["trained", "base"], [[answers.trained, answers.base]])
