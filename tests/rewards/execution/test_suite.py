from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.rewards.execution.sandbox import read_suite


@pytest.mark.parametrize(
    ("tests", "complaint"),
    [
        ("f(1) == 2", "asserts nothing"),
        ([], "asserts nothing"),
        ("def check(candidate):\n    assert candidate(1) == 2", "defines check and never runs it"),
        ("def test_a(): assert f(1)\ndef test_b(tmp_path): assert f(2)", "defines test_b and never"),
        ("async def test_a(): assert f(1)", "defines test_a and never"),
        ("class TestF:\n    def test_a(self): assert f(1)", "defines TestF and never"),
        ("x = 1\nassert f(", "not valid Python, on its line 2"),
        ("assert f(1)\nreturn", "not valid Python, on its line 2"),
        ("assert " + "-" * 100_000 + "1", "not valid Python"),
        ([{"input": "1", "output": "2"}], "not Python code"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_tests_that_could_not_tell_answers_apart_are_refused(tests, complaint):
    with pytest.raises(ValueError, match=complaint):
        read_suite(tests)


def test_a_list_may_be_json_text():
    assert read_suite('["assert f(1)", "assert f(2)"]') == read_suite(["assert f(1)", "assert f(2)"])


@given(st.lists(st.sampled_from(["assert ", "def test", "(", ")", ":", "[", "]", '"', "\n", " ", "f", "\0", "\ud800"])))
def test_any_text_is_read_or_refused(pieces):
    with suppress(ValueError):
        assert "assert" in read_suite("".join(pieces)).source
