"""The `pawl` command's signatures. Each imports its function as it runs, so `--help` does not wait for torch."""

import gc
import io
import sys
from collections.abc import Callable
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand

import pawl
from pawl.cli.show import results as show
from pawl.cli.show.audit import audit_summary
from pawl.cli.show.check import check_summary
from pawl.cli.show.parts import quoted, short
from pawl.cli.show.verdict import report_summary
from pawl.cli.terminal import NEGATIVE_VERDICT, terminal
from pawl.text import printable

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


app = typer.Typer(
    help="Fine-tune a language model with GRPO + LoRA, and keep it only if held-out evidence says it is better.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer that the locale cannot print must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(200_000)  # by default, a fifth of the time that torch takes to import goes on collections
    app(prog_name="pawl")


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


@command
def init(
    example: Annotated[
        str, typer.Argument(metavar="EXAMPLE", help="tickets, judge-loop, dialogue, tools, agent or env-server.")
    ],
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    json: Json = False,
) -> None:
    """Write a working config, data and reward file to start from."""
    with terminal(json) as present:
        config = pawl.init(example, directory)
        present({"config": config}, show.init_summary(example, config))


@command
def check(config: ConfigFile, overrides: Overrides = None, json: Json = False) -> None:
    """Validate the config, data and rewards without loading weights, and show what a run would be."""
    with terminal(json) as present:
        settings = load(config, overrides)
        findings = pawl.check(settings)
        present(findings.to_json(), check_summary(findings))


@command
def audit(
    config: ConfigFile,
    overrides: Overrides = None,
    pairs: Annotated[
        str | None, typer.Option(metavar="FILE", help="Labelled pairs, with prompt, chosen and rejected.")
    ] = None,
    json: Json = False,
) -> None:
    """Test the rewards before training on them. Exits 3 if it finds a fault."""
    with terminal(json) as present:
        settings = load(config, overrides)
        audit = pawl.audit(settings, pairs=pairs)
        present(audit.to_json(), audit_summary(audit))
    raise typer.Exit(0 if audit.passed else NEGATIVE_VERDICT)


@command
def sft(config: ConfigFile, overrides: Overrides = None, resume: Resume = False, json: Json = False) -> None:
    """Train the supervised warm start alone. `pawl train` then starts from it."""
    with terminal(json) as present:
        check_early(config, overrides, resume, "sft")
        result = pawl.sft(config, *overrides or (), resume=resume)
        summary = [
            f"\nadapter  {short(result.adapter)}",
            f"try it   pawl sample {quoted(result.run_dir)} PROMPT",
        ]
        present({"run_dir": result.run_dir, "adapter": result.adapter}, summary)


@command
def train(config: ConfigFile, overrides: Overrides = None, resume: Resume = False, json: Json = False) -> None:
    """Train with GRPO, gate the result on held-out rows, and merge it if it is promoted."""
    with terminal(json) as present:
        check_early(config, overrides, resume, "train")
        result = pawl.train(config, *overrides or (), resume=resume)
        gate = result.verdict and result.verdict.to_json()
        present(show.paths(result) | {"candidate": result.candidate, "gate": gate}, show.train_summary(result))
    raise typer.Exit(NEGATIVE_VERDICT if result.verdict and not result.verdict.promoted else 0)


@command
def eval(
    config: ConfigFile,
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(metavar="MODEL", help=f"{MODEL_HELP} Default: the config's.")] = None,
    json: Json = False,
) -> None:
    """Score a model on the held-out rows, with intervals."""
    with terminal(json) as present:
        settings = load(config, overrides)
        evaluation = pawl.eval(settings, model=model)
        present(evaluation.to_json(), show.eval_summary(evaluation))


@command
def gate(
    config: ConfigFile,
    candidate: Annotated[str, typer.Option(metavar="MODEL", help=MODEL_HELP)],
    overrides: Overrides = None,
    incumbent: Annotated[str | None, typer.Option(metavar="MODEL", help="The model to beat.")] = None,
    json: Json = False,
) -> None:
    """Decide whether the candidate is better than the incumbent. Exits 3 unless it is promoted."""
    with terminal(json) as present:
        settings = load(config, overrides)
        verdict = pawl.gate(settings, candidate=candidate, incumbent=incumbent)
        present(verdict.to_json(), show.gate_summary(verdict, candidate))
    raise typer.Exit(0 if verdict.promoted else NEGATIVE_VERDICT)


@command
def improve(
    config: ConfigFile,
    rounds: Annotated[int, typer.Option(metavar="N", help="Rounds in all, counting those before a resume.")],
    overrides: Overrides = None,
    patience: Annotated[int | None, typer.Option(metavar="N", help="Stop after N rounds with no promotion.")] = None,
    resume: Resume = False,
    json: Json = False,
) -> None:
    """Train, gate, promote or roll back, and repeat. Exits 3 if no round is promoted."""
    with terminal(json) as present:
        check_early(config, overrides, resume, "improve")
        result = pawl.improve(config, *overrides or (), rounds=rounds, patience=patience, resume=resume)
        summary = {"champion": result.champion, "verdicts": [round.verdict.verdict for round in result.rounds]}
        overall = {"against_original": result.verdict and result.verdict.to_json()["metrics"]}
        present(show.paths(result) | summary | overall, show.improve_summary(result))
    raise typer.Exit(0 if result.champion else NEGATIVE_VERDICT)


@command
def sweep(
    config: ConfigFile,
    overrides: Annotated[
        list[str], typer.Argument(metavar="section.key=a,b,c", help="Values to try, and any other overrides.")
    ],
    resume: Resume = False,
    json: Json = False,
) -> None:
    """Try several settings on one loaded model, drop the losers early, and gate the winner."""
    from pawl.config.sweep import split_axes

    with terminal(json) as present:
        check_early(config, split_axes(overrides)[1], resume, "sweep")
        result = pawl.sweep(config, *overrides, resume=resume)
        figures = {"arms": list(map(asdict, result.arms)), "gate": result.verdict and result.verdict.to_json()}
        present(show.paths(result) | figures, show.sweep_summary(result))
    raise typer.Exit(NEGATIVE_VERDICT if result.verdict and not result.verdict.promoted else 0)


@command
def sample(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="It fills the template that the model trained with.")],
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which of env.tasks words the prompt. Default: the first.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    max_tokens: Annotated[int | None, typer.Option(help="Default: the limit in training.")] = None,
    seed: int = 0,
    device: Annotated[str, typer.Option(help="auto, cpu, mps, cuda or cuda:N.")] = "auto",
    trust_remote_code: Trust = False,
    json: Json = False,
) -> None:
    """Show answers from the trained model and from its base, side by side."""
    with terminal(json) as present:
        options: dict[str, Any] = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed, "device": device}
        answers = pawl.sample(model, prompt, task=task, **options, trust_remote_code=trust_remote_code)
        present(vars(answers), show.sample_summary(answers))


@command
def export(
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
    with terminal(json) as present:
        options: dict[str, Any] = {"adapter": adapter, "dtype": dtype, "push": push, "public": public}
        exported = pawl.export(model, directory, **options, trust_remote_code=trust_remote_code)
        present(vars(exported), show.export_summary(exported))


@command
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders. They may still be in use.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: RUN/report.html, or comparison.html for several.")
    ] = None,
    json: Json = False,
) -> None:
    """Write one offline HTML page about a run, or compare several."""
    with terminal(json) as present:
        report = pawl.report(*runs, output=output)
        present(asdict(report), report_summary(report))


@command
def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a key in PAWL_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    adapters: Annotated[
        Path | None, typer.Option(help="Let requests load the adapters inside this folder. Training needs it.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, mps, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    trust_remote_code: Trust = False,
) -> None:
    """Serve a model to OpenAI clients, and to training runs in place of vLLM."""
    with terminal(as_json=False):
        pawl.serve(
            model,
            host=host,
            port=port,
            adapters=adapters,
            revision=revision,
            device=device,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
        )


@command
def convert(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A YAML file.")],
    from_: Annotated[
        Literal["oumi", "trl"] | None, typer.Option("--from", help="The file's tool. Default: what its keys suggest.")
    ] = None,
    to: Annotated[Literal["trl"] | None, typer.Option(help="Write GRPOConfig's and LoraConfig's arguments.")] = None,
    json: Json = False,
) -> None:
    """Translate a config from Oumi or TRL, or to TRL, and list every key that cannot be carried."""
    with terminal(json) as present:
        conversion = pawl.convert(file, from_=from_, to=to)
        if json:
            present(asdict(conversion), ())
        else:
            sys.stdout.buffer.write(conversion.text.encode())  # it goes to a file, whatever the terminal's encoding
            sys.stdout.flush()
            print(*map(printable, show.convert_summary(conversion)), sep="\n", file=sys.stderr)


@command
def schema() -> None:
    """Print a JSON Schema of the config, for an editor."""
    print(dumps(pawl.schema(), indent=2))
