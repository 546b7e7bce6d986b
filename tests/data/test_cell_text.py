from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.styles.numbers import BUILTIN_FORMATS

from pawl.data.workbooks import number_text


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (7, "General", "7"),
        (7.0, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (1e-7, "General", "0.0000001"),
        (1234567890123456789, "General", "1234567890123456789"),
        (7, "000", "007"),
        (1000, "#,##0", "1,000"),
        (2.5, "0.00", "2.50"),
        (0.07, "0%", "7%"),
        (0.125, "0.00%", "12.50%"),
        (1234.5, '"$"#,##0.00_);[Red]("$"#,##0.00)', "$1,234.50"),
        (-5, "#,##0_);(#,##0)", "-5"),
        (1234.5, r"#,##0.00\ [$€-407]", "1,234.50 €"),
        (0, BUILTIN_FORMATS[41], "0"),
        (12, '0" kg"', "12 kg"),
        (7, '"A-"000', "A-007"),
        (12345678, r"000\-00\-0000", "012-34-5678"),
        (5551234567, "(###) ###-####", "(555) 123-4567"),
    ],
)
def test_a_number_reads_as_the_sheet_shows_it(value, number_format, text):
    assert number_text(value, number_format) == (text, True)


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (3.14159, "0.00", "3.14159"),
        (0.125, "0%", "12.5%"),
        (0.5, "# ?/?", "0.5"),
        (12345, "0.00E+00", "12345"),
        (1500000, '0.0,,"M"', "1500000"),
        (5, "[<10]0;00", "5"),
    ],
)
def test_a_format_that_rounds_or_rewrites_a_number_does_not_change_it(value, number_format, text):
    assert number_text(value, number_format) == (text, False)


@given(st.decimals(-(10**9), 10**9, places=4), st.sampled_from(["General", "0", "000", "0.00", "#,##0.0#", "0.00E+00"]))
def test_no_format_loses_a_digit(number, number_format):
    assert Decimal(number_text(float(number), number_format)[0].replace(",", "")) == number


@given(st.floats(allow_nan=False, allow_infinity=False), st.text('0#?,.%;"\\[]$-_* E/'))
def test_any_format_gives_digits(value, number_format):
    assert any(map(str.isdigit, number_text(value, number_format)[0]))
