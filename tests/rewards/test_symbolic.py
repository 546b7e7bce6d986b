import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pawl import threads
from pawl.errors import InputError
from pawl.rewards.final_answer import final_expression
from pawl.rewards.symbolic import is_equal, read_reference
from pawl.types import RewardContext
from tests.rewards.scoring import group, row, scorer


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            r"\frac{1}{2}",
            ["0.5", "1/2", r"So it is $\dfrac{2}{4}$.", r"First 3, then \boxed{\frac12}"],
            ["2", "", "no"],
        ),
        (r"2\sqrt{3}", [r"\sqrt{12}", r"The answer is $\sqrt{12}$."], ["2", "3", "12"]),
        ("x^2 + 2x + 1", ["(x+1)^2", r"\boxed{(1+x)^2}"], ["1", "2", "(x-1)^2"]),
        ("2x", ["x + x"], ["2"]),
        ("sqrt(8)", [r"2\sqrt{2}"], ["8"]),
        ("2**10", ["1024"], ["2", "10", "20"]),
        (r"\{1, 2\}", [r"$\{2, 1\}$"], ["2", r"$\{1, 2, 3\}$"]),
        ("(1, 3]", ["$(1,3]$"], ["$[1,3]$", "3"]),
        (r"\text{Evelyn}", [r"\boxed{\text{Evelyn}}"], [r"\boxed{\text{Carla}}"]),
        (
            1234,
            ["It costs $1,234.", "1,234", "1234.0", "$1234", "617 * 2 = 1234", "1234 eggs", "**1234**"],
            ["234", "-1234"],
        ),
        (1e-05, ["0.00001", "10^{-5}"], ["1", "5"]),
        (0, ["0"], ["1", "nothing"]),
        ("The answer to 3 + 4 is 7, and 7 * 2 is 14.\n#### 14", ["14", "It is 14"], ["7"]),
        (r"We halve $x$ to get $\boxed{\frac{\pi}{2}}$.", [r"\pi/2"], [r"\pi", "x"]),
        (5, [r"\boxed{5}", "x = 5"], [r"\boxed{4} or \boxed{5}", "4, 5, 6"]),
        (7, [r"I got \boxed{5}. That is wrong: \boxed{7}", "#### 7\nFor all 3.", "<answer>7</answer> 3"], ["7 + x"]),
        (2, ["<answer>\n2\n</answer>"], ["<answer>\n2\\sqrt{3}\n</answer>", r"It is 2\sqrt{3} in all.", "It is 2xy."]),
        (70000, [r"\boxed{70\,000}", "70 000", r"\boxed{70,\! 000}"], ["70", "0"]),
        ("1.6e-19", [r"1.6 \times 10^{-19}"], ["0", "3.2e-19", "1.6"]),
        (r"\frac{ab}{c} + xy", [r"\boxed{yx + ba/c}"], ["xy"]),
        ("1, -2", [r"$\boxed{-2} \quad \text{and} \quad \boxed{1}$"], ["1"]),
        (r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}", [r"It is $\begin{pmatrix}1&2\\3&4\end{pmatrix}$."], ["4"]),
    ],
)
def test_equal_expressions_match_however_they_are_written(reference, right, wrong):
    parsed = read_reference(reference)
    assert [answer for answer in right + wrong if is_equal(final_expression(answer), parsed)] == right


def test_an_answer_that_would_never_be_evaluated_scores_0_in_time_and_the_rest_are_scored_on_any_thread():
    def scored():
        def within(seconds, *answers):
            return threads.run(
                asyncio.wait_for(scoring.score(group(answers, answer=2), RewardContext()), seconds)
            ).episodes

        with scorer({"use": "math", "timeout": 2}) as scoring:  # the first and the last have a worker to start
            return *within(None, "2"), *within(10, "<think>7?</think> 4/2", "It is 9^{9^{9^9}}"), *within(None, "2")

    with ThreadPoolExecutor() as pool:
        episodes = pool.submit(scored).result()
    assert [episode.reward for episode in episodes] == [1, 1, 0, 1]
    assert episodes[2].notes == {"math/error": "took longer than its timeout of 2 s"}


@pytest.mark.parametrize(("reference", "complaint"), [("no one knows", "holds no expression"), ([1], "not a number")])
def test_an_unreadable_reference_is_refused_before_training(reference, complaint):
    with pytest.raises(InputError, match=f"train.csv:212 .*{complaint}"):
        scorer("math").check([row(answer=reference)])


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    monkeypatch.delitem(sys.modules, "pawl.rewards.symbolic")
    monkeypatch.delattr("pawl.rewards.symbolic")
    with pytest.raises(InputError, match=r'needs math-verify .* pip install "pawl-rl\[math\]"'):
        scorer("math")
