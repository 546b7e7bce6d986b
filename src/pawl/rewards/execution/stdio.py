"""`format: stdio`: a row's inputs and expected outputs, in the forms that data sets hold them, and comparing output."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_INPUT = ("input", "inputs", "stdin")
_OUTPUT = ("output", "outputs", "expected_output", "stdout")
_FORMS = 'is neither [{"input": ..., "output": ...}, ...] nor {"inputs": [...], "outputs": [...]}'
_TOLERANCE = 1e-6


@dataclass(frozen=True, slots=True)
class Case:
    input: str
    output: str


def read_cases(cell: Any) -> list[Case]:
    """Raises ValueError."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    entries = cell if isinstance(cell, list | tuple) else [cell]
    if not all(isinstance(entry, Mapping) for entry in entries):
        raise ValueError(_FORMS)
    if any(entry.get("fn_name") or entry.get("testtype", "stdin") != "stdin" for entry in entries):
        raise ValueError("tests a function and not a program. Write its tests as Python, for format: python")
    pairs = [(_first(entry, _INPUT), _first(entry, _OUTPUT)) for entry in entries]
    if isinstance(cell, Mapping) and all(isinstance(side, list | tuple) for side in pairs[0]):
        inputs, outputs = pairs[0]
        if len(inputs) != len(outputs):
            raise ValueError(f"has {len(inputs)} inputs and {len(outputs)} outputs")
        pairs = list(zip(inputs, outputs, strict=True))
    cases = [Case(_text(given), _text(expected)) for given, expected in pairs]
    if not any(case.output.strip() for case in cases):
        raise ValueError("expects no output, so an empty program would pass")
    return cases


def _first(entry: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    for name in names:
        if entry.get(name) is not None:
            return entry[name]
    raise ValueError(_FORMS)


def _text(value: Any) -> str:
    """Some data sets keep a list of lines."""
    if isinstance(value, list | tuple):
        return "\n".join(map(_text, value))
    if not isinstance(value, str | int | float):
        raise ValueError(_FORMS)
    return str(value).replace("\r\n", "\n")


def is_expected(printed: str, expected: str) -> bool:
    """Line by line and word by word. Blank lines do not count, and a decimal need only be close."""
    ours, theirs = ([line.split() for line in text.splitlines() if line.strip()] for text in (printed, expected))
    if list(map(len, ours)) != list(map(len, theirs)):
        return False
    return all(all(map(_is_same_word, *lines)) for lines in zip(ours, theirs, strict=True))


def _is_same_word(printed: str, expected: str) -> bool:
    if printed == expected or "." not in expected:
        return printed == expected
    try:
        return math.isclose(float(printed), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    except ValueError:
        return False
