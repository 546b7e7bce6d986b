import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.advantages import have_failed, is_tied, with_advantages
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


def test_a_seldom_solved_prompt_weighs_as_much_as_any_other():
    assert advantages(1, 0, 0, 0, scale="mean") == pytest.approx([3, -1, -1, -1])
    assert advantages(1, 1, 1, 0, scale="mean") == pytest.approx([1 / 3, 1 / 3, 1 / 3, -1])


@given(
    st.lists(st.integers(-1000, 1000), min_size=2, max_size=16),
    st.sampled_from([1e-6, 0.37, 1e12]),
    st.integers(-2000, 2000),
)
def test_scaling_by_the_mean_suits_rewards_of_any_sign_and_size(rewards, unit, offset):
    found = advantages(*((reward + offset) * unit for reward in rewards), scale="mean")
    assert found == pytest.approx(advantages(*rewards, scale="mean"), abs=1e-6)
    assert sum(found) == pytest.approx(0, abs=1e-6)
    assert -1 - 1e-6 <= min(found) <= max(found) <= len(rewards) - 1 + 1e-6
    assert [advantage for _, advantage in sorted(zip(rewards, found, strict=True))] == sorted(found)


@pytest.mark.parametrize("reward", [-3, 0, 0.35, 1])
def test_a_constant_reward_teaches_nothing_when_scaled_by_the_mean(reward):
    assert advantages(*[reward] * 8, scale="mean") == [0.0] * 8


def test_a_group_that_has_grown_weighs_no_more_than_before():
    (grown,) = with_advantages([group(1, *[0] * 15)], "mean", size=4)
    assert [episode.advantage for episode in grown.episodes] == pytest.approx([15 / 4] + [-1 / 4] * 15)


def test_a_group_has_failed_if_its_best_is_in_the_lower_half():
    groups = [group(0, 0.1), group(0.1, 1.1), group(0, 0), group(None, None)]
    assert have_failed(groups, (0, 1.1)) == have_failed(groups, None) == [groups[0], groups[2]]
    assert have_failed([group(-9, -8), group(-9, -1)], None) == [group(-9, -8)]
    assert have_failed([group(0.35, 0.35)], None) == []
