"""Two models on the same rows: the gain, and how far from it the truth could be."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pawl.verdict.bounds import Floats, Range, least_rate, padded_bounds, span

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
