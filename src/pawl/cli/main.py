"""The commands. Each imports its job only when it runs, so that `pawl --help` does not wait for torch."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import pawl
from pawl.cli import results
from pawl.cli.terminal import terminal

if TYPE_CHECKING:
    from pawl.config.settings import Config

app = typer.Typer(
    help="Fine-tune a language model with GRPO + LoRA, and keep it only if held-out evidence says it is better.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

NOT_PROMOTED = 3
_MODEL = "A run folder, an adapter folder, a model folder or a Hub name."

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="section.key=value", help="Settings that override the file.")
]
Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from where the run in run.dir stopped.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Let the model run the Python code that it ships.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"pawl {pawl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


@app.command()
def init(
    example: Annotated[str, typer.Argument(metavar="EXAMPLE", help="An unknown name lists those that there are.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    json: Json = False,
) -> None:
    """Write a working config, data and reward file to start from."""
    with terminal(json) as show:
        config = pawl.init(example, directory)
        show({"config": config}, results.initialised(config))


@app.command()
def check(config: ConfigFile, overrides: Overrides = None, json: Json = False) -> None:
    """Validate the config, data and rewards without loading weights, and show what a run would be."""
    with terminal(json) as show:
        settings = _load(config, overrides)
        findings = pawl.check(settings)
        show(findings.to_json(), results.checked(findings))


@app.command()
def train(config: ConfigFile, overrides: Overrides = None, resume: Resume = False, json: Json = False) -> None:
    """Train with GRPO, gate the result on held-out rows, and merge it if it is promoted."""
    with terminal(json) as show:
        settings = _load(config, overrides)
        result = pawl.train(settings, resume=resume)
        show(_paths(result) | {"gate": result.verdict and result.verdict.to_json()}, results.trained(result))
    raise typer.Exit(NOT_PROMOTED if result.verdict and not result.verdict.promoted else 0)


@app.command("eval")
def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(metavar="MODEL", help=f"{_MODEL} Default: the config's.")] = None,
    json: Json = False,
) -> None:
    """Score a model on the held-out rows, with intervals."""
    with terminal(json) as show:
        settings = _load(config, overrides)
        evaluation = pawl.eval(settings, model=model)
        show(evaluation.to_json(), results.evaluated(evaluation))


@app.command()
def gate(
    config: ConfigFile,
    candidate: Annotated[str, typer.Option(metavar="MODEL", help=_MODEL)],
    overrides: Overrides = None,
    incumbent: Annotated[str | None, typer.Option(metavar="MODEL", help="Default: the config's model.")] = None,
    json: Json = False,
) -> None:
    """Decide whether the candidate is better than the incumbent. Exits 3 unless it is promoted."""
    with terminal(json) as show:
        settings = _load(config, overrides)
        verdict = pawl.gate(settings, candidate=candidate, incumbent=incumbent)
        show(verdict.to_json(), results.gated(verdict, candidate))
    raise typer.Exit(0 if verdict.promoted else NOT_PROMOTED)


@app.command()
def improve(
    config: ConfigFile,
    rounds: Annotated[int, typer.Option(metavar="N", help="Rounds in all, counting those before a resume.")],
    overrides: Overrides = None,
    patience: Annotated[int | None, typer.Option(metavar="N", help="Stop after N rounds with no promotion.")] = None,
    resume: Resume = False,
    json: Json = False,
) -> None:
    """Train, gate, promote or roll back, and repeat. Exits 3 if no round is promoted."""
    with terminal(json) as show:
        settings = _load(config, overrides)
        result = pawl.improve(settings, rounds=rounds, patience=patience, resume=resume)
        summary = {"champion": result.champion, "verdicts": [round.verdict.verdict for round in result.rounds]}
        overall = {"against_original": result.verdict and result.verdict.to_json()["metrics"]}
        show(_paths(result) | summary | overall, results.improved(result))
    raise typer.Exit(0 if result.champion else NOT_PROMOTED)


@app.command()
def sample(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="It fills the template that the model trained with.")],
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
        answers = pawl.sample(model, prompt, **options, trust_remote_code=trust_remote_code)
        show(vars(answers), results.sampled(answers))


@app.command()
def export(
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
        show(vars(exported), results.exported(exported))


def _load(config: Path, overrides: list[str] | None) -> "Config":
    """Read the config before the job is imported, so that a typo is reported without the wait for torch."""
    from pawl.config.load import load_config

    return load_config(config, overrides or ())


def _paths(result: Any) -> dict[str, Any]:
    return {"run_dir": result.run_dir, "adapter": result.adapter, "model": result.model}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer that the locale cannot print must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="pawl")
