from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.rewards.final_answer import final_expression, marked_answer, read_number, reference_expression


def number(text, is_finished=True):
    return read_number(final_expression(text, is_finished))


MARKED = {
    "<answer>4</answer> after 2 tries": "4",
    "<answer>\nIt is 7 apples.\n</answer>": "7",
    r"<answer>So 2 + 3 gives \boxed{5}, in 1 step</answer>": "5",
    "I use <answer> tags: <answer>4</answer>, as <answer> was asked for in line 1": "4",
    "<answer>3</answer> No. <answer>4</answer>": "4",
    "4</answer> and 5 more": "4",
    "It took 3 steps. <answer>4": "4",
    "So 2 * 617 = <<2*617=1234>>1234\n#### 1,234": "1234",
    "#### 18\nQuestion 2: how many": "18",
    "#### 18 apples\nThat covers all 3 parts.": "18",
    "So it is 18. #### $18.00 \nStep 3 was hard": "18",
    "####\n18\nin 2 steps": "18",
    "Answer: 18. That covers all 3 parts.": "18",
    "**Final Answer:** -2.5\n\nI checked it 3 times.": "-2.5",
    "**Answer**: **12**\n1 more thing": "12",
    "Answer:\n\\[\n\\frac{1}{2}\n\\]\nin 2 steps": "1/2",
    "The final answer is $19$. I hope that all 3 parts are right.": "19",
    "Final Answer: The largest $n$ is 34.": "34",
    r"\boxed{1} no, \boxed{-\frac{3}{4}} after 2 tries": "-3/4",
    "\\boxed{5}\n\n#### Checking step 2\nIt holds for 3 cases.": "5",
    "#### 5\nWait. Answer: 7": "7",
    r"\boxed{5}. I put 1 number in \boxed{}": "5",
    r"\boxed{5}, \boxed{5}": "5",
}
UNMARKED = {
    "3 + 4 = 7.": "7",
    "3 plus 4 is 7": "7",
    "4 hours + 6 hours = 10 hours": "10",
    "250 miles / 5 hours = 50 miles per hour.": "50",
    "#### 1. Add them\nThat makes 9": "9",
    "Answer: We first add 3 and 4 to get 7.\nDoubling gives 14.": "14",
    "She owes -$1,250.50": "-1250.5",
    "It costs $5 for one and $10 for both": "10",
    "It costs 5$ for one, so 10$.": "10",
    "It is \N{MINUS SIGN}4 degrees": "-4",
    "It is \N{EN DASH}4": "-4",
    "It is minus 4": "-4",
    "It is negative $4": "-4",
    "It is -$4$": "-4",
    "It is +4": "4",
    "about .5": "1/2",
    "3/4 of it": "3/4",
    "2 1/2 cups": "5/2",
    "2\N{VULGAR FRACTION ONE HALF} cups": "5/2",
    "6.02e23 atoms": "6.02e23",
    "1.6 \N{MULTIPLICATION SIGN} 10⁻¹⁹ C": "1.6e-19",
    "1.6 x 10^-19": "1.6e-19",
    "It is 1.5 million": "1.5e6",
    "1 000 000": "1e6",
    "40%": "40",
    "12 cm^2 of H2O": "12",
    "12cm": "12",
    "9.8 m/s^2": "9.8",
    "60 km/h": "60",
    "She makes $18/day.": "18",
    "She makes 18 a day": "18",
    "It is 18 (in dollars).": "18",
    "It is 5!": "5",
    "It is **42**.": "42",
    "Total: 42": "42",
    "Total cost = 3 * 14 = $42": "42",
    "25°C": "25",
    "答案是42。": "42",
    "7 people had COVID-19": "7",
    r"So \( x = \frac{1}{4} \).": "1/4",
}
BOXED = {
    r"\$1{,}000": "1000",
    r"70\,000": "70000",
    r"32,\! 349": "32349",
    r"x_1 = 5 \text{ cm}^{2}": "5",
    r"90^\circ": "90",
    r"28\%": "28",
    r"\text{18 dollars}": "18",
    r"\mathbf{18}": "18",
    r"5\text{ million}": "5e6",
    "- 5": "-5",
    r"- \frac{1}{2}": "-1/2",
    r"\frac{-1}{2}": "-1/2",
    r"-\dfrac{-1}{2}": "1/2",
    r"\frac{1}{-2}": "-1/2",
    r"\frac12": "1/2",
    r"-2\frac{1}{2}": "-5/2",
    r"1.6 \times 10^{-19}": "1.6e-19",
    r"10^{-5}": "1e-5",
    r"x \approx 3.14": "3.14",
}
NO_NUMBER = [
    *("x+2", "2x", "2 x", "2xy", "x^2", "2^{10}", r"2\sqrt{3}", r"\sqrt{2}", "sqrt(2)", r"2\pi", "2 pi", "2π", "5k"),
    *("price + 2", "2 + price", "n-1", "3-5", "3 - 5", "1/0", "1:2", "3:30", r"\pm 5", "±5", "--5", "5!", "|5|", "3i"),
    *("1, 2, 3", "1,2,3", "3 or 5", "3 and 5", "3,5", "3,5 kg", "1.234,5", "0,111", "1.2.3", "(2)", "(1, 2)", "3 4"),
    *("x > 5", "x <= 5", r"x \neq 5", "x = 3, y = 5", "2 hours 30 minutes", "3 squared", r"\frac{x}{2}", "5²"),
    *(r"1 - \frac{1}{2}", r"\log 2", "2 thirds", "none", "9" * 50_000),
]


@pytest.mark.parametrize("text", [*MARKED, *UNMARKED])
def test_the_final_number_is_read_as_a_person_would(text):
    assert number(text) == Fraction((MARKED | UNMARKED)[text])


@pytest.mark.parametrize("content", BOXED)
def test_a_box_is_read_whole(content):
    assert number(rf"In 3 steps, $\boxed{{{content}}}$ of 9.") == Fraction(BOXED[content])


@pytest.mark.parametrize("text", NO_NUMBER, ids=lambda text: text[:20])
def test_no_figure_is_taken_out_of_a_formula_or_a_list(text):
    forms = ["{}", r"Not 7. \boxed{{{}}}", "Not 7. <answer>{}</answer>", "Not 7.\n#### {}", "Answer: {}"]
    forms += ["So it is {}."] * (text != "5!")
    assert [form for form in forms if number(form.format(text)) is not None] == []


@pytest.mark.parametrize(
    "text", [r"\boxed{4} or \boxed{5}", "<answer>4 apples, maybe 5</answer>", "7\nAnswer: unknown"]
)
def test_a_mark_that_hedges_or_holds_nothing_gives_nothing(text):
    assert number(text) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("First add 3 and 4 to get 7", None),
        ("#### 7", None),
        ("Answer: 7", None),
        ("<answer>7", None),
        (r"\boxed{7}. Wait, it is \boxed{1", None),
        ("#### 7\nTo check", 7),
        (r"\boxed{7}. To check, 14 / 2", 7),
        ("<answer>7</answer> and 3", 7),
    ],
)
def test_an_unfinished_answer_counts_only_by_a_mark_that_it_finished(text, expected):
    assert number(text, is_finished=False) == expected


def test_a_reference_with_several_figures_must_say_which_is_meant():
    texts = ["5 apples in 2 boxes", "She has 3 and buys 4, making 7.", "She has 3.\nSo 7 are left.", "5 apples"]
    assert list(map(reference_expression, texts)) == [None, "7", "7", "5"]


def test_words_are_read_from_a_mark_too():
    texts = ["Answer: St. Louis\nIt is on the river.", r"\boxed{\text{Paris}}", "Hm.\n#### Paris", "Paris"]
    assert list(map(marked_answer, texts)) == ["St. Louis", "Paris", "Paris", None]


@given(st.integers())
def test_any_integer_is_read_exactly_with_or_without_commas(value):
    assert number(f"Step 1 gives {value}.") == number(f"#### {value:,}") == value


@given(st.lists(st.sampled_from([*"0123,./-e$ #{}^\\()*\n", r"\boxed{", "<answer>", "</answer>", "Answer:", r"\frac"])))
def test_no_text_raises(pieces):
    assert isinstance(number("".join(pieces)), Fraction | None)
