"""An expression as one number: all of it, a unit aside, or nothing."""

import re
from fractions import Fraction

from pawl.rewards.expressions import expressions, plain

_MAX_CHARACTERS = 400
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_LETTER_UNIT = r"(?:[µΩmgsL]|(?<= )[hlCFKJNVW])"
"""Not `x`, `n` or `i`, and not the `k` or `M` that multiplies."""
_NUMBER = re.compile(
    rf"""(?P<sign>[-+])?\ *
    (?:(?P<whole>\d+)\ +(?=\d+\ ?/\ ?\d))?
    (?:(?P<top>{_DECIMAL})(?:\ ?/\ ?(?P<bottom>-?{_DECIMAL}))?)?
    (?:(?(top)\ *[*x\xd7\xb7]\ *)10\^[{{(]?(?P<exponent>[-+]?\d{{1,3}})[}})]?)?
    \ *(?:% | °\ ?[CF]? | {_LETTER_UNIT}(?:\^?[23²³]|\^\{{[23]\}})?(?:/[a-z](?:\^?[2²]|\^\{{2\}})?)?)?""",
    re.VERBOSE,
)
_TEXT = re.compile(r"\\(?:text|math|mbox)[a-z]*\s*\{([^{}]*)\}")
_FRACTION = re.compile(r"(-? *)\\[cdt]?frac *(?:\{ *(-?)([\d.,]+) *\}|(\d)) *(?:\{ *(-?[\d.,]+) *\}|(\d))")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SPELLINGS = {
    r"\^\{?\\circ\}?|\\degree": "°",
    r"\\times|\\cdot": "*",
    r"\\approx|\u2248": "=",
    r"\\%": "%",
    r"\\?[$€£¥₹¢]|\\left|\\right|\\displaystyle": "",
    r"\\[,!; ]|\\q?quad|~": " ",
    "½": " 1/2",
    "¼": " 1/4",
    "¾": " 3/4",
}


def read_number(expression: str | None) -> Fraction | None:
    """Of an equation, its last side. None for a formula, a list, or figures in some locale's way, such as `3,5`."""
    if expression is None:
        return None
    if len(found := expressions(_without_markup(plain(expression)))) != 1:
        return None
    *earlier, last = re.split(r"(?<![<>!])=", found[0])
    if len(last) > _MAX_CHARACTERS or any(", " in side for side in earlier[1:]):
        return None
    number = _NUMBER.fullmatch(last.strip())
    if number is None or not (number["top"] or number["exponent"]):
        return None
    top, bottom = (Fraction((number[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if bottom == 0:
        return None
    size = (int(number["whole"] or 0) + top / bottom) * Fraction(10) ** int(number["exponent"] or 0)
    return -size if number["sign"] == "-" else size


def _without_markup(text: str) -> str:
    for pattern, spelling in _SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    text = re.sub(r"(?<=10)[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda power: "^" + power[0].translate(_SUPERSCRIPTS), text)
    text = _TEXT.sub(lambda found: f" {found[1].strip()}", text)
    return re.sub(" +", " ", _FRACTION.sub(_as_quotient, text))


def _as_quotient(fraction: re.Match[str]) -> str:
    signs = (fraction[1] + (fraction[2] or "")).count("-")
    before = fraction.string[: fraction.start()].rstrip()
    sign = "-" if signs == 1 else "+" if signs and before else ""
    return f" {sign}{fraction[3] or fraction[4]}/{fraction[5] or fraction[6]}"
