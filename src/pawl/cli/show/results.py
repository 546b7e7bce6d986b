"""What a command made, and what to do with it next."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pawl.cli.show.parts import Parts, quoted, short, table
from pawl.cli.show.verdict import comparison_cells, judged
from pawl.files import user_path
from pawl.text import count, number

if TYPE_CHECKING:
    from pawl.commands.evaluate import Evaluation
    from pawl.commands.export import Export
    from pawl.commands.improve import Improvement
    from pawl.commands.predict import Prediction
    from pawl.commands.sample import Answers
    from pawl.commands.sweep import SweepResult
    from pawl.commands.train import TrainResult
    from pawl.config.convert.mapping import Conversion
    from pawl.config.schema import Config
    from pawl.evaluation.verdict import Verdict


def init_summary(example: str, config: Path) -> Parts:
    yield f"Wrote {config} and the files beside it. Next:"
    server = config.with_name("server.py")
    if server.exists():
        yield f"  python {quoted(server)}    # and leave it running"
    if example == "gsm8k":
        yield "  pip install 'pawl-rl[datasets]'"
    yield f"  pawl check {quoted(config)}"
    yield f"  pawl improve {quoted(config)} --rounds 2" if example == "judge-loop" else f"  pawl train {quoted(config)}"
    if example == "gsm8k":
        from pawl.examples.gsm8k import ON_A_LAPTOP

        yield "That needs a GPU. On a laptop:"
        yield f"  pawl train {quoted(config)} {' '.join(ON_A_LAPTOP)}"


def train_summary(result: TrainResult) -> Parts:
    from pawl.commands.export import serve_command

    yield f"\nadapter  {short(result.adapter)}"
    yield f"report   {short(result.run_dir / 'report.html')}"
    if result.model:
        yield f"model    {short(result.model)}"
    if result.candidate:
        yield "These are the model that was promoted earlier, which stays until a better one is proven."
        yield f"To take the newer one all the same: pawl export {quoted(result.candidate)} DIR"
    elif result.verdict is None or result.verdict.promoted:
        yield f"try it   pawl sample {quoted(result.run_dir)} PROMPT"
        yield f"use it   pawl predict {quoted(result.run_dir)} FILE --output answers.jsonl"
        yield f"serve it {serve_command(Path(short(result.model or result.adapter)))}"
    elif result.model:
        yield "It was promoted under the earlier settings, so it stays."
    else:
        yield f"No model was merged. If you disagree with the verdict: pawl export {quoted(result.run_dir)} DIR"
    if result.verdict:
        yield from judged(result.verdict)
    yield from _warm_start(result)


def _warm_start(result: TrainResult | Improvement) -> Parts:
    if verdict := result.warm_start:
        yield f"\nThe warm start alone, against the original model, is {verdict.verdict}: {' '.join(verdict.reasons)}"
        if verdict.promoted:
            yield f"To take it: pawl export {quoted(result.run_dir / 'sft')} DIR"


def sweep_summary(result: SweepResult) -> Parts:
    from pawl.commands.train import TrainResult

    yield ""
    yield table(
        ["arm", "steps", "watch score when last compared"],
        ([arm.name, str(arm.steps), "failed" if arm.score is None else number(arm.score)] for arm in result.arms),
    )
    yield f"\nThe winner's settings are in {short(result.arms[0].run_dir / 'config.yaml')}."
    yield from train_summary(
        TrainResult(result.run_dir, result.adapter, result.model, result.verdict, warm_start=result.warm_start)
    )


def eval_summary(evaluation: Evaluation) -> Parts:
    first, *others = evaluation.metrics.items()
    types = [(f"  {name}", score) for name, score in evaluation.types.items()]
    passes = [(f"pass@{k}", score) for k, score in evaluation.pass_at.items()]
    yield table(
        ["metric", "mean", f"{evaluation.confidence * 100:g}% interval", "prompts", "unscored"],
        (
            [
                name,
                number(score.mean),
                f"{'about ' if score.approximate else ''}{score.low:.3f} to {score.high:.3f}",
                f"{score.rows:,}",
                f"{score.unscored:,}",
            ]
            for name, score in (first, *types, *others, *passes)
        ),
    )
    if evaluation.output:
        yield f"\nWrong answers: {count(evaluation.wrong, 'row')}. Wrote {short(evaluation.output)}."
    if evaluation.split == "train" and not (evaluation.wrong or evaluation.pass_at):
        yield "To find the rows that it gets wrong now and then, add --samples 8."


def training_on_wrong_rows(
    evaluation: Evaluation, arguments: Sequence[str], config: Config, model: str | None
) -> Parts:
    """`arguments` are the config and its overrides, as they were typed."""
    from pawl.runs.saved_model import find_model

    assert evaluation.output is not None
    changes = {"data.train": short(evaluation.output)}
    if model and "://" not in model:
        changes |= (
            {"model.adapter": model} if find_model(model).adapter else {"model.name": model, "model.adapter": "null"}
        )
        changes |= {"sft": "null"} if config.sft else {}
    if config.data.watch_size:
        changes["data.watch_size"] = "null"
    folders = (config.run_dir.with_name(f"{config.run_dir.name}-{number}") for number in itertools.count(2))
    free = next(folder for folder in folders if not folder.exists())
    changes |= {"run.name": free.name} if config.run_dir.name == config.run.name else {"run.dir": short(free)}
    kept = [argument for argument in arguments if argument.partition("=")[0] not in changes]
    yield "To train on them:"
    yield f"  pawl train {shlex.join([*kept, *map('='.join, changes.items())])}"


def gate_summary(verdict: Verdict, candidate: str) -> Parts:
    from pawl.runs.saved_model import find_model

    if "://" not in candidate and find_model(candidate).adapter:
        opening = "To merge it" if verdict.promoted else "If you disagree with the verdict, you can still merge it"
        yield f"{opening}: pawl export {shlex.quote(candidate)} DIR"
    yield from judged(verdict)


def improve_summary(result: Improvement) -> Parts:
    from pawl.runs.folder import RunFolder

    yield ""
    yield table(
        ["round", "from", "against", "before", "after", "gain", "bounds", "verdict"],
        (
            [
                str(round.number),
                str(round.parent or "original"),
                str(round.incumbent or "original"),
                *comparison_cells(round.verdict.metrics[round.verdict.deciding_metric])[:-1],
                round.verdict.verdict,
            ]
            for round in result.rounds
        ),
    )
    if result.verdict is None or result.adapter is None:
        last = quoted(RunFolder(result.run_dir).round(len(result.rounds)).path)
        yield f"\nNo round was promoted, so the original stays champion. If you disagree: pawl export {last} DIR"
        yield from _warm_start(result)
        return
    name = result.verdict.deciding_metric
    yield f"\nThe champion is round {result.champion}, in {short(result.model or result.adapter)}."
    yield f"Against the original, {name} went {result.verdict.metrics[name]}. These rows chose it, so that flatters it."


def sample_summary(answers: Answers) -> Parts:
    if answers.base is None:
        yield answers.trained
    else:
        yield table(["trained", "base"], [[answers.trained, answers.base]])


def predict_summary(prediction: Prediction) -> Parts:
    rows = count(prediction.rows, "row")
    yield f"Wrote {rows} to {short(prediction.output)}, with the answers in `{prediction.column}`."
    if prediction.column != "completion":
        yield "The rows have a `completion` of their own, which is as it was."


def export_summary(export: Export, model: str, for_ollama: bool) -> Parts:
    from pawl.commands.export import ollama_command, ollama_name
    from pawl.runs.folder import RunFolder

    if not for_ollama:
        yield f"It is in {short(export.path)}, with the prompt templates of its training in pawl.json. To serve it:"
        yield f"  {export.serve}"
        return
    name, run = ollama_name(export.path), RunFolder.holding(user_path(model).absolute())
    config = quoted(run.owner.config) if run else "CONFIG"
    yield f"It is in {short(export.path)}, with a Modelfile. To serve it, and to gate what Ollama then serves:"
    yield f"  {ollama_command(Path(short(export.path)))}"
    yield f"  pawl gate {config} --candidate 'http://127.0.0.1:11434#{name}'"
    yield f"  ollama run {name} PROMPT"


def convert_summary(conversion: Conversion) -> Iterator[str]:
    carried, unneeded, lost = len(conversion.carried), len(conversion.unneeded), len(conversion.lost)
    yield f"Keys: {carried} carried, {unneeded} not needed, {lost} not carried. The comments give the reasons."
    for key, reason in conversion.lost.items():  # the comments mostly go to a file, where a slip would be missed
        yield f"  Not carried: {key}" + (f". {reason}" if "Did you mean" in reason else "")
    yield from (f"  To fill in: {setting}" for setting in conversion.to_fill_in)


def common_keys(result: TrainResult | SweepResult | Improvement) -> dict[str, Any]:
    warm_start = result.warm_start and result.warm_start.to_json()
    return {"run_dir": result.run_dir, "adapter": result.adapter, "model": result.model, "warm_start": warm_start}
