import pytest

from pawl.advantages import is_tied, with_advantages
from pawl.types import Episode, Group


def group(*rewards):
    return Group(0, None, tuple(Episode((), (), (), reward=reward) for reward in rewards))


def advantages(*rewards, scale="group"):
    return [episode.advantage for episode in with_advantages([group(*rewards)], scale)[0].episodes]


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1 + 0.2, 0.3], [1e9 + 1e-7, 1e9]])
def test_rounding_noise_is_no_advantage(rewards):
    assert is_tied(group(*rewards))
    assert advantages(*rewards) == [0.0] * len(rewards)


def test_an_unscored_episode_is_out_of_the_baseline_and_has_no_advantage():
    assert advantages(1, None, 0, scale="none") == [0.5, None, -0.5]


def test_a_group_with_no_scores_is_not_a_tie():
    assert not is_tied(group(None, None))
    assert advantages(None, None) == [None, None]


def test_one_score_has_nothing_to_be_compared_with():
    assert advantages(None, 1) == [None, 0.0]


def test_advantages_are_in_standard_deviations():
    assert advantages(10, 20, 30) == pytest.approx([-1, 0, 1], abs=1e-4)
