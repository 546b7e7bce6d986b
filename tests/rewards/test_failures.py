import json
import math
import sys

import numpy as np
import pytest

from pawl import threads
from pawl.errors import RunError
from pawl.rewards.decorator import reward
from pawl.types import RewardContext
from tests.rewards.scoring import group, score, scorer, totals


def as_number(completions):
    return [int(text) for text in completions]


@pytest.mark.parametrize("missing", [None, math.nan, math.inf, -math.inf, 10**400])
def test_a_missing_score_leaves_its_episode_unscored_and_not_zero(missing):
    def partly(completions):
        return [1, missing, 0]

    episodes = score([partly, "exact_match"], ["a", "a", "a"], answer="a").episodes
    assert [episode.reward for episode in episodes] == [2, None, 1]
    assert episodes[1].rewards == {"partly": None, "exact_match": 1}


@pytest.mark.parametrize("size", [1, 3])
def test_none_for_a_whole_group_means_that_the_reward_does_not_apply(size):
    def elsewhere(completions):
        return [None] * size

    episode = score([elsewhere, "exact_match"], ["a"] * size, answer="a").episodes[0]
    assert (episode.rewards, episode.reward) == ({"exact_match": 1}, 1)
    assert totals([elsewhere], ["a"] * size) == [None] * size


def test_nan_for_a_whole_group_is_a_failure_to_score():
    assert totals([lambda completions: [math.nan], "exact_match"], ["a"], answer="a") == [None]


def test_arrays_tensors_and_bools_are_numbers():
    import torch

    for result in (np.array([1, 0]), torch.tensor([1.0, 0.0]), [np.True_, False], (np.float32(1), torch.tensor(0))):
        scores = totals([lambda completions, result=result: result], ["a", "b"])
        assert json.dumps(scores) == "[1.0, 0.0]"


@pytest.mark.parametrize(
    ("result", "complaint"),
    [
        ([1], "returned 1 scores for 2 completions"),
        (["1", "0"], "returned '1' as a score"),
        ([[1], [0]], r"returned \[1\] as a score"),
        (None, "returned None, not a list"),
        (np.array(1.0), "not a list"),
        ({0: 1, 1: 0}, "not a list"),
    ],
)
def test_a_return_that_is_not_scores_stops_the_run_whatever_on_error_says(result, complaint):
    with pytest.raises(RunError, match=f'reward "mine" .*{complaint}'):
        score([{"use": lambda completions: result, "name": "mine", "on_error": 0}], ["a", "b"])


@pytest.mark.parametrize("function", [as_number, reward(lambda completion: int(completion))])
@pytest.mark.parametrize(("on_error", "expected"), [("unscored", None), (-1, -2)])
def test_a_raise_costs_only_the_answer_at_fault(function, on_error, expected):
    episodes = score([{"use": function, "name": "n", "on_error": on_error, "weight": 2}], ["1", "x", "3"]).episodes
    assert [episode.reward for episode in episodes] == [2, expected, 6]
    assert episodes[1].notes["n/error"].startswith("raised ValueError: invalid literal")


def test_exit_in_a_reward_is_a_raise():
    assert totals([reward(lambda completion: sys.exit())], ["a"]) == [None]


def test_the_first_exception_is_logged_once_with_its_line_and_its_answer(caplog):
    numbers = scorer(as_number)
    with threads.EventLoop() as loop:
        for _ in range(2):
            loop.run(numbers.score(group(["1", "seven", "eight"]), RewardContext()))
    (message,) = caplog.messages
    assert f"test_failures.py:{as_number.__code__.co_firstlineno + 1}" in message
    assert "This answer is unscored: 'seven'" in message


def test_extras_become_notes_and_metrics_are_averaged():
    def chatty(completions, log_extra, log_metric):
        log_extra("size", np.array([len(text) for text in completions]))
        log_extra("gold", [{1}])
        for value in (1, 2, math.nan):
            log_metric("parsed", value)
        return [0, 0]

    scored = score([chatty], ["a", "bc"])
    assert json.dumps(scored.episodes[1].notes) == '{"size": 2, "gold": ["{1}"]}'
    assert scored.metrics == {"parsed": 1.5}


def test_two_rewards_do_not_overwrite_each_others_notes():
    def noting(note):
        return {"name": note, "use": lambda log_extra: log_extra("why", [note]) or [0]}

    assert score([noting("a"), noting("b")], ["x"]).episodes[0].notes == {"why": "a", "b/why": "b"}
