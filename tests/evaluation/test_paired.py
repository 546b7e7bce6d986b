import itertools

import pytest
from scipy.stats import binomtest

from pawl.evaluation.stats import compare, pair


def compared(before, after, range=(0, 1), alpha=0.05):
    return compare(pair(before, after, range), alpha)


def test_right_or_wrong_scores_are_decided_exactly_as_mcnemar_does():
    for wins, losses in [*itertools.product(range(1, 16), range(8)), *((n + 24, n) for n in range(80, 105))]:
        before, after = [0] * wins + [1] * losses + [1] * 30, [1] * wins + [0] * losses + [1] * 30
        significant = binomtest(wins, wins + losses, alternative="greater").pvalue < 0.05
        assert (compared(before, after).low > 0) == significant
        assert (compared(after, before).high < 0) == significant


def test_a_small_steady_gain_needs_enough_rows_to_rule_out_a_rare_disaster():
    assert compared([0.5] * 20, [0.55] * 20).low == pytest.approx(1.05 * 0.05 ** (1 / 20) - 1, abs=0.01)
    assert compared([0.5] * 100, [0.55] * 100).low > 0


@pytest.mark.parametrize("missing", [None, float("nan"), float("inf")])
def test_failing_to_score_the_candidates_losses_does_not_help_it(missing):
    before = [0] * 10 + [1] * 10
    hidden = compared(before, [1] * 10 + [missing] * 10)
    assert hidden.low == pytest.approx(compared(before, [1] * 10 + [0] * 10).low, abs=0.05)
    assert (hidden.rows, hidden.half_scored, hidden.dropped) == (20, 10, 0)


def test_a_judge_outage_proves_neither_gain_nor_harm():
    result = compared([None] * 50 + [1] * 50, [1] * 100)
    assert result.low < -0.5 < 0.5 < result.high


def test_rows_unscored_for_both_models_are_dropped_and_counted():
    result = compared([0, 0, 1, 1, None], [1, 1, 1, 0, None])
    assert (result.before, result.after, result.gain, result.rows, result.dropped) == (0.5, 0.75, 0.25, 4, 1)
    assert result.low == compared([0, 0, 1, 1], [1, 1, 1, 0]).low


@pytest.mark.parametrize("stated", [None, (0, 1)])
def test_a_missing_or_wrong_range_is_replaced_by_the_span_of_both_models(stated):
    pairs = pair([0, 1, 2], [3, 7, 2], stated)
    assert (pairs.width, pairs.approximate) == (7, True)
