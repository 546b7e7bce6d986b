"""The `pawl` command."""

import gc
import importlib
import io
import sys
from typing import Annotated

import typer

import pawl
from pawl.cli.arguments import Command

COMMANDS = (
    *("init", "check", "audit", "sft", "train", "eval", "gate", "improve"),
    *("sample", "export", "report", "serve", "convert", "schema"),
)

app = typer.Typer(
    help="Fine-tune a language model with GRPO + LoRA, and keep it only if held-out evidence says it is better.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name in COMMANDS:
    app.command(name, cls=Command)(importlib.import_module(f"pawl.cli.commands.{name}").command)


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
    gc.set_threshold(200_000)  # by default, a fifth of the time that torch takes to import goes on collections
    app(prog_name="pawl")
