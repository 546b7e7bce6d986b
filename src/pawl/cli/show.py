"""What each command prints of its result."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from pawl.text import count, excerpt, number, printable

if TYPE_CHECKING:
    from pawl.commands.check import CheckResult
    from pawl.commands.evaluate import Evaluation
    from pawl.commands.export import Export
    from pawl.commands.improve import Improvement
    from pawl.commands.project import Report
    from pawl.commands.sample import Answers
    from pawl.commands.sweep import SweepResult
    from pawl.commands.train import TrainResult
    from pawl.config.convert.mapping import Conversion
    from pawl.evaluation.stats import Comparison
    from pawl.evaluation.verdict import Verdict
    from pawl.rewards.audit.findings import Audit, Finding, PairFigures, RewardFigures

Parts = Iterator[RenderableType]

_COLOURS = {
    "promoted": "bold green",
    "inconclusive": "bold yellow",
    "rejected": "bold red",
    "fault": "bold red",
    "warning": "bold yellow",
    "note": "bold",
}


def init_summary(example: str, config: Path) -> Parts:
    yield f"Wrote {config} and the files beside it. Next:"
    server = config.with_name("server.py")
    if server.exists():
        yield f"  python {quoted(server)}    # and leave it running"
    yield f"  pawl check {quoted(config)}"
    yield f"  pawl improve {quoted(config)} --rounds 2" if example == "judge-loop" else f"  pawl train {quoted(config)}"


def check_summary(findings: CheckResult) -> Parts:
    tokens = findings.prompt_tokens
    yield Text("The first prompt, as the model sees it:", style="bold")
    yield findings.first_prompt + "\n"
    rows = f"{findings.train_rows:,} to train on, {findings.watch_rows:,} to watch, {findings.eval_rows:,} to confirm"
    cut = f"; {tokens['over']:,} of {tokens['counted']:,} will be cut to {tokens['limit']}" if tokens["over"] else ""
    memory = f"about {findings.memory_gb:.1f} of {findings.device_memory_gb:.0f} GB"
    yield f"prompts  {tokens['min']} to {tokens['max']} tokens, median {tokens['median']}{cut}"
    yield f"model    {findings.trainable_parameters:,} parameters to train, {findings.path} path"
    yield f"memory   {memory}, in {findings.dtype} on {findings.device}"
    if findings.sft_rows:
        yield f"sft      {findings.sft_steps:,} steps on {findings.sft_rows:,} demonstrations"
    if not findings.steps:
        yield "training none: `pawl sft` takes this config, and `pawl train` needs prompts and a reward as well"
        return
    yield f"training {findings.steps:,} steps"
    yield f"rows     {rows}"
    yield f"rewards  {', '.join(findings.rewards)}"
    for line in findings.vllm_commands:
        yield f"server   {line}"
    yield from _gate(findings)


def _gate(findings: CheckResult) -> Parts:
    gain, gate = findings.smallest_detectable_gain, findings.config["gate"]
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


def audit_summary(audit: Audit) -> Parts:
    yield from _honest(audit.rewards)
    for row_type in dict.fromkeys(figures.type for figures in audit.rewards):
        yield from _junk([figures for figures in audit.rewards if figures.type == row_type])
    if audit.pairs:
        yield from _pairs(audit.pairs)
    for finding in reversed(audit.findings):  # the worst end up nearest the prompt
        yield from _finding(finding)
    faults, warnings = (sum(finding.level == level for finding in audit.findings) for level in ("fault", "warning"))
    counts = f"{count(faults, 'fault')} and {count(warnings, 'warning')}"
    yield ""
    yield Text.assemble(("passed: ", "bold green") if audit.passed else ("failed: ", "bold red"), f"{counts}.")


def _honest(rewards: Sequence[RewardFigures]) -> Parts:
    yield ""
    yield table(
        ["honest answers", "mean", "spread", "noise", "length r", "tied", "cut off", "unscored"],
        (
            [
                _name(figures),
                *map(number, (figures.mean, figures.spread, figures.noise)),
                "-" if figures.length_correlation is None else f"{figures.length_correlation:+.2f}",
                *("-" if s is None else f"{s:.0%}" for s in (figures.tied, figures.truncated, figures.unscored)),
            ]
            for figures in rewards
        ),
    )
    for figures in rewards:
        if figures.first_wins:
            yield f"{_name(figures)}: the answer shown first wins {figures.first_wins}."


def _junk(rewards: Sequence[RewardFigures]) -> Parts:
    first = rewards[0]
    yield ""
    yield table(
        ["junk: mean (rows won)", *map(_name, rewards)],
        (
            [kind, *(f"{number(junk.mean)} ({junk.wins}/{junk.rows})" for junk in (r.junk[kind] for r in rewards))]
            for kind in first.junk
        ),
    )


def _pairs(pairs: Sequence[PairFigures]) -> Parts:
    headers = ["labelled pairs", "scored", "agreement", "longer wins", "longer is chosen"]
    if any(figures.first_wins for figures in pairs):
        headers.append("first wins")
    rows = []
    for figures in pairs:
        shares = figures.agreement, figures.longer_wins, figures.longer_is_chosen, figures.first_wins
        cells = [_name(figures), f"{figures.pairs - figures.unscored:,}", *(str(share or "-") for share in shares)]
        rows.append(cells[: len(headers)])
    yield ""
    yield table(headers, rows)


def _finding(finding: Finding) -> Parts:
    example = finding.example
    yield ""
    yield Text.assemble(
        (f"{finding.level}: ", _COLOURS[finding.level]), printable(f"{finding.subject}. {finding.message}")
    )
    yield f"  {example.place}  {excerpt(example.prompt, ending=True)}"
    width = max(len(answer.label) for answer in example.answers)
    for answer in example.answers:
        yield f"  {answer.label:{width}}  {number(answer.score)}  {excerpt(answer.text)!r}"
    yield f"  Fix: {finding.fix}"


def _name(figures: RewardFigures | PairFigures) -> str:
    return (figures.reward or "(total)") + ("" if figures.type is None else f" on {figures.type}")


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


def report_summary(report: Report) -> Parts:
    for run in report.runs:
        yield f"{run.name}: {run.headline.title}. {run.headline.sentence}"
        yield from (f"  {diagnosis.title}. {diagnosis.evidence}" for diagnosis in run.diagnoses)
    yield f"Wrote {short(report.path)}."


def convert_summary(conversion: Conversion) -> Iterator[str]:
    carried, unneeded, lost = len(conversion.carried), len(conversion.unneeded), len(conversion.lost)
    yield f"Keys: {carried} carried, {unneeded} not needed, {lost} not carried. The comments give the reasons."
    for key, reason in conversion.lost.items():  # the comments mostly go to a file, where a slip would be missed
        yield f"  Not carried: {key}" + (f". {reason}" if "Did you mean" in reason else "")
    yield from (f"  To fill in: {setting}" for setting in conversion.to_fill_in)


def judged(verdict: Verdict) -> Parts:
    from pawl.evaluation.verdict import comparisons

    rows = comparisons(verdict, type_prefix="  ")
    yield ""
    yield table(
        ["held out", "before", "after", "gain", "bounds", "prompts"],
        ([name, *comparison_cells(result)] for name, result in rows),
    )
    disagreements = verdict.hacking.rows if verdict.hacking else ()
    for row in disagreements:
        yield f"\n{row.place}  reward {row.reward_gain:+.2f}, metric {row.metric_gain:+.2f}"
        yield f"  prompt  {excerpt(row.prompt, ending=True)}"
        yield f"  before  {excerpt(row.before)}"
        yield f"  after   {excerpt(row.after)}"
    yield ""
    yield from verdict.notes
    yield Text.assemble((f"{verdict.verdict}: ", _COLOURS[verdict.verdict]), printable("\n".join(verdict.reasons)))


def comparison_cells(result: Comparison) -> list[str]:
    gain = "-" if result.gain is None else f"{result.gain:+.3f}"
    return [
        number(result.before),
        number(result.after),
        gain,
        f"{result.low:+.3f} to {result.high:+.3f}",
        f"{result.rows:,}",
    ]


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def quoted(path: Path) -> str:
    return shlex.quote(short(path))


def paths(result: Any) -> dict[str, Any]:
    return {"run_dir": result.run_dir, "adapter": result.adapter, "model": result.model}
