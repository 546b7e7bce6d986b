import asyncio
import json
from dataclasses import replace

import pytest

from pawl.errors import InputError
from pawl.types import RewardContext
from tests.rewards.scoring import group, row, scorer, totals

ONE, EXTRA = {"a": 1}, '{"a": 1, "b": 2, "c": 3}'
PERSON = {"type": "object", "required": ["age"], "properties": {"age": {"$ref": "#/$defs/age"}}}
PERSON["$defs"] = {"age": {"type": "integer"}}


@pytest.mark.parametrize(
    ("spec", "reference", "expected"),
    [
        ({"use": "exact_match"}, "Paris", {" paris\n": 1, "Paris.": 0, "Paris, France": 0, "": 0}),
        ({"use": "exact_match", "ignore_case": False}, "Paris", {"Paris": 1, "paris": 0}),
        ({"use": "exact_match", "ignore_punctuation": True}, 5, {'"5".': 1, "-5": 0}),
        ({"use": "exact_match"}, ["NYC", "New York"], {"nyc": 1, "new york": 1, "York": 0}),
        ({"use": "exact_match"}, False, {"False": 1, "0": 0}),
        ({"use": "contains"}, "cat", {"A Category": 1, "dog": 0}),
        ({"use": "contains", "whole_words": True}, "cat", {"a cat.": 1, "category": 0}),
        ({"use": "contains", "text": ["a", "b"], "require": "all"}, None, {"b a": 1, "a": 0}),
        ({"use": "regex", "pattern": r"\d+"}, None, {"a 1": 1, "a": 0}),
        ({"use": "regex", "pattern": "a.b", "full_match": True}, None, {" a\nb ": 1, "a b c": 0}),
        ({"use": "regex", "pattern": r"A: (\w)", "column": "answer"}, "y", {"A: x A: y": 1, "A: y A: x": 0, "y": 0}),
        ({"use": "regex", "pattern": r"(a)|(?P<n>\d)", "group": "n"}, 4, {"4": 1, "a": 0}),
        ({"use": "number"}, "2 * 617\n#### 1,234", {"It costs $1234.00": 1, "1234 or 5": 0, "no idea": 0}),
        ({"use": "number"}, 0, {"0": 1, "0.001": 0}),
        ({"use": "number"}, 1e-05, {"0.00001": 1, "1": 0}),
        ({"use": "number", "abs_tolerance": 0.3}, 1, {"1.3": 1, "1.31": 0}),
        ({"use": "number", "rel_tolerance": 0.1}, -200, {"-181": 1, "-179": 0}),
        ({"use": "json"}, None, {'Here: {"a": 1}': 1, '{"a": }': 0, "42": 0}),
        ({"use": "json", "allow_prose": False}, None, {' {"a": 1}': 1, 'Here: {"a": 1}': 0}),
        ({"use": "json", "schema": PERSON}, None, {'{"age": 3}': 1, '{"age": "3"}': 0, "{}": 0}),
        ({"use": "json", "column": "answer"}, {"a": 1, "b": None}, {'{"a": 1.0, "b": null}': 1, '{"a": 1}': 2 / 3}),
        ({"use": "json", "column": "answer"}, '{"a": [1]}', {'{"a": [1]}': 1, '{"a": [true]}': 0}),
        ({"use": "json", "column": "answer"}, {}, {"{}": 1, '{"a": 1}': 0}),
        ({"use": "json", "fields": ["a"]}, {"a": 1, "b": 2}, {'{"a": 1, "b": 3}': 1, '{"b": 2}': 0}),
        ({"use": "json", "column": "answer"}, ONE, {EXTRA: 0.5, '{"a": 1, "b": null}': 1, '{"a": 2}': 0}),
        ({"use": "json", "column": "answer", "score": "exact"}, ONE, {EXTRA: 0, '{"a": 1}': 1, "{}": 0}),
        ({"use": "json", "column": "answer", "score": "recall"}, ONE, {EXTRA: 1, "{}": 0}),
        ({"use": "json", "column": "answer"}, ONE, {'<answer>{"a": 1}</answer>, not {"a": 2}': 1}),
        ({"use": "exact_match"}, "Paris", {"Hm. <answer>Paris</answer>": 1, "Answer: Paris\nAnswer: Rome": 0}),
        ({"use": "exact_match"}, "Answer: B", {"Answer: B": 1}),
        ({"use": "contains", "text": "because"}, None, {"Because so. <answer>7</answer>": 1}),
        ({"use": "number"}, "1.6e-19", {"0": 0, "3.2e-19": 0, r"1.6 \times 10^{-19}": 1}),
        ({"use": "number"}, "1/3", {"0.333333": 1, "0.3333": 0}),
        ({"use": "length", "min": 2, "max": 3}, None, {"a": 0.5, "a b": 1, "a b c": 1, "a b c d": 0.75}),
        ({"use": "length", "max": 2, "unit": "characters"}, None, {"abcd": 0.5, " ": 0}),
        ({"use": "length", "max": 8, "unit": "tokens"}, None, {"<think></think>a": 0.5}),
    ],
)
def test_built_ins_score_answers(spec, reference, expected):
    assert dict(zip(expected, totals([spec], expected, answer=reference), strict=True)) == expected


def test_only_the_text_after_the_reasoning_is_the_answer():
    answers = ["<think>5?</think> 7", "5?</think>7", "<think>7</think>", "<think>it is 7", "<think></think>7<think>"]
    assert totals(["number"], answers, answer=7) == [1, 1, 0, 0, 0]


@pytest.mark.parametrize("use", ["number", "math"])
def test_the_last_figure_of_an_answer_that_was_cut_off_earns_nothing(use):
    whole = group(["3 + 4 is 7", r"\boxed{7}, and to check"], answer=7)
    cut = [replace(episode, turns=(replace(episode.turns[0], stop_reason="length"),)) for episode in whole.episodes]
    with scorer(use) as verifier:
        scored = asyncio.run(verifier.score(replace(whole, episodes=(*whole.episodes, *cut)), RewardContext()))
    assert [episode.reward for episode in scored.episodes] == [1, 1, 0, 1]


def test_a_format_check_can_read_the_reasoning():
    spec = {"use": "regex", "pattern": "^<think>.+</think>", "include_reasoning": True}
    assert totals([spec], ["<think>a</think>b", "b"]) == [1, 0]


@pytest.mark.parametrize("use", ["number", "math"])
def test_verdicts_agree_with_the_published_gsm8k_labels(public_data, use):
    lines = (public_data / "gsm8k" / "example_model_solutions.jsonl").read_text().splitlines()

    async def agreements(verifier):
        agreed = []
        for problem in map(json.loads, lines):
            attempts = [value for value in problem.values() if isinstance(value, dict)]
            answers = group([attempt["solution"] for attempt in attempts], answer=problem["ground_truth"])
            scored = await verifier.score(answers, RewardContext())
            agreed += [e.reward == attempt["is_correct"] for e, attempt in zip(scored.episodes, attempts, strict=True)]
        return agreed

    with scorer(use) as verifier:
        agreed = asyncio.run(agreements(verifier))
    print(f"{use}: {sum(agreed)} of {len(agreed)} agree")
    assert len(agreed) == 1200
    assert sum(agreed) >= 1188


def test_a_schema_may_be_a_file(tmp_path):
    (tmp_path / "person.json").write_text(json.dumps(PERSON))
    assert totals([{"use": "json", "schema": tmp_path / "person.json"}], ['{"age": 3}', "{}"]) == [1, 0]


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ("absent.json", "cannot be read"),
        ({"type": "objekt"}, r"invalid at \$\.type"),
        ({"type": "array"}, "must describe an object"),
        ({"properties": {"a": {"$ref": "#/$defs/absent"}}}, "not inside it"),
    ],
)
def test_a_bad_schema_is_refused_before_training(schema, complaint):
    with pytest.raises(InputError, match=complaint):
        scorer({"use": "json", "schema": schema})


def test_a_reference_outside_the_schema_is_not_fetched(tmp_path):
    (tmp_path / "person.json").write_text(json.dumps(PERSON))
    with pytest.raises(InputError, match="Nothing is fetched"):
        scorer({"use": "json", "schema": {"$ref": (tmp_path / "person.json").as_uri()}})


def test_an_empty_reference_is_reported_with_its_place_and_the_columns():
    with pytest.raises(InputError) as caught:
        scorer("exact_match").check([row(text="a", answer="b"), row(text="a", answer=" ")])
    assert str(caught.value) == (
        'train.csv:212  reward "exact_match" needs the column "answer", which is empty here. Columns: text, answer.'
    )


@pytest.mark.parametrize(
    ("spec", "values", "complaint"),
    [
        ("contains", {"answers": "a"}, "missing here. Did you mean answers"),
        ("contains", {"answer": ["a", ""]}, "empty entry"),
        ("exact_match", {"answer": {"a": 1}}, "not a text"),
        *[("number", {"answer": text}, "is not a number") for text in ("many", r"2\sqrt{3}", "3,5 kg", "x + 2")],
        ({"use": "json", "column": "answer"}, {"answer": "[1]"}, "not a JSON object"),
        ({"use": "json", "fields": ["b"]}, {"answer": {"a": 1}}, 'no field "b"'),
    ],
)
def test_an_unusable_reference_is_refused_before_training(spec, values, complaint):
    with pytest.raises(InputError, match=f"train.csv:212 .*{complaint}"):
        scorer(spec).check([row(**values)])
