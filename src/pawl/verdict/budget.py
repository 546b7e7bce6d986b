"""How all the gates of a run on one held-out set share a single error rate."""

from collections.abc import Sequence

from pawl.verdict.record import Outcome


def look_alpha(alpha: float, number: int) -> float:
    """The level for a run's look `number`, from 1. Most runs look once, so the first has four fifths of `alpha`.

    Look k then has 2 / (k (k + 1)) of the other fifth, and these shares sum to 1.
    """
    return alpha * 4 / 5 if number == 1 else alpha / 5 * 2 / (number * (number + 1))


def round_alpha(alpha: float, earlier: Sequence[Outcome]) -> float:
    """The level for the round after those in `earlier`, which lists every verdict given on these held-out rows.

    Round k's share is 3 / ((k + 2)(k + 3)), and the shares sum to 1 however long the loop runs. A round that promotes
    passes its level on: if it was right, it spent none, and if it was wrong, the one error is already counted.
    """
    level = alpha / 4
    for k, previous in enumerate(earlier, start=2):
        level = alpha * 3 / ((k + 2) * (k + 3)) + (level if previous == "promoted" else 0)
    return level
