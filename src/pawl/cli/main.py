"""The `pawl` command's signatures. Each imports its function as it runs, so `--help` does not wait for torch."""

import gc
import io
import sys
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import pawl
from pawl.cli import use
from pawl.cli.app import (
    MODEL_HELP,
    ConfigFile,
    Json,
    Overrides,
    Overwrite,
    Resume,
    app,
    check_early,
    command,
    load,
)
from pawl.cli.show import results as show
from pawl.cli.show.audit import audit_summary
from pawl.cli.show.check import check_summary
from pawl.cli.show.parts import quoted, short
from pawl.cli.show.verdict import report_summary
from pawl.cli.terminal import NEGATIVE_VERDICT, terminal
from pawl.text import printable

ANY_MODEL_HELP = f"{MODEL_HELP} Or a server's, as URL#NAME."
KeyVariable = Annotated[
    str | None, typer.Option(metavar="VARIABLE", help="The environment variable with the key for its URL.")
]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer that the locale cannot print must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(200_000)  # by default, a fifth of the time that torch takes to import goes on collections
    app(prog_name="pawl")


@command
def init(
    example: Annotated[
        str, typer.Argument(metavar="EXAMPLE", help="tickets, gsm8k, judge-loop, dialogue, tools, agent or env-server.")
    ],
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    json: Json = False,
) -> None:
    """Write a working config, data and reward file to start from."""
    with terminal(json) as present:
        config = pawl.init(example, directory)
        present({"config": config}, show.init_summary(example, config))


@command
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    gpu: Annotated[float | None, typer.Option(metavar="GB", help="Plan for a card with this much memory.")] = None,
    time: Annotated[bool, typer.Option("--time", help="Time two steps, and estimate the whole run.")] = False,
    json: Json = False,
) -> None:
    """Validate the config, data and rewards without loading weights, and show what a run would be."""
    with terminal(json) as present:
        settings = load(config, overrides)
        findings = pawl.check(settings, gpu=gpu, time=time)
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
        figures = {"candidate": result.candidate, "gate": result.verdict and result.verdict.to_json()}
        present(show.common_keys(result) | figures, show.train_summary(result))
    raise typer.Exit(NEGATIVE_VERDICT if result.verdict and not result.verdict.promoted else 0)


@command
def eval(
    config: ConfigFile,
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(metavar="MODEL", help=f"{ANY_MODEL_HELP} Default: the config's.")] = None,
    split: Annotated[
        Literal["test", "validation", "train"] | None, typer.Option(help="Default: test, the held-out rows.")
    ] = None,
    samples: Annotated[int | None, typer.Option(metavar="N", help="Answers for each row, with pass@k.")] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each row, with its answer, reference and scores.")
    ] = None,
    wrong_only: Annotated[
        bool, typer.Option("--wrong-only", help="Write only the training rows that are wrong, for data.train.")
    ] = False,
    overwrite: Overwrite = False,
    api_key_env: KeyVariable = None,
    json: Json = False,
) -> None:
    """Score a model, with intervals, and row by row if you wish."""
    with terminal(json) as present:
        settings = load(config, overrides)
        options: dict[str, Any] = {"split": split, "samples": samples, "output": output, "wrong_only": wrong_only}
        evaluation = pawl.eval(settings, model=model, **options, overwrite=overwrite, api_key_env=api_key_env)
        summary = list(show.eval_summary(evaluation))
        if wrong_only and evaluation.wrong:
            summary += show.training_on_wrong_rows(evaluation, [str(config), *(overrides or ())], settings, model)
        present(evaluation.to_json(), summary)


@command
def gate(
    config: ConfigFile,
    candidate: Annotated[str, typer.Option(metavar="MODEL", help=ANY_MODEL_HELP)],
    overrides: Overrides = None,
    incumbent: Annotated[str | None, typer.Option(metavar="MODEL", help="The model to beat.")] = None,
    api_key_env: KeyVariable = None,
    incumbent_api_key_env: KeyVariable = None,
    json: Json = False,
) -> None:
    """Decide whether the candidate is better than the incumbent. Exits 3 unless it is promoted."""
    with terminal(json) as present:
        settings = load(config, overrides)
        keys: dict[str, Any] = {"api_key_env": api_key_env, "incumbent_api_key_env": incumbent_api_key_env}
        verdict = pawl.gate(settings, candidate=candidate, incumbent=incumbent, **keys)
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
        present(show.common_keys(result) | summary | overall, show.improve_summary(result))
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
        present(show.common_keys(result) | figures, show.sweep_summary(result))
    raise typer.Exit(NEGATIVE_VERDICT if result.verdict and not result.verdict.promoted else 0)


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


for function in (use.sample, use.predict, use.export, use.serve):
    command(function)
