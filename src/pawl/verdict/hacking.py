"""The evidence for reward hacking: rows where the training reward rose and an independent metric fell."""

from dataclasses import dataclass

import numpy as np

from pawl.verdict.evidence import Metric, Training

ROWS_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Disagreement:
    place: str
    prompt: str
    before: str
    """The incumbent's answer."""
    after: str
    """The candidate's answer."""
    reward_gain: float
    metric_gain: float


@dataclass(frozen=True, slots=True)
class Hacking:
    metric: str
    """The independent metric that was rejected."""
    rows: tuple[Disagreement, ...]
    """The widest disagreement first. Empty if the metric has its own rows."""


def disagreements(training: Training, metric: Metric) -> tuple[Disagreement, ...]:
    """The rows on which the reward's gain most exceeds the metric's, each as a share of its range."""
    if metric.own_rows:
        return ()
    paid, earned = training.reward.pairs(), metric.pairs()
    reward_gain, metric_gain = paid.differences, earned.differences
    gap = reward_gain / paid.width - metric_gain / earned.width
    rows = np.flatnonzero((reward_gain >= 0) & (metric_gain <= 0) & (gap > 0)).tolist()
    shown = [(row, training.exchanges[row]) for row in sorted(rows, key=lambda row: -gap[row])[:ROWS_SHOWN]]
    return tuple(
        Disagreement(seen.place, seen.prompt, seen.before, seen.after, float(reward_gain[row]), float(metric_gain[row]))
        for row, seen in shown
    )
