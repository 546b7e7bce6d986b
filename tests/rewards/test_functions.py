import asyncio
import copy
import functools
import subprocess
import sys

import pytest

from pawl.errors import InputError
from pawl.rewards.audit.junk import answer_columns
from pawl.rewards.decorator import reward
from tests.rewards.scoring import OPENING, row, score, scorer, totals


def arguments_for(answers, **values):
    seen = {}

    def spy(**arguments):
        seen.update(arguments)
        return [0] * len(answers)

    score([spy], answers, **values)
    return seen


def test_a_trl_function_gets_strings_for_a_text_prompt_and_each_column_as_a_list():
    seen = arguments_for(["a", "bc"], level=2)
    assert seen["prompts"] == ["Question?", "Question?"]
    assert seen["completions"] == ["a", "bc"]
    assert seen["completion_ids"] == [[97], [98, 99]]
    assert seen["level"] == [2, 2]
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (3, 12)


def test_a_trl_function_gets_messages_for_a_message_prompt():
    seen = arguments_for(["a"], is_text=False)
    assert seen["prompts"] == [list(OPENING)]
    assert seen["completions"] == [[{"role": "assistant", "content": "a"}]]


def test_trls_own_rewards_run_unchanged():
    trl = pytest.importorskip("trl.rewards")
    rewards = [
        "trl.rewards:think_format_reward",
        trl.get_repetition_penalty_reward(ngram_size=2),
        trl.get_soft_overlong_punishment(max_completion_len=20, soft_punish_cache=8),
    ]
    thinking, repeating = score(rewards, ["<think></think>a", "aaaaa"], is_text=False).episodes
    assert (thinking.rewards["think_format_reward"], thinking.rewards["soft_overlong_punishment_reward"]) == (1, -0.5)
    assert repeating.rewards == {
        "think_format_reward": 0,
        "repetition_penalty_reward": -0.75,
        "soft_overlong_punishment_reward": 0,
    }


def test_partials_callable_objects_and_async_functions_are_rewards():
    async def scaled(completions, factor):
        return [factor * len(text) for text in completions]

    class Constant:
        async def __call__(self, completions):
            return [100] * len(completions)

    (episode,) = score([functools.partial(scaled, factor=2), Constant()], ["abc"], unused=1).episodes
    assert episode.rewards == {"scaled": 6, "Constant": 100}


def test_rewards_see_each_row_as_written():
    scorer(lambda **_: []).check([row(meta={"a": 1}), row(meta={"b": 2}, hint="x")])
    seen = arguments_for(["a"], meta={"a": 1})
    assert seen["meta"] == [{"a": 1}]
    assert "hint" not in seen


def test_a_column_that_this_row_lacks_is_none_unless_the_argument_has_a_default():
    def mixed(completions, tests, hint="absent"):
        return [(tests, hint) == ([None], "absent")]

    scorer(mixed).check([row(), row(tests="t")])
    assert totals([mixed], ["a"]) == [1]


def test_changing_an_argument_affects_neither_the_records_nor_other_answers():
    def careless(prompts, completions, tests):
        prompts[0][0]["content"] = completions[0][0]["content"] = "changed"
        return [cases.pop() for cases in tests]

    @reward
    def also_careless(messages, tests):
        messages[0].clear()
        return tests.pop()

    opening = copy.deepcopy(OPENING)
    scored = score([careless, also_careless], ["a", "b"], tests=[1, 2], is_text=False)
    assert [(episode.answer, episode.reward) for episode in scored.episodes] == [("a", 4), ("b", 4)]
    assert scored.row.values == {"tests": [1, 2]}
    assert scored.episodes[0].opening == opening


def test_a_marked_function_gets_one_answer_and_the_columns_it_names():
    seen = []

    @reward
    def spy(completion, prompt, messages, answer, hint="none"):
        seen.append((completion, prompt, messages, answer, hint))
        return 1

    score([spy], ["a"], answer=4, other=5)
    assert seen == [("a", "Question?", [*OPENING, {"role": "assistant", "content": "a"}], 4, "none")]


def test_a_marked_function_brings_its_name_and_range_and_stays_callable():
    @reward(name="right", range=(0, 2))
    async def matches(completion, answer, points=1):
        return points * (completion == answer)

    assert asyncio.run(matches("a", "a")) == 1
    assert scorer(matches).ranges == {"right": (0, 2)}
    assert totals([functools.partial(matches, points=2)], ["a", "b"], answer="a") == [2, 0]


def test_a_bound_method_can_be_marked():
    class Counter:
        def letters(self, completion):
            return len(completion)

    assert score([reward(Counter().letters)], ["abc"]).episodes[0].rewards == {"letters": 3}


def test_the_decorator_imports_nothing_heavy():
    code = "import sys, pawl; pawl.reward; print({'pydantic', 'asyncio', 'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("function", "values", "complaint"),
    [
        (lambda completions, solution: [], {"solutions": 1}, "no column supplies. Did you mean solutions"),
        (lambda completion, answer: 0, {"answer": 1}, "mark it with @pawl.reward"),
        (lambda **_: [], {"completions": 1}, 'the column "completions" .* Rename'),
        (reward(lambda messages: 0), {"messages": []}, 'the column "messages" .* Rename'),
        (reward(lambda completion, answer: 0), {"answer": ""}, 'needs the column "answer", which is empty'),
        (reward(lambda text: 0), {}, "must take `completion`"),
        (lambda completions, /: [], {}, "called by keyword"),
    ],
)
def test_a_function_that_the_rows_cannot_call_is_refused_before_training(function, values, complaint):
    with pytest.raises(InputError, match=complaint):
        scorer(function).check([row(**values)])


def test_prompt_and_completion_are_allowed_as_column_names():
    by_answer = reward(lambda completion, prompt: completion == "a")
    scorer(by_answer).check([row(prompt="p", completion="c")])
    assert totals([by_answer], ["a"], prompt="p", completion="c") == [1]


def test_a_function_with_verl_s_signature_gets_verl_s_columns_and_may_return_a_dict():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, extra_info) == ("sums", {"index": 7})
        return {
            "score": 2.0 * (solution_str == ground_truth),
            "acc": solution_str == ground_truth,
            "pred": solution_str,
        }

    values = {"data_source": "sums", "extra_info": {"index": 7}}
    scored = score([compute_score], ["4", "5"], reward_model={"style": "rule", "ground_truth": "4"}, **values)
    assert [(episode.reward, episode.notes["pred"]) for episode in scored.episodes] == [(2, "4"), (0, "5")]
    assert scored.metrics == {"acc": 0.5}
    assert totals([compute_score], ["4", "5"], answer="5", **values) == [0, 2]
    with scorer(compute_score) as scoring, pytest.raises(InputError, match=r"reward_model\.ground_truth"):
        scoring.check([row(**values)])
    nested = row(reward_model={"ground_truth": "4"}, **values)
    assert answer_columns(nested, scoring, ()) == ["reward_model.ground_truth"]
