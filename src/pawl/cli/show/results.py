"""What a command made, and what to do with it next."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pawl.cli.show.parts import Parts, quoted, short, table
from pawl.cli.show.verdict import comparison_cells, judged
from pawl.text import number

if TYPE_CHECKING:
    from pawl.commands.evaluate import Evaluation
    from pawl.commands.export import Export
    from pawl.commands.improve import Improvement
    from pawl.commands.sample import Answers
    from pawl.commands.sweep import SweepResult
    from pawl.commands.train import TrainResult
    from pawl.config.convert.mapping import Conversion
    from pawl.evaluation.verdict import Verdict


def init_summary(example: str, config: Path) -> Parts:
    yield f"Wrote {config} and the files beside it. Next:"
    server = config.with_name("server.py")
    if server.exists():
        yield f"  python {quoted(server)}    # and leave it running"
    yield f"  pawl check {quoted(config)}"
    yield f"  pawl improve {quoted(config)} --rounds 2" if example == "judge-loop" else f"  pawl train {quoted(config)}"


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
        yield f"serve it {serve_command(Path(short(result.model or result.adapter)))}"
    elif result.model:
        yield "It was promoted under the earlier settings, so it stays."
    else:
        yield f"No model was merged. If you disagree with the verdict: pawl export {quoted(result.run_dir)} DIR"
    if result.verdict:
        yield from judged(result.verdict)


def sweep_summary(result: SweepResult) -> Parts:
    from pawl.commands.train import TrainResult

    yield ""
    yield table(
        ["arm", "steps", "watch score when last compared"],
        ([arm.name, str(arm.steps), "failed" if arm.score is None else number(arm.score)] for arm in result.arms),
    )
    yield f"\nThe winner's settings are in {short(result.arms[0].run_dir / 'config.yaml')}."
    yield from train_summary(TrainResult(result.run_dir, result.adapter, result.model, result.verdict))


def eval_summary(evaluation: Evaluation) -> Parts:
    first, *others = evaluation.metrics.items()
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
            for name, score in (first, *((f"  {name}", score) for name, score in evaluation.types.items()), *others)
        ),
    )


def gate_summary(verdict: Verdict, candidate: str) -> Parts:
    if not verdict.promoted:
        yield f"If you disagree with the verdict, you can still merge it: pawl export {shlex.quote(candidate)} DIR"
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
        return
    name = result.verdict.deciding_metric
    yield f"\nThe champion is round {result.champion}, in {short(result.model or result.adapter)}."
    yield f"Against the original, {name} went {result.verdict.metrics[name]}. These rows chose it, so that flatters it."


def sample_summary(answers: Answers) -> Parts:
    if answers.base is None:
        yield answers.trained
    else:
        yield table(["trained", "base"], [[answers.trained, answers.base]])


def export_summary(export: Export) -> Parts:
    yield f"It is in {short(export.path)}, with the prompt templates of its training in pawl.json. To serve it:"
    yield f"  {export.serve}"


def convert_summary(conversion: Conversion) -> Iterator[str]:
    carried, unneeded, lost = len(conversion.carried), len(conversion.unneeded), len(conversion.lost)
    yield f"Keys: {carried} carried, {unneeded} not needed, {lost} not carried. The comments give the reasons."
    for key, reason in conversion.lost.items():  # the comments mostly go to a file, where a slip would be missed
        yield f"  Not carried: {key}" + (f". {reason}" if "Did you mean" in reason else "")
    yield from (f"  To fill in: {setting}" for setting in conversion.to_fill_in)


def paths(result: Any) -> dict[str, Any]:
    return {"run_dir": result.run_dir, "adapter": result.adapter, "model": result.model}
