"""`use: math`, through math-verify.

Its own time-outs are off. They are signals, which fail outside the main thread and cannot interrupt `9^9^9^9`, so
answers are compared in a worker process.
"""

import functools
import logging
import re
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its time-outs are off

_LATEX = [LatexExtractionConfig()]
_WORD = r"(?<![\\{A-Za-z])(?!(?:sqrt|sin|cos|tan|log|exp|pi|ln)\b)[A-Za-z]{2,}"
_PROSE = re.compile(rf"{_WORD}[ :]| {_WORD}[A-Za-z]|\n")
_DELIMITED = re.compile(r"(?<!\\)\$|\\\(|\\\[|\\boxed")
_POWER = re.compile(r"(?<=[\w)]) ?\*\* ?(?=[\w(])(\d+)?")
_SCIENTIFIC = re.compile(r"(?<=\d)[eE]\+?(-?\d+)\Z")
_FINAL_LINE = re.compile(r"^#### *(\S.*)\Z", re.MULTILINE)


def reference_expression(reference: Any) -> list[Any]:
    """Raises ValueError."""
    if isinstance(reference, bool) or not isinstance(reference, str | int | float):
        raise ValueError("is not a number or a text")
    if not (found := _expression(str(reference).strip())):
        raise ValueError("holds no expression that math-verify can read")
    return found


def is_equal(answer: str, reference: list[Any]) -> bool:
    return verify(reference, _expression(answer), timeout_seconds=None)


def warm_up() -> None:
    """The first use builds the parser's tables, which must not count against an answer's time."""
    is_equal(r"$\frac{x}{2}$", reference_expression("x/2"))


@functools.lru_cache(maxsize=1024)
def _expression(text: str) -> list[Any]:
    """math-verify finds LaTeX only between delimiters. Left bare, `2\\sqrt{3}` or `2x` would be read as 2."""
    if marked := _FINAL_LINE.search(text):
        text = marked[1]
    is_bare = not (_DELIMITED.search(text) or _PROSE.search(text))
    found = parse(_as_latex(text), _LATEX, parsing_timeout=None) if is_bare else []
    return found or parse(text, parsing_timeout=None)


def _as_latex(text: str) -> str:
    text = _POWER.sub(lambda power: f"^{{{power[1]}}}" if power[1] else "^", text.strip(".*"))
    return "$" + _SCIENTIFIC.sub(lambda power: rf"\cdot 10^{{{int(power[1])}}}", text) + "$"
