"""`pawl init`."""

from pathlib import Path
from typing import Annotated

import typer

import pawl
from pawl.cli.arguments import Json
from pawl.cli.results import Parts, quoted
from pawl.cli.terminal import terminal


def command(
    example: Annotated[
        str, typer.Argument(metavar="EXAMPLE", help="tickets, judge-loop, dialogue, tools or env-server.")
    ],
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    json: Json = False,
) -> None:
    """Write a working config, data and reward file to start from."""
    with terminal(json) as show:
        config = pawl.init(example, directory)
        show({"config": config}, _summary(example, config))


def _summary(example: str, config: Path) -> Parts:
    yield f"Wrote {config} and the files beside it. Next:"
    if (server := config.with_name("server.py")).exists():
        yield f"  python {quoted(server)}    # and leave it running"
    yield f"  pawl check {quoted(config)}"
    yield f"  pawl improve {quoted(config)} --rounds 2" if example == "judge-loop" else f"  pawl train {quoted(config)}"
