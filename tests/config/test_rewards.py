import pytest
from pydantic import TypeAdapter, ValidationError

from pawl.config.rewards import FunctionReward, NumberReward, RewardConfig

parse = TypeAdapter(RewardConfig).validate_python


def test_use_decides_which_settings_an_entry_has():
    assert parse({"use": "number", "abs_tolerance": 0.5}) == NumberReward(abs_tolerance=0.5)
    assert parse({"use": "mine.py:score", "weight": 2}) == FunctionReward(use="mine.py:score", weight=2)


@pytest.mark.parametrize(
    "entry",
    [
        {"use": "exact_match", "when": {"type": ["a", 1, True, None]}, "on_error": -1, "range": [0, 1]},
        {"use": "contains", "text": ["a", "b"], "require": "all"},
        {"use": "regex", "pattern": "(?P<x>a)", "group": "x"},
        {"use": "number"},
        {"use": "json", "schema": {"type": "object"}},
        {"use": "length", "max": 5},
        {"use": "package.module:function", "timeout": 1.5, "concurrency": 4},
    ],
    ids=lambda entry: entry["use"],
)
def test_an_entry_survives_being_saved(entry):
    saved = parse(entry).model_dump(mode="json", by_alias=True)
    assert saved.items() >= entry.items()
    assert parse(saved) == parse(entry)


def test_a_misspelt_built_in_is_one_error_that_names_the_nearest():
    with pytest.raises(ValidationError, match="Did you mean exact_match") as caught:
        parse({"use": "exact_mach", "column": "label"})
    assert caught.value.error_count() == 1


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ({"use": "exact_match", "pattern": "a"}, "Extra inputs"),
        ({"use": "mine.py:score", "column": "a"}, "Extra inputs"),
        ({"use": "mine.py"}, "file.py:function"),
        ({"use": ["number"]}, "valid string"),
        ({"weight": 1}, "Field required"),
        ({"use": "number", "range": [1, 0]}, "low below high"),
        ({"use": "number", "weight": float("nan")}, "finite"),
        ({"use": "number", "when": {"type": []}}, "no row can match"),
        ({"use": "contains", "text": ""}, "is empty"),
        ({"use": "regex", "pattern": "("}, "not a regular expression"),
        ({"use": "regex", "pattern": "(a)", "group": 2}, "no group 2"),
        ({"use": "length"}, "needs `min`, `max` or both"),
        ({"use": "length", "min": 3, "max": 2}, "`min` above `max`"),
    ],
)
def test_settings_that_cannot_work_are_refused(entry, complaint):
    with pytest.raises(ValidationError, match=complaint):
        parse(entry)
