from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.rewards.number_text import final_number


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3 + 4 = 7.", "7"),
        ("So 2 * 617 = <<2*617=1234>>1234\n#### 1,234", "1234"),
        ("#### 18\nQuestion 2: how many", "18"),
        ("#### 1. Add them\nThat makes 9", "9"),
        ("She owes -$1,250.50", "-1250.5"),
        ("It is \N{MINUS SIGN}4 degrees", "-4"),
        ("pages 3-5", "5"),
        ("1,2,3", "3"),
        ("about .5", "1/2"),
        ("3/4 of it", "3/4"),
        ("2 1/2 cups", "5/2"),
        ("6.02e23 atoms", "6.02e23"),
        ("40%", "40"),
        ("12 cm^2 of H2O", "12"),
        ("答案是42。", "42"),
        (r"\boxed{1} no, \boxed{-\frac{3}{4}} after 2 tries", "-3/4"),
        (r"\boxed{\$1{,}000}", "1000"),
        (r"\boxed{x_1 = 5 \text{ cm}^{2}}", "5"),
        (r"\boxed{90^\circ}", "90"),
    ],
)
def test_the_final_number_is_read_as_a_person_would(text, expected):
    assert final_number(text) == Fraction(expected)


@pytest.mark.parametrize(
    "text",
    ["none", "1/0", r"\boxed{1, 2, 3}", r"\boxed{2^{10}}", r"\boxed{\sqrt{2}}", pytest.param("9" * 50_000, id="huge")],
)
def test_text_without_one_plain_number_gives_none(text):
    assert final_number(text) is None


@given(st.integers())
def test_any_integer_is_read_exactly_with_or_without_commas(number):
    assert final_number(f"Step 1 gives {number}.") == final_number(f"#### {number:,}") == number


@given(st.text("0123456789,./-e$ #{}^\\"))
def test_no_text_raises(text):
    assert isinstance(final_number(text), Fraction | None)
