"""Telling the user that a row lacks what a reward needs."""

import math
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

from pawl.data.records import column_value, has_column
from pawl.episode import Row
from pawl.errors import InputError, did_you_mean


def require_column(row: Row, column: str, reward: str, fix: str = "") -> None:
    value = column_value(row.values, column)
    is_blank = isinstance(value, str) and not value.strip()
    if value is None or is_blank or (isinstance(value, float) and math.isnan(value)):
        problem = (
            "empty here." if has_column(row.values, column) else f"missing here.{did_you_mean(column, row.values)}"
        )
        raise InputError(
            f'reward "{reward}" needs the column "{column}", which is {problem} Columns: {", ".join(row.values)}.{fix}',
            row.place,
        )


def check_references(rows: Sequence[Row], column: str, reward: str, parse: Callable[[Any], object]) -> None:
    """`parse` raises ValueError, with the rest of a sentence about the value."""
    for row in rows:
        require_column(row, column, reward)
        try:
            parse(column_value(row.values, column))
        except ValueError as error:
            shown = reprlib.repr(column_value(row.values, column))
            raise InputError(
                f'reward "{reward}" cannot use the column "{column}": {shown} {error}.', row.place
            ) from None
