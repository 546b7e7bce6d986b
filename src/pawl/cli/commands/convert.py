"""`pawl convert`."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import pawl
from pawl.cli.arguments import Json
from pawl.cli.terminal import terminal
from pawl.jobs.progress import printable

if TYPE_CHECKING:
    from pawl.config.convert.conversion import Conversion


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A YAML file.")],
    from_: Annotated[
        Literal["oumi", "trl"] | None, typer.Option("--from", help="The file's tool. Default: what its keys suggest.")
    ] = None,
    to: Annotated[Literal["trl"] | None, typer.Option(help="Write GRPOConfig's and LoraConfig's arguments.")] = None,
    json: Json = False,
) -> None:
    """Translate a config from Oumi or TRL, or to TRL, and list every key that cannot be carried."""
    with terminal(json) as show:
        conversion = pawl.convert(file, from_=from_, to=to)
        if json:
            show(asdict(conversion), ())
        else:
            sys.stdout.buffer.write(conversion.text.encode())  # it goes to a file, whatever the terminal's encoding
            sys.stdout.flush()
            print(*map(printable, _summary(conversion)), sep="\n", file=sys.stderr)


def _summary(conversion: "Conversion") -> Iterator[str]:
    carried, unneeded, lost = len(conversion.carried), len(conversion.unneeded), len(conversion.lost)
    yield f"Keys: {carried} carried, {unneeded} not needed, {lost} not carried. The comments give the reasons."
    for key, reason in conversion.lost.items():  # the comments mostly go to a file, where a slip would be missed
        yield f"  Not carried: {key}" + (f". {reason}" if "Did you mean" in reason else "")
    yield from (f"  To fill in: {setting}" for setting in conversion.to_fill_in)
