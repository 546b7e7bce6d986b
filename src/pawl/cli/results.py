"""What each command prints when it is done."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from pawl.jobs.progress import excerpt, number, printable

if TYPE_CHECKING:
    from pawl.jobs.check import Findings
    from pawl.jobs.eval import Evaluation
    from pawl.jobs.export import Export
    from pawl.jobs.improve import Improvement
    from pawl.jobs.sample import Answers
    from pawl.jobs.train import Result
    from pawl.verdict.paired import Comparison
    from pawl.verdict.record import Verdict

Parts = Iterator[RenderableType]

_COLOURS = {"promoted": "bold green", "inconclusive": "bold yellow", "rejected": "bold red"}


def initialised(config: Path) -> Parts:
    yield f"Wrote {config} and the files beside it. Next:"
    yield from (f"  pawl {command} {_quoted(config)}" for command in ("check", "train"))


def checked(findings: Findings) -> Parts:
    tokens, gain, gate = findings.prompt_tokens, findings.smallest_detectable_gain, findings.config["gate"]
    yield Text("The first prompt, as the model sees it:", style="bold")
    yield findings.first_prompt + "\n"
    rows = f"{findings.train_rows:,} to train on, {findings.watch_rows:,} to watch, {findings.eval_rows:,} to confirm"
    cut = f"; {tokens['over']:,} of {tokens['counted']:,} will be cut to {tokens['limit']}" if tokens["over"] else ""
    memory = f"about {findings.memory_gb:.1f} of {findings.device_memory_gb:.0f} GB"
    yield f"rows     {rows}"
    yield f"prompts  {tokens['min']} to {tokens['max']} tokens, median {tokens['median']}{cut}"
    yield f"rewards  {', '.join(findings.rewards)}"
    yield f"training {findings.steps:,} steps, {findings.trainable_parameters:,} parameters, {findings.path} path"
    yield f"memory   {memory}, in {findings.dtype} on {findings.device}"
    if not gate["enabled"]:
        yield "gate     off"
        return
    yield f"gate     decided by {findings.metrics[0]}; " + (
        f"on a right-or-wrong score, these rows can show a gain of about {gain * 100:.0f} points or more"
        if gain
        else "these rows are too few to show any gain"
    )
    if not gain or gain > 0.15:
        yield "         Hold out more rows. If a run is inconclusive, `pawl export` still gives you its model."
    if not gate["metrics"]:
        yield "         That is the training reward. Add gate.metrics to catch a model that only games it."


def trained(result: Result) -> Parts:
    from pawl.jobs.export import serve_command

    yield f"\nadapter  {_short(result.adapter)}"
    if result.model:
        yield f"model    {_short(result.model)}"
    if result.verdict is None or result.verdict.promoted:
        yield f"try it   pawl sample {_quoted(result.run_dir)} PROMPT"
        yield f"serve it {serve_command(Path(_short(result.model or result.adapter)))}"
    else:
        yield f"No model was merged. If you disagree with the verdict: pawl export {_quoted(result.run_dir)} DIR"
    if result.verdict:
        yield from judged(result.verdict)


def evaluated(evaluation: Evaluation) -> Parts:
    yield _table(
        ["metric", "mean", f"{evaluation.confidence * 100:g}% interval", "prompts", "unscored"],
        (
            [
                name,
                number(score.mean),
                f"{'about ' * score.approximate}{score.low:.3f} to {score.high:.3f}",
                f"{score.rows:,}",
                f"{score.unscored:,}",
            ]
            for name, score in evaluation.metrics.items()
        ),
    )


def gated(verdict: Verdict, candidate: str) -> Parts:
    if not verdict.promoted:
        yield f"If you disagree with the verdict, you can still merge it: pawl export {shlex.quote(candidate)} DIR"
    yield from judged(verdict)


def judged(verdict: Verdict) -> Parts:
    first, *others = verdict.metrics.items()
    rows = [first, *((f"  {name}", result) for name, result in verdict.types.items()), *others]
    rows += [("(training reward)", verdict.training_reward)] if verdict.training_reward else []
    yield ""
    yield _table(
        ["held out", "before", "after", "gain", "bounds", "prompts"], ([name, *_cells(result)] for name, result in rows)
    )
    for row in verdict.hacking.rows if verdict.hacking else ():
        yield f"\n{row.place}  reward {row.reward_gain:+.2f}, metric {row.metric_gain:+.2f}"
        yield f"  prompt  {excerpt(row.prompt, ending=True)}"
        yield f"  before  {excerpt(row.before)}"
        yield f"  after   {excerpt(row.after)}"
    yield ""
    yield from verdict.notes
    yield Text.assemble((f"{verdict.verdict}: ", _COLOURS[verdict.verdict]), printable("\n".join(verdict.reasons)))


def improved(result: Improvement) -> Parts:
    yield ""
    yield _table(
        ["round", "from", "against", "before", "after", "gain", "bounds", "verdict"],
        (
            [
                str(round.number),
                str(round.parent or "original"),
                str(round.incumbent or "original"),
                *_cells(round.verdict.metrics[round.verdict.deciding_metric])[:-1],
                round.verdict.verdict,
            ]
            for round in result.rounds
        ),
    )
    if result.verdict is None or result.adapter is None:
        last = _quoted(result.run_dir / "rounds" / f"{len(result.rounds):03d}")
        yield f"\nNo round was promoted, so the original stays champion. If you disagree: pawl export {last} DIR"
        return
    name = result.verdict.deciding_metric
    yield f"\nThe champion is round {result.champion}, in {_short(result.model or result.adapter)}."
    yield f"Against the original, {name} went {result.verdict.metrics[name]}. These rows chose it, so that flatters it."


def sampled(answers: Answers) -> Parts:
    if answers.base is None:
        yield answers.trained
    else:
        yield _table(["trained", "base"], [[answers.trained, answers.base]])


def exported(export: Export) -> Parts:
    yield f"Wrote {_short(export.path)}. Its pawl.json has the prompt templates that it was trained with. To serve it:"
    yield f"  {export.serve}"


def _cells(result: Comparison) -> list[str]:
    gain = "-" if result.gain is None else f"{result.gain:+.3f}"
    return [
        number(result.before),
        number(result.after),
        gain,
        f"{result.low:+.3f} to {result.high:+.3f}",
        f"{result.rows:,}",
    ]


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _quoted(path: Path) -> str:
    return shlex.quote(_short(path))
