import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.errors import InputError
from pawl.rewards.functions import describe
from pawl.rewards.scorer import RewardResources, Scorer, applies
from tests.rewards.scoring import row, score, scorer, totals

MATH = {"use": "number", "when": {"type": "math"}}
QUIZ = {"use": "exact_match", "column": "label", "when": {"type": ["quiz", "trivia"]}}


def test_the_reward_is_the_weighted_sum_of_those_that_apply():
    rewards = [MATH | {"weight": 3}, QUIZ, {"use": "length", "max": 1, "weight": -0.5}]
    (episode,) = score(rewards, ["so 4"], type="math", answer=4).episodes
    assert (episode.rewards, episode.reward) == ({"number": 1, "length": 0.5}, 2.75)


@pytest.mark.parametrize(
    ("wanted", "matching", "others"),
    [
        (1, [1, 1.0, "1", "1.0"], [2, "one", None]),
        (True, [True, "true", "TRUE", "1"], [False, "false", ""]),
        ("7", ["7", 7], ["007", 7.5]),
        (["a", None], ["a", "", None], ["A", ["a"]]),
    ],
)
def test_when_matches_csv_text_to_typed_values(wanted, matching, others):
    assert [value for value in matching + others if applies({"c": wanted}, {"c": value})] == matching


def test_a_row_is_checked_only_for_the_rewards_that_apply_to_it():
    scorer(MATH, QUIZ).check(iter([row(type="math", answer=1), row(type="quiz", label="a")]))


def test_a_row_that_no_reward_covers_is_refused():
    with pytest.raises(InputError, match=r"train\.csv:212  no reward applies to this row, where type is 'code'"):
        scorer(MATH, QUIZ).check([row(type="code")])


def test_a_reward_that_covers_no_row_is_pointed_out(caplog):
    scorer(MATH, QUIZ).check([row(type="math", answer=1)])
    assert 'reward "exact_match" applies to none of the rows' in caplog.text


def test_repeated_default_names_get_a_suffix_and_given_names_are_kept():
    assert scorer("json", "json", {"use": "number", "name": "json"}).names == ["json_2", "json_3", "json"]
    with pytest.raises(InputError, match='Two rewards are named "a"'):
        scorer(MATH | {"name": "a"}, QUIZ | {"name": "a"})


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        (["number", {"use": "json", "weight": -0.5}], (-0.5, 1)),
        ([{"use": "number", "on_error": -1, "weight": 2}], (-2, 2)),
        ([MATH, QUIZ | {"weight": 2}], (0, 2)),
        ([MATH, QUIZ, "json"], (0, 2)),
        ([{"use": lambda: 0, "range": [1, 5]}], (1, 5)),
        ([{"use": lambda: 0, "range": [1, 5]}, "json"], (0, 6)),
        ([lambda: 0, "json"], None),
    ],
)
def test_the_range_of_the_total_allows_for_weights_routing_and_errors(rewards, expected):
    assert scorer(*rewards).range == expected


kinds = st.sampled_from(["a", "b", 1, "1"])
whens = st.dictionaries(st.sampled_from("xy"), st.lists(kinds, min_size=1))


@given(st.lists(st.tuples(st.integers(-3, 3), whens), min_size=1, max_size=4), kinds, kinds)
def test_no_total_falls_outside_the_range(entries, x, y):
    rewards = [{"use": "contains", "text": str(i), "weight": w, "when": when} for i, (w, when) in enumerate(entries)]
    low, high = scorer(*rewards).range
    best, worst = ("".join(str(i) for i, (w, _) in enumerate(entries) if w * sign > 0) for sign in (1, -1))
    assert all(total is None or low <= total <= high for total in totals(rewards, [best, worst], x=x, y=y))


def test_objects_are_described_by_specs_that_can_be_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (lambda: 1), (lambda: 2)
    specs, functions = describe([first, {"use": second, "weight": 2}, "number", "mine.py:score"])
    saved = json.loads(json.dumps([spec.model_dump(mode="json", by_alias=True) for spec in specs]))
    assert [functions[entry["use"]] for entry in saved[:2]] == [first, second]
    assert [entry["use"] for entry in saved[2:]] == ["number", f"{tmp_path}/mine.py:score"]
    assert describe(saved) == (specs, {})
    (judge,), _ = describe([{"use": "judge", "rubric": "Good?", "to_reward": "mine.py:pay"}])
    assert judge.to_reward == f"{tmp_path}/mine.py:pay"


def test_a_saved_object_works_again_if_it_is_importable_and_otherwise_says_what_to_do():
    assert Scorer(describe([json.dumps])[0], RewardResources()).names == ["dumps"]
    with pytest.raises(InputError, match='"lambda" was passed from Python'):
        Scorer(describe([lambda: 0])[0], RewardResources())


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ({"use": "number", "wieght": 2}, r"rewards\.0\.wieght  is not a setting\. Did you mean weight"),
        ("numbr", r"rewards\.0\.use  .* Did you mean number"),
        ("math:pi", "is a float, not a function"),
        (dict, "is a class"),
    ],
)
def test_a_bad_entry_from_python_is_bad_input(entry, complaint):
    with pytest.raises(InputError, match=complaint):
        scorer(entry)


def test_an_episode_that_its_environment_never_paid_earns_nothing_even_alone():
    assert score([{"use": "env"}], ["gave up"]).episodes[0].reward == 0


def test_a_header_s_case_and_spacing_do_not_matter_to_any_reward():
    def optional(completions, right_answer=None, **_):
        return [float(right_answer == ["a"])]

    rewards = [{"use": "exact_match", "column": "right_answer", "when": {"type": "x"}}, optional]
    with scorer(*rewards) as scoring:
        scoring.check([row(**{"Right Answer": "a", "Type": "x"})])
    assert totals(rewards, ["a"], **{"Right Answer": "a", "Type": "x"}) == [2]


def test_a_function_in_trl_s_form_can_ask_for_the_whole_transcript():
    assert totals([lambda messages, **_: list(map(len, messages))], ["a"]) == [3]


@pytest.mark.parametrize("reference", ["3,5", "1.234,5", "0,125", "1 234", "(2)", "2-"])
def test_a_reference_number_in_another_locale_is_refused_and_not_misread(reference):
    with scorer("number") as scoring:
        scoring.check([row(answer=plain) for plain in ("007", "1,000", "-$1,234.50", "25%", "3/4", "So #### 4")])
        with pytest.raises(InputError, match="more than one way"):
            scoring.check([row(answer=reference)])
