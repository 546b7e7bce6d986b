"""`pawl export`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import pawl
from pawl.cli.arguments import Json, Model, Trust
from pawl.cli.results import Parts, short
from pawl.cli.terminal import terminal

if TYPE_CHECKING:
    from pawl.jobs.export import Export


def command(
    model: Model,
    directory: Annotated[
        Path | None, typer.Argument(metavar="DIR", help="A new or empty folder. --push can do without.")
    ] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the adapter alone, and do not merge.")] = False,
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        typer.Option(help="auto keeps the base's 16 bits unless they would lose the update."),
    ] = "auto",
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Push it to this repository on the Hub.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Let the repository be public.")] = False,
    trust_remote_code: Trust = False,
    json: Json = False,
) -> None:
    """Write a merged model or the adapter, or push it to the Hub, whatever the gate said."""
    with terminal(json) as show:
        options: dict[str, Any] = {"adapter": adapter, "dtype": dtype, "push": push, "public": public}
        exported = pawl.export(model, directory, **options, trust_remote_code=trust_remote_code)
        show(vars(exported), _summary(exported))


def _summary(export: Export) -> Parts:
    yield f"It is in {short(export.path)}, with the prompt templates of its training in pawl.json. To serve it:"
    yield f"  {export.serve}"
