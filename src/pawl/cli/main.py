"""The `pawl` command."""

import importlib
import io
import pkgutil
import sys
from typing import Annotated

import typer

import pawl
from pawl.cli import commands

app = typer.Typer(
    help="Fine-tune a language model with GRPO + LoRA, and keep it only if held-out evidence says it is better.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in pkgutil.iter_modules(commands.__path__):
    app.command(module.name)(importlib.import_module(f"{commands.__name__}.{module.name}").command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"pawl {pawl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer that the locale cannot print must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="pawl")
