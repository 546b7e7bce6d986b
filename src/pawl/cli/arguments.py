"""The arguments that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from pawl.config.settings import Config

MODEL_HELP = "A run folder, an adapter folder, a model folder or a Hub name."

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="section.key=value", help="Settings that override the file.")
]
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from where the run in run.dir stopped.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Let the model run the Python code that it ships.")]


def load(config: Path, overrides: list[str] | None) -> "Config":
    """Read the config before the job is imported, so that a typo is reported without the wait for torch."""
    from pawl.config.load import load_config

    return load_config(config, overrides or ())
