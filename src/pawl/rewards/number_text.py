"""Finding the final number in what a model, or the author of a worked solution, wrote."""

import re
from fractions import Fraction

_MAX_CHARACTERS = 400
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![A-Za-z\d)%])-)?          # but not the dash of 3-5
    (?<![A-Za-z\d^])(?<!\^\{{)              # nor the 2 of H2O or cm^2
    (?:(?P<whole>\d+)\ (?=\d+/\d))?         # 2 1/2
    (?P<top>{_DECIMAL})(?:\ ?/\ ?(?P<bottom>{_DECIMAL}))?
    """,
    re.VERBOSE,
)
_MARKED = re.compile(r"####([-\d.,/ \t\r]+)$", re.MULTILINE)  # a Markdown heading has words as well
_CURRENCY = re.compile(r"\\?[$€£¥₹]")
_LATEX_SPACE = re.compile(r"\\[,!]")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?[\d.,]+)\}|(\d))(?:\{([\d.,]+)\}|(\d))")
_NOT_PLAIN = re.compile(r"\\sqrt|\\pi|\d\^(?!\{?\\circ)")
_FIGURES = re.compile(r"[\d\s.,'\u2019()%+-]+")
_ONE_NUMBER = re.compile(r"[-+]? ?([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)? ?%?")


def is_ambiguous(cell: str) -> bool:
    """Figures alone, written in some locale's way: `3,5`, `1 234`, or an accountant's `(2)`."""
    text = _plain(cell).strip()
    return bool(_FIGURES.fullmatch(text)) and not _ONE_NUMBER.fullmatch(text)


def final_number(text: str) -> Fraction | None:
    """The number in the last `\\boxed{}`, or else on the last `####` line, or else the last one of all."""
    text = _plain(text)
    if (boxed := _last_box(text)) is not None:
        boxed = boxed.rpartition("=")[2]
        numbers = list(_NUMBER.finditer(boxed))
        # A box that holds a list or a formula gives no number, rather than a lucky part of one.
        return _value(numbers[0]) if len(numbers) == 1 and not _NOT_PLAIN.search(boxed) else None
    marked = _MARKED.findall(text)
    numbers = list(_NUMBER.finditer(marked[-1] if marked else text))
    return _value(numbers[-1]) if numbers else None


def _plain(text: str) -> str:
    text = _LATEX_SPACE.sub("", _CURRENCY.sub("", text)).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text)
    return _LATEX_FRACTION.sub(lambda match: f"{match[1] or match[2]}/{match[3] or match[4]}", text)


def _last_box(text: str) -> str | None:
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer("[{}]", rest if box else ""):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return rest[: brace.start()]
    return None


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _MAX_CHARACTERS:
        return None
    top, bottom = (Fraction((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if bottom == 0:
        return None
    size = int(match["whole"] or 0) + top / bottom
    return -size if match["minus"] else size
