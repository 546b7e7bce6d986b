"""Where a run's time went, and what else it spent."""

from collections import Counter
from dataclasses import dataclass

from pawl.runs.report.reading import Run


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
        "Start-up, held-out rows, saving": elapsed(run) - sums["step_seconds"] - warm_start,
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
        {name: spent for name, spent in seconds.items() if spent > 1e-6},
        {name: str(total) for name, total in totals.items() if total},
    )


def elapsed(run: Run) -> float:
    """The seconds that commands have worked on it. A killed one may not have recorded those of its last steps."""
    in_steps = sum(step.get("step_seconds") or 0 for step in (*run.warm_start, *run.steps))
    return max(run.activity.seconds, in_steps)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
