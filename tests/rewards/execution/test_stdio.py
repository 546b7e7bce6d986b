import json

import pytest

from pawl.errors import InputError
from pawl.rewards.execution.stdio import Case, is_expected, read_cases
from tests.rewards.execution.test_grader import SPEC, bare, contained, either  # noqa: F401
from tests.rewards.scoring import row, score, scorer

STDIO = SPEC | {"format": "stdio", "max_processes": 0}
CASES = [{"input": "1 2", "output": "3\n"}, {"input": "20 22\n", "output": "42"}]
SUM = "print(sum(map(int, input().split())))"


@pytest.mark.usefixtures("either")
def test_a_program_passes_by_what_it_prints_on_every_input():
    answers = {
        f"```python\n{SUM}\n```\nIt prints:\n```\n3\n```": None,
        f"import sys\nprint('working', file=sys.stderr)\nif __name__ == '__main__':\n    {SUM}\n    exit()": None,
        f"import threading\nthreading.Thread(target=lambda: {SUM}).start()": None,
        "open(1, 'w').write(str(sum(map(int, open(0).read().split()))))": None,
        "print(3)": "input 2 of 2: printed '3', and not '42'",
        f"{SUM}\n1 / 0": "input 1 of 2: ZeroDivisionError: division by zero",
        "import os\nos._exit(0)": "input 1 of 2: printed '', and not '3'",
        "while True: print('3' * 999)": "input 1 of 2: printed far more than was expected",
    }
    episodes = score([STDIO], list(answers), tests=CASES).episodes
    assert [episode.notes.get("python_tests/failure") for episode in episodes] == list(answers.values())
    assert [episode.reward for episode in episodes] == [1] * 4 + [0] * 4


@pytest.mark.usefixtures("either")
def test_large_input_and_output_pass_and_an_endless_program_does_not():
    text = "1234567 " * 300_000
    assert score([STDIO], ["print(input())"], tests=[{"input": text, "output": text}]).episodes[0].reward == 1
    (endless,) = score([STDIO | {"timeout": 0.5}], ["while True: pass"], tests=CASES).episodes
    assert endless.reward == 0 and "timeout" in endless.notes["python_tests/error"]


@pytest.mark.parametrize(
    "cell",
    [
        [{"stdin": "1\r\n2", "stdout": "3"}],
        {"input": "1\n2", "expected_output": 3},
        {"inputs": [["1", "2"]], "outputs": [["3"]], "fn_name": None},
        json.dumps({"input": ["1\n2"], "output": ["3"]}),
    ],
)
def test_cases_are_read_as_data_sets_hold_them(cell):
    assert read_cases(cell) == [Case("1\n2", "3")]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("assert f(1) == 2", "is neither"),
        ([], "expects no output"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ({"inputs": [[1]], "outputs": [[2]], "fn_name": "f"}, "tests a function"),
    ],
)
@pytest.mark.usefixtures("bare")
def test_cases_that_cannot_be_run_are_refused_before_training(cell, cause):
    with scorer(STDIO) as scoring, pytest.raises(InputError, match=f"train.csv:212.*{cause}"):
        scoring.check([row(tests=cell)])


def test_spacing_and_rounding_do_not_count_but_lines_and_whole_numbers_do():
    assert is_expected(" 1  2 \r\n\n0.33333334\n", "1 2\n0.3333333333")
    assert not any(
        is_expected(printed, "1 1000000000") for printed in ("1\n1000000000", "1 1000000001", "1", "1.0 1e9")
    )
