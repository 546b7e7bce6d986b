"""Which rewards apply to a row."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pawl.config.scoring import Scalar, When
from pawl.data.records import column_value


def applies(when: When, values: Mapping[str, Any]) -> bool:
    return all(
        any(_matches(column_value(values, column), choice) for choice in _choices(wanted))
        for column, wanted in when.items()
    )


def overlaps(whens: Sequence[When]) -> Iterator[list[int]]:
    """Sets of rewards, by index, that can apply to one row. Whatever applies to any row is within one of them."""
    candidates: dict[str, dict[Scalar, None]] = {}
    for when in whens:
        for column, wanted in when.items():
            candidates.setdefault(column, {}).update(dict.fromkeys(_choices(wanted)))
    for values in itertools.product(*candidates.values()):
        row = dict(zip(candidates, values, strict=True))
        yield [index for index, when in enumerate(whens) if applies(when, row)]


def _choices(wanted: Scalar | list[Scalar]) -> list[Scalar]:
    return wanted if isinstance(wanted, list) else [wanted]


def _matches(value: Any, wanted: Scalar) -> bool:
    if isinstance(value, str) and not isinstance(wanted, str):
        return bool(_typed(value) == wanted)
    if isinstance(value, int | float) and isinstance(wanted, str):
        return str(value).lower() == wanted.lower()
    return bool(value == wanted)


def _typed(cell: str) -> Scalar:
    """What a CSV cell, which is always text, would have been in YAML."""
    for number in (int, float):
        try:
            return number(cell)
        except ValueError:
            continue
    return {"true": True, "false": False, "": None}.get(cell.strip().lower(), cell)
