import tracemalloc

import numpy as np
import pytest
from scipy.stats import binomtest

from pawl.evaluation.stats import enclosing, estimate, padded_bounds


@pytest.mark.parametrize(("hits", "rows"), [(0, 10), (1, 1), (7, 25), (25, 25), (310, 400)])
def test_right_or_wrong_scores_get_the_clopper_pearson_interval(hits, rows):
    result = estimate([1.0] * hits + [0.0] * (rows - hits), (0, 1))
    assert (result.low, result.high) == pytest.approx(tuple(binomtest(hits, rows).proportion_ci(0.95)))
    assert result.mean == hits / rows
    assert not result.approximate


def test_bounds_are_quantiles_of_dirichlet_means_with_one_made_up_row():
    rng = np.random.default_rng(0)
    scores = rng.integers(1, 6, 40) / 5
    weights = rng.dirichlet(np.ones(41), 100_000)
    result = estimate(scores, (0, 1))
    assert result.low == pytest.approx(np.quantile(weights @ np.append(scores, 0), 0.025), abs=0.006)
    assert result.high == pytest.approx(np.quantile(weights @ np.append(scores, 1), 0.975), abs=0.006)


def test_a_disaster_too_rare_to_be_seen_is_still_covered():
    assert estimate([0.9] * 20, (0, 1)).low == pytest.approx(0.9 * 0.025 ** (1 / 20), abs=0.01)


def test_the_order_of_rows_does_not_move_the_bounds():
    scores = np.random.default_rng(0).random(50)
    assert padded_bounds(scores, (0, 1), 0.05) == padded_bounds(scores[::-1], (0, 1), 0.05)


def test_a_smaller_alpha_never_narrows_the_interval():
    scores = np.random.default_rng(0).random(200)
    lows, highs = zip(*(padded_bounds(scores, (0, 1), alpha) for alpha in np.linspace(0.05, 0.04, 20)), strict=True)
    assert list(lows) == sorted(lows, reverse=True)
    assert list(highs) == sorted(highs)


@pytest.mark.parametrize("stated", [None, (2, 3)])
def test_a_missing_or_wrong_range_falls_back_on_the_span_seen(stated):
    scores = [2, 3, 5, 4, 3]
    guessed, known = estimate(scores, stated), estimate(scores, (2, 5))
    assert (guessed.low, guessed.high) == (known.low, known.high)
    assert guessed.approximate
    assert not known.approximate


def test_rounding_error_is_not_a_wrong_range():
    assert not estimate([0.1 + 0.2, 0.1], (0, 0.3)).approximate


@pytest.mark.parametrize("scores", [[], [0.5, float("nan")]])
def test_no_scores_or_broken_ones_are_refused(scores):
    with pytest.raises(ValueError, match="finite"):
        estimate(scores, (0, 1))


@pytest.mark.parametrize(("levels", "alpha"), [(5, 1e-4), (10**9, 0.5)])
def test_memory_stays_small_with_many_rows(levels, alpha):
    scores = np.random.default_rng(0).integers(0, levels, 100_000) / (levels - 1)
    tracemalloc.start()
    result = estimate(scores, (0, 1), alpha)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert result.mean - 0.01 < result.low < result.mean < result.high < result.mean + 0.01


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.2, 0.93], (0, 1)),
        ([1.1], (0, 2)),
        ([-0.03, -12], (-20, 0)),
        ([0.005], (0, 0.005)),
        ([0], (0, 1)),
        ([], (0, 1)),
    ],
)
def test_a_range_from_training_takes_in_zero_and_ends_on_round_figures(scores, expected):
    assert enclosing(scores) == expected
