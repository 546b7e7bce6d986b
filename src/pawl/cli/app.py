"""The `pawl` program, and the arguments that its commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

import pawl

if TYPE_CHECKING:
    from pawl.config.schema import Config

MODEL_HELP = "A run folder, an adapter folder, a model folder or a Hub name."

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="section.key=value", help="Settings that override the file.")
]
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from where the run in run.dir stopped.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Let the model run the Python code that it ships.")]
Device = Annotated[str, typer.Option(help="auto, cpu, mps, cuda or cuda:N.")]
MaxTokens = Annotated[int | None, typer.Option(help="Default: the limit in training.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Task = Annotated[
    str | None, typer.Option(metavar="NAME", help="Which of env.tasks words the prompt. Default: the first.")
]


app = typer.Typer(
    help="Fine-tune a language model with GRPO + LoRA, and keep it only if held-out evidence says it is better.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Other trainers take settings as options, so say how they are written here."""
        known = {"--", *(name for parameter in self.get_params(ctx) for name in parameter.opts)}
        if "overrides" in known and not ctx.resilient_parsing:
            for option in (argument.partition("=")[0] for argument in args if argument.startswith("--")):
                if option not in known and (setting := _setting_for(option)):
                    ctx.fail(f"No such option: {option}. Write a setting as section.key=value: {setting}=...")
        return super().parse_args(ctx, args)


def _setting_for(option: str) -> str | None:
    from pawl.config.messages import setting_meant

    name = option.removeprefix("--")
    return setting_meant((name,), []) or (name if "." in name else None)


def load(config: Path, overrides: list[str] | None) -> "Config":
    """Read the config before the job is imported, so that a typo is reported without the wait for torch."""
    from pawl.config.load import load_config

    return load_config(config, overrides or ())


def check_early(config: Path, overrides: list[str] | None, resume: bool, command: str) -> None:
    """The same for a command that may resume, which needs the file and the overrides apart."""
    from pawl.runs.resume import load_settings

    load_settings(config, overrides or (), resume, command)


def command(function: Callable[..., None]) -> Callable[..., None]:
    return app.command(cls=Command)(function)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"pawl {pawl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass
