"""`pawl init`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import pawl
from pawl.cli.arguments import Json
from pawl.cli.results import Parts, quoted
from pawl.cli.terminal import terminal

if TYPE_CHECKING:
    pass


def command(
    example: Annotated[str, typer.Argument(metavar="EXAMPLE", help="An unknown name lists those that there are.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    json: Json = False,
) -> None:
    """Write a working config, data and reward file to start from."""
    with terminal(json) as show:
        config = pawl.init(example, directory)
        show({"config": config}, _summary(config))


def _summary(config: Path) -> Parts:
    yield f"Wrote {config} and the files beside it. Next:"
    yield from (f"  pawl {command} {quoted(config)}" for command in ("check", "train"))
