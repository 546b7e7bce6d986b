"""How a loop of gates on one held-out set shares a single error rate."""

from collections.abc import Sequence

from pawl.verdict.record import Outcome


def round_alpha(alpha: float, earlier: Sequence[Outcome]) -> float:
    """The level for the round after those in `earlier`, which lists every verdict given on these held-out rows.

    Round k's share is 3 / ((k + 2)(k + 3)), and the shares sum to 1 however long the loop runs. A round that promotes
    passes its level on: if it was right, it spent none, and if it was wrong, the one error is already counted.
    """
    level = alpha / 4
    for k, previous in enumerate(earlier, start=2):
        level = alpha * 3 / ((k + 2) * (k + 3)) + (level if previous == "promoted" else 0)
    return level
