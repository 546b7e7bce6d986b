"""`pawl export`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import pawl
from pawl.cli.arguments import Json, Model, Trust
from pawl.cli.results import Parts, short
from pawl.cli.terminal import terminal

if TYPE_CHECKING:
    from pawl.jobs.export import Export


def command(
    model: Model,
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the adapter alone, and do not merge.")] = False,
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        typer.Option(help="auto keeps the base's 16 bits unless they would lose the update."),
    ] = "auto",
    trust_remote_code: Trust = False,
    json: Json = False,
) -> None:
    """Write a merged model or the adapter, whatever the gate said."""
    with terminal(json) as show:
        exported = pawl.export(model, directory, adapter=adapter, dtype=dtype, trust_remote_code=trust_remote_code)
        show(vars(exported), _summary(exported))


def _summary(export: Export) -> Parts:
    yield f"Wrote {short(export.path)}. Its pawl.json has the prompt templates that it was trained with. To serve it:"
    yield f"  {export.serve}"
