"""Bounds on a mean and on a paired gain, and the power of a test.

The bound is Gaffke's. Add one made-up row with the worst value that the range allows, and take the alpha quantile of
the rows' mean under flat Dirichlet weights. The made-up row stands for the rare disaster that a small sample misses,
which is what makes the t-test and the bootstrap overconfident on skewed scores.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, bdtrc, betaincinv, ndtr, ndtri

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


Scores = Sequence[float | None]
"""One score per prompt, its samples averaged. None, NaN and infinities are unscored."""


@dataclass(frozen=True, slots=True)
class Pairs:
    """Both models' scores, row by row. NaN is unscored."""

    before: Floats
    after: Floats
    width: float
    """Of the scores' range, so the largest possible difference."""
    approximate: bool

    def only(self, rows: Sequence[int]) -> "Pairs":
        return Pairs(self.before[rows], self.after[rows], self.width, self.approximate)

    @property
    def differences(self) -> Floats:
        return self.after - self.before

    @property
    def scored(self) -> "Pairs":
        """The rows that were scored for both models."""
        return self.only(np.flatnonzero(~np.isnan(self.differences)).tolist())

    @property
    def half_scored(self) -> int:
        return int((np.isnan(self.before) != np.isnan(self.after)).sum())

    @property
    def dropped(self) -> int:
        return int((np.isnan(self.before) & np.isnan(self.after)).sum())

    @property
    def rows(self) -> int:
        return self.before.size - self.dropped


@dataclass(frozen=True, slots=True)
class Comparison:
    """`before`, `after` and `gain` are means over the rows scored for both models, and None if there are none."""

    before: float | None
    after: float | None
    gain: float | None
    low: float
    high: float
    alpha: float
    """How often the true gain is below `low`, at most; and likewise above `high`."""
    rows: int
    """The rows behind the bounds, `half_scored` included."""
    half_scored: int
    """Rows scored for one model only. They count as the worst difference in `low`, and as the best in `high`."""
    dropped: int
    """Rows scored for neither model."""
    approximate: bool

    @property
    def drop_not_ruled_out(self) -> float:
        return max(0.0, -self.low)

    def __str__(self) -> str:
        if self.gain is None:
            return "no row was scored for both models"
        return (
            f"{self.before:.3f} to {self.after:.3f}, gain {self.gain:+.3f}, bounds {self.low:+.3f} to {self.high:+.3f}"
        )


def pair(before: Scores, after: Scores, range: Range | None) -> Pairs:
    scores = np.array([before, after], dtype=float)
    finite = np.isfinite(scores)
    scores[~finite] = np.nan
    (worst, best), approximate = span(scores[finite], range)
    return Pairs(scores[0], scores[1], float(best - worst), approximate)


def compare(pairs: Pairs, alpha: float) -> Comparison:
    scored = pairs.scored
    before, after, gain = (
        float(values.mean()) if values.size else None for values in (scored.before, scored.after, scored.differences)
    )
    low, high = _bounds(scored.differences, pairs.half_scored, pairs.width, alpha)
    return Comparison(
        before, after, gain, low, high, alpha, pairs.rows, pairs.half_scored, pairs.dropped, pairs.approximate
    )


def mcnemar(wins: int, losses: int, alpha: float) -> bool:
    """The exact one-sided test: do wins outnumber losses by more than chance explains?"""
    return least_rate(wins, losses, alpha) > 0.5


def _bounds(differences: Floats, unknown: int, width: float, alpha: float) -> Range:
    low, high = padded_bounds(differences, (-width, width), alpha, unknown)
    wins, losses = int((differences > 0).sum()), int((differences < 0).sum())
    if not (np.abs(differences[differences != 0]) == width).all():
        return low, high

    # On right-or-wrong scores the bound's sign is exactly McNemar's test. Where the draws' noise lands on the
    # wrong side of zero, the bound given the number of discordant rows, which is exact in sign, stands in.
    scale = width * (wins + losses + unknown + 1) / (differences.size + unknown + 1)

    def settled(drawn: float, ahead: int, behind: int) -> float:
        exact = scale * (2 * least_rate(ahead, behind + unknown, alpha) - 1)
        return drawn if (drawn > 0) == (exact > 0) else exact

    return settled(low, wins, losses), -settled(-high, losses, wins)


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
