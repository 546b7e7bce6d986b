import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.text import last_json_object

awkward = st.text('{}[]":,\\ \na1')
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | awkward,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('set {x}. {"a": 1}', {"a": 1}),
        ('Draft: {"a": 1}\nFinal:\n```json\n{"a": 2}\n```', {"a": 2}),
        ('{"a": "} and {"}', {"a": "} and {"}),
        ('{"a": "\\"{}"}', {"a": '"{}'}),
        ('{"a": {"b": [{"c": null}]}} Done {:', {"a": {"b": [{"c": None}]}}),
        ('{"a": 1} {"a": oops}', {"a": 1}),
        ('{"a": 1,\n{"a": 2}', {"a": 2}),
        ('{"a": "no, wait {"a": 2}', {"a": 2}),
        ('it starts with "{" like {"a": 1}', {"a": 1}),
        ('{{"a": 1}}', {"a": 1}),
        ("{}", {}),
    ],
)
def test_the_last_valid_object_is_found(text, expected):
    assert last_json_object(text) == expected


@pytest.mark.parametrize(
    "text", ["", "[1]", "{'a': 1}", '{"a": 1,}', '{"a": NaN}', '{"a": 1e999}', '{"a": {"b": 1}, "c": "cut of']
)
def test_what_is_not_a_whole_json_object_gives_none(text):
    assert last_json_object(text) is None


def test_an_escaped_emoji_is_valid_and_half_of_one_is_not():
    assert last_json_object(r'{"a": ["\ud83d\ude00"]}') == {"a": ["\N{GRINNING FACE}"]}
    assert last_json_object(r'{"a": ["\ud83d"]}') is last_json_object(r'{"\ud83d": 1}') is None


@pytest.mark.parametrize("unit", ["{", '{"', '{"a":', '{"a":[', '{"a":"{', '{"\\"', "{ ", '{"a":1,', '{"a":"{"'])
def test_a_long_run_of_broken_json_is_crossed_in_one_pass(unit):
    # At this length a quadratic search would not finish.
    assert last_json_object(unit * 50_000 + '\nSorry: {"a": 1}') == {"a": 1}


@pytest.mark.parametrize("depth", [200, 20_000])
def test_absurd_nesting_is_invalid_rather_than_an_error(depth):
    assert last_json_object('{"a":' * depth + "1" + "}" * depth) is None


@given(awkward, st.dictionaries(awkward, values, max_size=3), st.sampled_from([None, 2]))
def test_a_final_object_is_found_whatever_came_before(junk, final, indent):
    assert last_json_object(f"{junk}\nFinal: {json.dumps(final, indent=indent)} Done.") == final
