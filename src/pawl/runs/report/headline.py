"""What the page says first of a run: how it ended, in a title, a sentence and a line of facts."""

from dataclasses import dataclass, replace

from pawl.evaluation.verdict import Verdict
from pawl.runs.report.costs import duration, elapsed
from pawl.runs.report.reading import Run
from pawl.text import count


@dataclass(frozen=True)
class Headline:
    outcome: str
    """A verdict, or `none`."""
    title: str
    sentence: str


def headline(run: Run) -> Headline:
    latest = _latest_outcome(run)
    if run.earlier_promotion is None or latest.outcome == "promoted":
        return latest
    kept = f"The model that was promoted earlier stays. {_finding(run.earlier_promotion)}"
    return replace(latest, sentence=f"{latest.sentence} {kept}")


def _latest_outcome(run: Run) -> Headline:
    judged = run.judged
    if judged and (verdict := judged.verdict):
        if judged.round is None:
            return Headline(verdict.verdict, verdict.verdict.capitalize(), _finding(verdict))
        incumbent = run.incumbent_of(judged.round)
        against = f"round {incumbent}" if incumbent else "the original model"
        sentence = f"Round {judged.round} was gated against {against}. {_finding(verdict)}"
        title = f"Round {judged.round} is the champion" if verdict.promoted else "No round has been promoted"
        return Headline(verdict.verdict, title, sentence)
    return _without_a_verdict(run)


def _without_a_verdict(run: Run) -> Headline:
    status, steps = run.status, count(len(run.steps or run.warm_start), "step")
    is_warm_start = run.manifest.get("command") == "sft"
    progress = f"It has taken {steps}."
    if any(training.has_unreadable_verdict for training in run.trainings):
        fix = "Restore it from a copy, or gate the model again with pawl gate."
        return Headline("none", "Verdict unreadable", f"The run was gated, but its gate.json cannot be read. {fix}")
    if status in ("failed", "interrupted", "killed"):
        where = " of its warm start" if is_warm_start else ""
        return Headline("none", status.capitalize(), f"The run stopped after {steps}{where}, with no verdict.")
    if status == "running":
        stage = "The warm start" if is_warm_start else "The run"
        return Headline("none", "No verdict yet", f"{stage} had not ended when this page was written. {progress}")
    if dropped := run.manifest.get("dropped"):
        return Headline("none", "Dropped", str(dropped))
    if run.sweep and run.sweep.status != "finished":
        return Headline("none", "No verdict yet", f"This arm waits for the rest of its sweep. {progress}")
    if is_warm_start:
        gated = "It was gated afterwards." if run.gates else "A warm start alone is not gated."
        return Headline("none", "Warm start finished", f"{progress} {gated}")
    why = "The gate was off" if run.setting("gate.enabled") is False else "There is no verdict in the run folder"
    if run.gates:
        return Headline("none", "Not gated in training", f"{why}, but pawl gate was run by itself. {progress}")
    return Headline("none", "Not gated", f"{why}, so nothing shows that this model is better. {progress}")


def _finding(verdict: Verdict) -> str:
    name, result = verdict.deciding_metric, verdict.metrics[verdict.deciding_metric]
    if None in (result.before, result.after, result.gain):
        return f"No held-out prompt was scored by {name} for both models."
    finding = (
        f"On {count(result.rows, 'held-out prompt')}, {name} went from {result.before:.3f} to {result.after:.3f}: "
        f"a change of {result.gain:+.3f}, with bounds of {result.low:+.3f} to {result.high:+.3f}."
    )
    is_vetoed = verdict.verdict == "rejected" and result.high >= verdict.min_gain
    return f"{finding} Another check vetoed the model." if is_vetoed else finding


def facts(run: Run) -> list[str]:
    """The line under the headline."""
    hardware, seconds, judged = run.manifest.get("hardware"), elapsed(run), run.judged
    found = [
        run.setting("model.name"),
        len(run.trainings) > 1 and count(len(run.trainings), "round"),
        count(len(run.steps or run.warm_start), "step"),
        judged and judged.kept_step != judged.last_step and f"step {judged.kept_step} kept",
        seconds and duration(seconds),
        isinstance(hardware, dict) and ", ".join(map(str, hardware.values())),
        str(run.manifest.get("started", ""))[:10],
        run.status != "finished" and run.status,
    ]
    return [str(fact) for fact in found if fact]
