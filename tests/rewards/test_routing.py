"""Preconditions, and routing by `when`, with a judge that counts its calls."""

import pytest

from pawl import threads
from pawl.errors import InputError
from pawl.rewards.decorator import reward
from pawl.rewards.functions import describe
from pawl.rewards.scorer import RewardResources, Scorer
from pawl.types import ChatReply, RewardContext
from tests.rewards.scoring import group, row, score, scorer, totals

SUM = {"use": "number", "when": {"type": "math"}, "required": True}
JUDGE = {"use": "judge", "rubric": "Is it clear?", "mode": "probability", "labels": {"Yes": 1, "No": 0}}
SHORT = {"use": "length", "max": 100}


class CountingChat:
    identity = "counting"

    def __init__(self):
        self.prompts = []

    async def reply(self, ask):
        self.prompts.append(ask.messages[-1]["content"])
        return ChatReply("Yes", False, 1, {"Yes": 0.75, "No": 0.25})


def judged(rewards, answers, **values):
    chat = CountingChat()
    with Scorer(describe(rewards)[0], RewardResources(open_chat=lambda *_: chat)) as scoring:
        return threads.run(scoring.score(group(answers, **values), RewardContext())).episodes, chat.prompts


def test_a_wrong_answer_earns_nothing_from_the_judge_and_costs_no_call():
    (right, wrong), prompts = judged([SUM, JUDGE], ["it is 41", "it is 97"], type="math", answer=41)
    assert (right.reward, wrong.reward) == (1.75, 0)
    assert (wrong.rewards, wrong.notes) == ({"number": 0, "judge": 0}, {"skipped_after": "number"})
    assert [("it is 41" in prompt, "it is 97" in prompt) for prompt in prompts] == [(True, False)]


def test_a_group_of_wrong_answers_never_reaches_the_judge():
    episodes, prompts = judged([SUM, JUDGE], ["1", "2"], type="math", answer=4)
    assert ([episode.reward for episode in episodes], prompts) == ([0, 0], [])


def test_each_type_gets_its_own_judge_and_no_other_type_s_precondition():
    poems = JUDGE | {"name": "poems", "rubric": "Does it rhyme?", "when": {"type": "poem"}}
    (episode,), (prompt,) = judged([SUM, JUDGE | {"when": {"type": "math"}}, poems], ["Roses"], type="poem")
    assert episode.rewards == {"poems": 0.75}
    assert "Does it rhyme?" in prompt


def test_a_precondition_leaves_the_rewards_before_it_alone():
    assert totals([SHORT | {"weight": 0.25}, SUM, SHORT], ["4", "5"], type="math", answer=4) == [2.25, 0.25]


def test_preconditions_chain_and_name_the_first_that_failed():
    rewards = [{"use": "contains", "text": "so", "required": True, "weight": 0}, SUM, SHORT]
    episodes = score(rewards, ["4", "so 5", "so 4"], type="math", answer=4).episodes
    outcomes = [(episode.reward, episode.notes.get("skipped_after")) for episode in episodes]
    assert outcomes == [(0, "contains"), (0, "number"), (2, None)]


def test_a_precondition_that_could_not_be_scored_leaves_the_episode_unscored():
    check = {"use": reward(lambda completion: float(completion)), "required": True}
    assert totals([check, SHORT], ["0.5", "-1", "oops"]) == [1.5, -1, None]
    assert totals([check | {"on_error": 0}, SHORT], ["oops"]) == [0]


def test_a_precondition_that_does_not_apply_holds_nothing_back():
    assert totals([{"use": lambda completions: [None] * len(completions), "required": True}, SHORT], "ab") == [1, 1]


def test_scoring_again_does_not_go_by_the_earlier_scores():
    scores = iter([0, 1])
    with scorer({"use": reward(lambda completion: next(scores)), "required": True}, SHORT) as scoring:
        once = threads.run(scoring.score(group(["a"]), RewardContext()))
        twice = threads.run(scoring.score(once, RewardContext()))
    assert [scored.episodes[0].reward for scored in (once, twice)] == [0, 2]


def test_the_range_of_the_total_allows_for_skipped_rewards():
    assert scorer({"use": "number", "required": True}, SHORT | {"range": [3, 5]}).range == (0, 6)


def test_a_misspelt_column_in_when_is_refused_even_if_other_rewards_cover_the_rows():
    with pytest.raises(InputError, match=r'column "typ", which no row has\. Did you mean type'):
        scorer(SUM | {"when": {"typ": "math"}}, SHORT).check([row(type="math", answer=1)])
