"""What a held-out set of a given size can show, and what size a given gain needs."""

import math

import numpy as np
from scipy.special import bdtr, bdtrc, ndtr, ndtri

from pawl.verdict.paired import Pairs, mcnemar

POWER = 0.8
WORSE = 0.05
"""The share of rows that even a better model is assumed to get newly wrong."""


def smallest_detectable_gain(rows: int, alpha: float = 0.05) -> float | None:
    """The gain in accuracy that the gate promotes 80% of the time. None if no gain is large enough."""
    enough: list[int] = []  # by number of losses, the fewest wins that promote
    wins = 1
    while wins + len(enough) <= rows:
        if mcnemar(wins, len(enough), alpha):
            enough.append(wins)
        else:
            wins += 1
    losses = np.arange(len(enough))
    chance = np.diff(bdtr(losses, rows, WORSE), prepend=0)

    def power(gain: float) -> float:
        win_rate = min(1, (WORSE + gain) / (1 - WORSE))  # among the rows that are not losses
        return float(chance @ bdtrc(np.array(enough, dtype=int) - 1, rows - losses, win_rate))

    missed, found = 0.0, 1 - 2 * WORSE
    if power(found) < POWER:
        return None
    while found - missed > 1e-5:
        middle = (missed + found) / 2
        missed, found = (missed, middle) if power(middle) >= POWER else (middle, found)
    return found


def rows_needed(pairs: Pairs, alpha: float = 0.05, min_gain: float = 0.0) -> tuple[int, int] | None:
    """The size of a fresh set that would promote 80% of the time. None unless the gain seen exceeds `min_gain`.

    It is a range because the gain is itself uncertain: the ends are for the 90th and the 10th percentile of the
    true gain, supposing that it does exceed `min_gain`. A normal approximation is enough for advice this rough.
    """
    differences = np.append(pairs.scored.differences, [-pairs.width] * pairs.half_scored)
    if not differences.size or (margin := differences.mean() - min_gain) <= 1e-9 * pairs.width:
        return None
    variance, pad = differences.var(), pairs.width
    error = math.sqrt(differences.size * variance + pad**2) / differences.size
    z = ndtri(POWER) - ndtri(alpha)

    def rows_for(percentile: float) -> int:
        gain = margin - error * ndtri((1 - percentile) * ndtr(margin / error))
        # Solves n * gain - pad = z * sqrt(n * variance + pad^2) for n.
        half = pad * gain + z**2 * variance / 2
        rows = (half + math.sqrt(half**2 + (gain * pad) ** 2 * (z**2 - 1))) / gain**2
        return _rounded_up(max(rows, differences.size))

    return rows_for(0.9), rows_for(0.1)


def _rounded_up(rows: float) -> int:
    """To two significant figures."""
    unit = 10 ** max(0, int(math.log10(rows)) - 1)
    return math.ceil(rows / unit) * unit
