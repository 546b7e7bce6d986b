"""The padded bound on a mean (Gaffke's).

Add one made-up row with the worst value that the range allows, and take the alpha quantile of the rows' mean under
flat Dirichlet weights. The made-up row stands for the rare disaster that a small sample misses, which is what makes
the t-test and the bootstrap overconfident on skewed scores.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

Floats = NDArray[np.float64]
Range = tuple[float, float]

TAIL_DRAWS = 100
"""How many draws fall beyond a bound. There are `TAIL_DRAWS / alpha` in all."""
MOST_DRAWS = 1_000_000
"""Past this, fewer fall beyond it. The bound is then noisier, and wrong no more often."""
WEIGHTS_AT_ONCE = 2**18


@dataclass(frozen=True, slots=True)
class Estimate:
    """One model's mean score, with a two-sided interval."""

    mean: float
    low: float
    high: float
    approximate: bool
    """The range was missing or wrong, so the interval may be too narrow."""


def estimate(scores: Sequence[float], range: Range | None, alpha: float = 0.05) -> Estimate:
    """The mean, and an interval that misses the true mean at most `alpha` of the time."""
    values = np.asarray(scores, dtype=float)
    if not values.size or not np.isfinite(values).all():
        raise ValueError("An estimate needs at least one score, and only finite ones.")
    (worst, best), approximate = span(values, range)
    if np.isin(values, (worst, best)).all():
        # With two values the quantiles have a closed form: Clopper and Pearson's interval.
        hits, misses = int((values == best).sum()), int((values != best).sum())
        low = worst + (best - worst) * least_rate(hits, misses, alpha / 2)
        high = best - (best - worst) * least_rate(misses, hits, alpha / 2)
    else:
        low, high = padded_bounds(values, (worst, best), alpha / 2)
    return Estimate(float(values.mean()), low, high, approximate)


def enclosing(scores: Sequence[float]) -> Range:
    """A range for a metric that states none, from scores that are not held out.

    It takes in 0, and each end goes out to the next of 1, 2, 5, 10 and so on, as later scores may go a little further.
    """

    def rounded(end: float) -> float:
        if end == 0:
            return 0.0
        edges = (float(f"{step}e{math.floor(math.log10(end))}") for step in (1, 2, 5, 10))
        return next(edge for edge in edges if edge >= end * (1 - 1e-12))

    low, high = -rounded(-min([0.0, *scores])) + 0.0, rounded(max([0.0, *scores]))
    return (low, high) if low < high else (0.0, 1.0)


def span(scores: Floats, stated: Range | None) -> tuple[Range, bool]:
    """The range to pad with, and whether it had to be guessed from the scores."""
    if not scores.size:
        return (stated, False) if stated and stated[0] < stated[1] else ((0.0, 1.0), True)
    least, most = float(scores.min()), float(scores.max())
    worst, best = stated or (least, most)
    if math.isclose(min(worst, least), max(best, most), rel_tol=1e-9, abs_tol=1e-12):
        # Scores that are all the same say nothing of the range, and no width would claim certainty.
        return (min(least, 0.0), max(most, 1.0)), True
    rounding = 1e-9 * (best - worst)  # a weighted sum of rewards can overshoot its range by this much
    is_guessed = stated is None or least < worst - rounding or most > best + rounding
    return (min(worst, least), max(best, most)), is_guessed


def least_rate(hits: int, misses: int, alpha: float) -> float:
    """The exact one-sided lower bound on a binomial rate."""
    return float(betaincinv(hits, misses + 1, alpha)) if hits else 0.0


def padded_bounds(values: Floats, range: Range, alpha: float, unknown: int = 0) -> Range:
    """A lower and an upper bound on the mean, each wrong at most `alpha` of the time.

    `unknown` further rows could be anywhere in `range`, so each bound takes them at their least convenient.
    Down to 1e-4, a smaller `alpha` extends the same draws, so it never gives a narrower interval.
    """
    # Dirichlet weights are normalised exponentials, and those of k equal rows sum to one Gamma(k).
    distinct, counts = np.unique(values + 0.0, return_counts=True)  # adding zero turns -0.0 into 0.0
    shapes = np.append(counts, 1.0 + unknown)
    # Seeded by the data: with one fixed seed, its luck would tilt every verdict the same way.
    rng = np.random.default_rng(zlib.crc32(distinct.tobytes() + shapes.tobytes()))
    worst, best = range
    lowest = highest = np.empty(0)
    tail = max(1, min(TAIL_DRAWS, round(alpha * MOST_DRAWS)))
    left = math.ceil(tail / alpha)
    while left:
        weights = rng.standard_gamma(shapes, size=(min(left, WEIGHTS_AT_ONCE // shapes.size + 1), shapes.size))
        seen, pad, total = weights[:, :-1] @ distinct, weights[:, -1], weights.sum(axis=1)
        lowest = np.sort(np.append(lowest, (seen + pad * worst) / total))[:tail]
        highest = np.sort(np.append(highest, (seen + pad * best) / total))[-tail:]
        left -= len(weights)
    return float(lowest[-1]), float(highest[0])
