"""`use: math`, through math-verify. It is given one expression, and never searches a text for it.

Its own time-outs are off. They are signals, which fail outside the main thread and cannot interrupt `9^9^9^9`, so
answers are compared in a worker process.
"""

import functools
import logging
import re
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from pawl.rewards.final_answer import plain, read_number, reference_expression

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its time-outs are off

_LATEX = [LatexExtractionConfig()]
_POWER = re.compile(r"(?<=[\w)]) ?\*\* ?(?=[\w(])(\d+)?")
_SCIENTIFIC = re.compile(r"(?<=\d)[eE]\+?(-?\d+)\Z")
_TINY = 1e-3
"""Below this, six decimal places no longer tell two values apart."""


def read_reference(reference: Any) -> list[Any]:
    """Raises ValueError."""
    if isinstance(reference, bool) or not isinstance(reference, str | int | float):
        raise ValueError("is not a number or a text")
    found = _parsed(reference_expression(str(reference)))
    if not found:
        raise ValueError("holds no expression that math-verify can read")
    return found


def is_equal(expression: str | None, reference: list[Any]) -> bool:
    answer = _parsed(expression)
    return verify(reference, answer, timeout_seconds=None) and not _differ_in_small(reference[0], answer[0])


def warm_up() -> None:
    """The first use builds the parser's tables, which must not count against an answer's time."""
    is_equal(r"\frac{x}{2}", read_reference("x/2"))


@functools.lru_cache(maxsize=1024)
def _parsed(expression: str | None) -> list[Any]:
    if not expression:
        return []
    text = _POWER.sub(lambda power: f"^{{{power[1]}}}" if power[1] else "^", plain(expression))
    text = _SCIENTIFIC.sub(lambda power: rf"\cdot 10^{{{int(power[1])}}}", text)
    text = re.sub(r"\\?\$", "", text).replace("\n", " ")
    found = parse(f"$${text}$$", _LATEX, extraction_mode="first_match", parsing_timeout=None)
    if all(isinstance(item, str) for item in found) and (number := read_number(expression)) is not None:
        return parse(rf"$$\frac{{{number.numerator}}}{{{number.denominator}}}$$", _LATEX, parsing_timeout=None)
    return found


def _differ_in_small(reference: Any, answer: Any) -> bool:
    sides = [getattr(value, "rhs", value) for value in (reference, answer)]
    if not all(getattr(side, "is_number", False) and side.is_real for side in sides):
        return False
    first, second = (side.evalf(30, chop=False) for side in sides)
    size = max(abs(first), abs(second))
    return bool(1e-100 < size < _TINY and abs(first - second) > 1e-4 * size)
