import numpy as np
import pytest

from pawl.evaluation.stats import mcnemar, smallest_detectable_gain


@pytest.mark.parametrize(("rows", "gain"), [(10, 0.69), (25, 0.34), (50, 0.2), (100, 0.13), (400, 0.05), (1000, 0.03)])
def test_the_detectable_gain_shrinks_with_the_rows(rows, gain):
    assert smallest_detectable_gain(rows) == pytest.approx(gain, abs=0.01)


def test_the_detectable_gain_is_found_four_times_in_five():
    gain = smallest_detectable_gain(200, 0.0125)
    trials = np.random.default_rng(0).multinomial(200, [0.05 + gain, 0.05, 0.9 - gain], 4000)
    assert np.mean([mcnemar(wins, losses, 0.0125) for wins, losses, _ in trials]) == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize("rows", [0, 1, 4, 5])
def test_too_few_rows_can_show_no_gain(rows):
    assert smallest_detectable_gain(rows) is None
