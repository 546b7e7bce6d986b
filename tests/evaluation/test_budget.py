import pytest

from pawl.evaluation.verdict import look_alpha, round_alpha


def test_the_first_look_has_four_fifths_and_all_looks_never_spend_more_than_alpha():
    levels = [look_alpha(0.05, number) for number in range(1, 1000)]
    assert (levels[0], sum(levels)) == pytest.approx((0.04, 0.05 - 0.02 / 1000))


def test_rounds_without_a_promotion_never_spend_more_than_alpha():
    levels = [round_alpha(0.05, ["inconclusive"] * k) for k in range(297)]
    assert levels[:3] == pytest.approx([0.0125, 0.0075, 0.005])
    assert sum(levels) == pytest.approx(0.05 * 0.99)


def test_a_promotion_passes_its_whole_level_to_the_next_round_only():
    assert round_alpha(0.05, ["promoted", "promoted"]) == pytest.approx(0.0125 + 0.0075 + 0.005)
    assert round_alpha(0.05, ["promoted", "rejected"]) == pytest.approx(0.005)
