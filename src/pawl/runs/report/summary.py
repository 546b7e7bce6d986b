"""A run in words and totals: the sentence at the top of the page, and where the time went."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime

from pawl.runs.ledger import champion
from pawl.runs.report.reading import DAMAGE, Run
from pawl.verdict.record import Verdict


@dataclass(frozen=True)
class Headline:
    outcome: str
    """A verdict, or `none`."""
    title: str
    sentence: str


def headline(run: Run) -> Headline:
    if (judged := run.judged) and (verdict := judged.verdict):
        if judged.round is None:
            return Headline(verdict.verdict, verdict.verdict.capitalize(), _finding(verdict))
        incumbent = next(
            (round.incumbent for round in run.rounds if round.number == judged.round), champion(run.rounds)
        )
        against = f"round {incumbent}" if incumbent else "the original model"
        sentence = f"Round {judged.round} was gated against {against}. {_finding(verdict)}"
        title = f"Round {judged.round} is the champion" if verdict.promoted else "No round has been promoted"
        return Headline(verdict.verdict, title, sentence)

    status, steps = run.manifest.get("status"), run.steps or run.warm_start
    progress = f"It has taken {count(len(steps), 'step')}."
    if status in ("failed", "interrupted"):
        return Headline(
            "none", status.capitalize(), f"The run stopped after {count(len(steps), 'step')}, with no verdict."
        )
    if status == "running":
        return Headline("none", "No verdict yet", f"The run had not ended when this page was written. {progress}")
    if run.manifest.get("command") == "sft":
        return Headline("none", "Warm start finished", f"{progress} A warm start alone is not gated.")
    why = "The gate was off" if run.setting("gate.enabled") is False else "There is no verdict in the run folder"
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
    hardware, seconds = run.manifest.get("hardware"), elapsed(run)
    found = [
        run.setting("model.name"),
        len(run.trainings) > 1 and count(len(run.trainings), "round"),
        count(len(run.steps or run.warm_start), "step"),
        seconds and duration(seconds),
        isinstance(hardware, dict) and ", ".join(map(str, hardware.values())),
        str(run.manifest.get("started", ""))[:10],
        (status := run.manifest.get("status")) != "finished" and status,
    ]
    return [str(fact) for fact in found if fact]


@dataclass(frozen=True)
class Costs:
    seconds: dict[str, float]
    """By activity."""
    totals: dict[str, str]


def costs(run: Run) -> Costs:
    sums: Counter[str] = Counter()
    for step in (steps := run.steps):
        sums.update({key: value for key, value in step.items() if value})
    warm_start = sum(step.get("step_seconds") or 0 for step in run.warm_start)
    sampling = "Waiting for scored answers" if run.setting("train.max_staleness") else "Sampling and scoring"
    seconds = {
        "Warm start": warm_start,
        sampling: sums["sample_seconds"],
        "Training": sums["train_seconds"],
        "Sending the adapter": sums["sync_seconds"],
        "Start-up, held-out rows, saving, pauses": (elapsed(run) or 0) - sums["step_seconds"] - warm_start,
    }
    memory = max((step.get("peak_memory_gb") or 0 for step in steps), default=0)
    totals = {
        "Mean step": sums["step_seconds"] and duration(sums["step_seconds"] / len(steps)),
        "Episodes": sums["episodes"] and f"{sums['episodes']:,.0f}",
        "Tokens sampled": sums["completion_tokens"] and f"{sums['completion_tokens']:,.0f}",
        "Tokens trained": sums["trained_tokens"] and f"{sums['trained_tokens']:,.0f}",
        "Peak memory": memory and f"{memory:.1f} GB",
    }
    for key in sorted(key for key in sums if key.startswith(("calls/", "tokens/"))):
        what, _, name = key.partition("/")
        totals[f"{what.capitalize()}: {name}"] = f"{sums[key]:,.0f}"
    return Costs(
        {name: spent for name, spent in seconds.items() if spent > 0},
        {name: str(total) for name, total in totals.items() if total},
    )


def elapsed(run: Run) -> float | None:
    """Seconds from the first start to the end, for a run that has finished."""
    try:
        started, finished = (datetime.fromisoformat(run.manifest[key]) for key in ("started", "finished"))
        return (finished - started).total_seconds() if run.manifest["status"] == "finished" else None
    except DAMAGE:
        return None


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
