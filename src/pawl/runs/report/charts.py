"""Which curves the page draws, thinned to a size that a browser draws at once."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pawl.runs.report.reading import Run, Step, number

MAX_POINTS = 400
MAX_CURVES = 8
"""For one run in one chart."""

Points = list[tuple[float, float | None]]


@dataclass(frozen=True)
class Chart:
    section: str
    title: str
    caption: str
    curves: Mapping[str, str]
    """Labels by the key in `metrics.jsonl`. A key that ends in `/` stands for all that start with it."""
    is_share: bool = False
    shows_peaks: bool = False
    """Where steps share a point, it is their largest value and not their mean."""
    hides_zero: bool = False
    least_curves: int = 1
    is_noisy: bool = True
    has_own_steps: bool = False


_REWARD = Chart("learning", "Reward", "Training answers are sampled; held-out ones decode as the gate does.", {})
_METRICS = Chart("learning", "Held-out metrics", "On prompts that were not trained on.", {})
_WARM_START = Chart("learning", "Warm start", "The supervised loss, by its own steps.", {}, has_own_steps=True)
_CHARTS = (
    Chart("learning", "Each reward", "Before weighting.", {"reward/": ""}, least_curves=2),
    Chart("learning", "Reward by task", "The mean on training rows.", {"task/": ""}, least_curves=2),
    Chart("learning", "Logged by rewards", "What they passed to log_metric.", {"logged/": ""}),
    Chart("health", "Tied groups", "Equal rewards teach nothing.", {"tied_share": "tied"}, is_share=True),
    Chart("health", "Answer length", "Sampled tokens per episode.", {"length": "tokens"}),
    Chart("health", "Entropy", "Nats per token. Near 0, answers stop varying.", {"entropy": "entropy"}),
    Chart("health", "Gradient norm", "Before clipping.", {"grad_norm": "norm"}, shows_peaks=True),
    Chart("health", "Log-probability gap", "Sampler against trainer.", {"logprob_gap": "gap"}, shows_peaks=True),
    Chart(
        "health",
        "Lost answers",
        "Cut off at a limit, unscored, or dropped as stale.",
        {"truncated_share": "cut off", "unscored_share": "unscored", "stale_share": "stale"},
        is_share=True,
        hides_zero=True,
    ),
    Chart(
        "health",
        "Staleness",
        "Steps between sampling and training.",
        {"staleness": "mean", "max_staleness": "oldest"},
        hides_zero=True,
    ),
    Chart("health", "KL", "From the starting policy.", {"kl": "KL"}),
    Chart("health", "Learning rate", "As applied.", {"learning_rate": "rate"}, is_noisy=False),
    Chart("health", "Size of an update", "The KL from the step before, in nats an episode.", {"update_kl": "KL"}),
    Chart(
        "time",
        "Seconds per step",
        "Sampling is the wait for scored answers.",
        {"sample_seconds": "sampling", "train_seconds": "training", "sync_seconds": "sync"},
    ),
    Chart(
        "time",
        "Idle time",
        "The side that waits less is the bottleneck.",
        {"sampler_idle": "sampler", "trainer_idle": "trainer"},
        is_share=True,
    ),
)


def charts(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Those that some run has data for, each with the curves of every run."""
    drawn: dict[str, dict[str, Any]] = {}
    for index, run in enumerate(runs):
        for chart, curves in _curves(run):
            labels = list(dict.fromkeys(label for label, _, _ in curves))
            entry = drawn.setdefault(chart.title, vars(chart) | {"curves": [], "left_out": 0})
            entry["left_out"] += len(labels[MAX_CURVES:])
            entry["curves"] += [
                {"run": index, "label": label, "kind": kind} | thinned(points, chart.shows_peaks)
                for label, kind, points in curves
                if label in labels[:MAX_CURVES]
            ]
    return [chart for chart in drawn.values() if chart["curves"]]


def thinned(points: Points, peaks: bool) -> dict[str, Any]:
    width = math.ceil(len(points) / MAX_POINTS)
    x, y = [], []
    for start in range(0, len(points), width):
        values = [value for _, value in points[start : start + width] if value is not None]
        x.append(points[start : start + width][-1][0])
        y.append(number(float(f"{max(values) if peaks else sum(values) / len(values):.5g}")) if values else None)
    return {"x": x, "y": y, "steps_per_point": width}


def _curves(run: Run) -> Iterator[tuple[Chart, list[tuple[str, str, Points]]]]:
    """Each curve has a label and a kind: from the training `steps`, the `watch` rows or the `gate`."""
    steps = [(t.earlier_steps + (step["step"] or 0), step) for t in run.trainings for step in t.steps]
    looks = [(t.earlier_steps + (look["step"] or 0), look) for t in run.trainings for look in t.watch]
    gates = _gate_points(run)

    reward = [("training", "steps", points) for points in _columns(steps, "reward").values()]
    reward += [("watch rows", "watch", points) for points in _columns(looks, "reward").values()]
    yield _REWARD, reward + ([("held out", "gate", gates.pop("reward"))] if "reward" in gates else [])
    watched = [(name, "watch", points) for name, points in _columns(looks, "metric/").items()]
    yield _METRICS, watched + [(name, "gate", points) for name, points in gates.items()]
    for chart in _CHARTS:
        curves = [
            (label or name, "steps", points)
            for key, label in chart.curves.items()
            for name, points in _columns(steps, key).items()
            if not chart.hides_zero or any(value for _, value in points)
        ]
        yield chart, curves if len(curves) >= chart.least_curves else []
    losses = _columns([(step["step"] or 0, step) for step in run.warm_start], "loss")
    yield _WARM_START, [("loss", "steps", points) for points in losses.values()]


def _columns(lines: Sequence[tuple[float, Step]], key: str) -> dict[str, Points]:
    """By name, the columns under `key` that hold any number."""
    keys = sorted({k for _, line in lines for k in line if k.startswith(key)}) if key.endswith("/") else [key]
    columns = {k.removeprefix(key): [(x, line[k]) for x, line in lines if k in line] for k in keys}
    return {name: points for name, points in columns.items() if any(value is not None for _, value in points)}


def _gate_points(run: Run) -> dict[str, Points]:
    """The starting model's scores at step 0, and each candidate's at the step that it is from."""
    points: dict[str, Points] = {}
    for training in run.trainings:
        if verdict := training.verdict:
            reward = {"reward": verdict.training_reward} if verdict.training_reward else {}
            for name, result in {**verdict.metrics, **reward}.items():
                start: Points = [] if training.earlier_steps else [(0, result.before)]
                points.setdefault(name, start).append((training.earlier_steps + training.kept_step, result.after))
    return points
