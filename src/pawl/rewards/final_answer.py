"""The one reader of a final answer. It is given what follows the reasoning.

An answer is marked by `<answer>` tags, a box, `####` or "Answer:", and the last mark counts. A finished text with no
mark ends in its last whole expression. As a number, all of that is read, a unit aside, or nothing.
"""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

_MARK = re.compile(
    r"""(?P<tag></?(?:final_)?answer>)
      | (?P<box>\\(?:boxed|fbox)\s*\{)
      | (?P<hashes>(?<!\#)\#{4}(?!\#))
      | (?P<label>\banswer\**[ ]?[:\uff1a](?:\*\*)? | \bfinal[ ]answer[ ]is\b\**:?(?:\*\*(?=\s))?)""",
    re.IGNORECASE | re.VERBOSE,
)
_CLOSING_TAG = re.compile(r"</(?:final_)?answer>", re.IGNORECASE)
_BRACE = re.compile(r"\\.|[{}]")
_LINE = re.compile(r"\s*(\$\$.{0,2000}?\$\$|\\\[.{0,2000}?\\\]|[^\n]*)", re.DOTALL)
_HEADING = re.compile(r"\**(\d+[.)] +\**)?[^\W\d]{2}")
_FILLER = r"(?:[\s$]|\\[()\[\], ]|\\q?quad|\\text\{|\})*+"
_BETWEEN_BOXES = re.compile(rf"{_FILLER}(?:[,;]{_FILLER}(?:and|or)?|and|or){_FILLER}(?:\w[\w{{}}]{{0,5}} ?= ?)?")
"""Boxes with no more than this between them are one list."""
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z][a-z ])")
_WRAPPED = re.compile(r"\*\*(.+)\*\*|\\(?:text|textbf|mathrm)\{([^{}]+)\}", re.DOTALL)
_MOST_MARKS = 200
"""Only so many are looked at, from the end, which keeps reading linear in a text of nothing but marks."""


class AnswerMark(NamedTuple):
    content: str
    kind: str


def marked_answer(text: str, is_finished: bool = True) -> str | None:
    """None if there is no mark, and empty if the last one was cut off."""
    mark = _last_mark(text, is_finished)
    if mark is None:
        return None
    wrapped = _WRAPPED.fullmatch(mark.content)
    return (wrapped[1] or wrapped[2]).strip() if wrapped else mark.content


def tagged_answer(text: str) -> str:
    """What is in the `<answer>` tags that end `text`, or else all of it. Code may hold any other mark."""
    before, opening, rest = text.rstrip().rpartition("<answer>")
    is_tagged = opening and rest.endswith("</answer>") and not before.rpartition("\n")[2].strip()
    return rest.removesuffix("</answer>") if is_tagged else text


def final_expression(text: str, is_finished: bool = True) -> str | None:
    """None rather than a part: a mark that holds several expressions has given no answer."""
    mark = _last_mark(text, is_finished)
    if mark is None:
        found = expressions(text)[-1:] if is_finished else []
    elif len(mark.content) > MAX_CHARACTERS:
        found = []
    elif mark.kind == "box":
        found = [mark.content] if mark.content else []
    else:
        found = expressions(mark.content if mark.kind == "tag" else _SENTENCE_END.split(mark.content, 1)[0])
    return found[0] if len(set(found)) == 1 else None


def reference_expression(text: str) -> str | None:
    """Unlike an answer, one sentence with several expressions must end in the one that is meant."""
    found = final_expression(text)
    if found and _last_mark(text, True) is None and len(expressions(text)) > 1:
        is_one_sentence = "\n" not in text.strip() and not _SENTENCE_END.search(text)
        if is_one_sentence and re.search(r"[^\W\d]{2}\W*\Z", text):
            return None
    return found


def _last_mark(text: str, is_finished: bool) -> AnswerMark | None:
    last = None
    for last in _marks(text, is_finished):  # noqa: B007
        pass
    if last and last.kind == "tag":  # the tags may hold a box, say
        return _last_mark(last.content, True) or last
    return last


def _marks(text: str, is_finished: bool) -> Iterator[AnswerMark]:
    """In order. A mark inside tags or a box is part of those."""
    candidates = list(_MARK.finditer(text))[-_MOST_MARKS:]
    end, boxes, has_marked = 0, list[str](), False
    for index, found in enumerate(candidates):
        if found.start() < end:
            continue
        if found.lastgroup == "box":
            boxes = boxes if _BETWEEN_BOXES.fullmatch(text, end, found.start()) else []
            content, end = _box(text, found.end())
            if content == "":  # as in "I put it in \boxed{}"
                continue
            boxes.append(content or "")
            mark = AnswerMark(", ".join(dict.fromkeys(boxes)) if content else "", "box")
        elif found.lastgroup != "tag":
            line = _line(text, found, is_finished)
            if line is None:
                continue
            mark = AnswerMark(line, "line")
        elif "/" in found[0]:
            if has_marked:
                continue
            mark = AnswerMark(text[: found.start()].strip(), "tag")  # the prompt opened it
        else:
            following = next((later for later in candidates[index + 1 :] if later.lastgroup == "tag"), None)
            if following and _CLOSING_TAG.match(following[0]):
                mark, end = AnswerMark(text[found.end() : following.start()].strip(), "tag"), following.end()
            elif following or (has_marked and is_finished):  # it only speaks of the tag
                continue
            else:
                mark, end = AnswerMark(text[found.end() :].strip() if is_finished else "", "tag"), len(text)
        has_marked = True
        yield mark


def _box(text: str, start: int) -> tuple[str | None, int]:
    """Its content and its end. None if it never closes."""
    depth = 1
    for brace in _BRACE.finditer(text, start, start + MAX_CHARACTERS):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()].strip(), brace.end()
    return None, start


def _line(text: str, mark: re.Match[str], is_finished: bool) -> str | None:
    """What follows `####` or "Answer:". None if that is a heading, or the start of a worked solution."""
    line = _LINE.match(text, mark.end())
    assert line is not None
    content = _CLOSING_TAG.split(line[1])[0].strip()
    if not text[line.end() :].strip():
        return content if is_finished or line.end() < len(text) or content != line[1].strip() else ""
    if mark.lastgroup == "hashes":
        return None if _HEADING.match(content) else content
    opens_the_text = not text[: mark.start()].strip("* \n")
    return None if opens_the_text and word_count(_SENTENCE_END.split(content, 1)[0]) > 4 else content


MAX_CHARACTERS = 3000
"""Only the end of a longer text is read, which bounds the time that any text takes."""

_DELIMITED = re.compile(
    r"""\$\$(.{1,2000}?)\$\$ | \\\[(.{1,2000}?)\\\] | \\\(([^\n]{1,2000}?)\\\)
      | \\begin\{(?:align|equation|gather)\*?\}(.{1,2000}?)\\end\{(?:align|equation|gather)\*?\}
      | (\\begin\{[pbv]?matrix\}.{1,2000}?\\end\{[pbv]?matrix\})
      | (?<!\\)\$((?:\\\$|[^$\n]){1,2000}?)(?<!\\)\$(?!\d)""",
    re.DOTALL | re.VERBOSE,
)
_UNITS = "[kcm]m|[km]g|ml|lbs?|oz|ft|in|mi|mph|kph|hrs?|mins?|sec|ms|[ap]m|st|nd|rd|th|[kmgt]b|kwh?|hz|mol"
_FUNCTIONS = "sqrt|sin|cos|tan|log|exp|ln|pi|inf|mod"
_TOKEN = re.compile(
    rf"""(?P<latex>\\(?:text|math|mbox|operatorname|begin|end)[a-z]*\s*\{{[^{{}}]*\}} | \\[A-Za-z]+ | \\.)
      | (?P<function>(?<![A-Za-z])(?:{_FUNCTIONS})(?![A-Za-z]))
      | (?P<number>\d[eE][-+]?\d+ | \d(?!(?i:{_UNITS})\b)[A-Za-z]{{2,3}}(?![A-Za-z]))
      | (?P<word>
            /?(?:[^\W\d_²³¹⁰-⁹]{{2}} | [A-Z]\d+[A-Z] | [^\W\d_\x00-\u2e7f] | (?<!\w)[aAI](?=[ '\u2019][a-z]))
            (?:[^\W\d] | (?<![\u2e80-\uffff])\d(?=\d*[A-Za-z]) | (?<=[A-Z]{{2}})-?\d+ | ['\u2019][a-z] | [-/][A-Za-z])*
            (?:\^\{{?-?\d\}}?)?)
      | (?P<stop>\n | [.?;:](?![\d(]) | (?<![\d)])[:!](?!=)
          | [\u3001\u3002\uff01\uff0c\uff1a\uff1f"`\u2014\u201c\u201d])""",
    re.VERBOSE,
)
_REWRITES: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"<<[^<>\n]*>>", ""),  # GSM8K's calculator notes
        (r"(?<![\w)*])(\*{1,3}|__)(?=\S)([^*\n]+?)(?<=\S)\1(?![\w(])", r"\2"),
        (r"[\u2212\u2010-\u2013\uff0d]", "-"),
        (r"(?<=\d)(\\[,!; ]|[\xa0\u2009\u202f])(?=\d{3}(?!\d))", ""),
        (r"(?<![\d.,] )(?<![\d.,])[1-9]\d{0,2}(?: \d{3}){1,6}(?![\d/]| \d)", lambda number: number[0].replace(" ", "")),
        (r"(?<=\d) ?\{, ?\}|,\\! ?", ","),
        (r"\b(minus|negative) +(?=[\d$\\])", "-"),
        (r"(?<=\d) (plus) (?=\d)", "+"),
        (r"(?<=\d) (times|x) (?=\d)", "*"),
        (r"(?<=\d) (over|divided by|out of) (?=\d)", "/"),
        (r"(?<=\d) squared\b", "^2"),
        (r"(?<=\d) cubed\b", "^3"),
        (r"\b(square root of) +(?=\d)", r"\\sqrt "),
        (r"(?<=\d) ?(percent|per cent|pct)\b", "%"),
        (r"(?<=\d) (halves|thirds?|quarters?|fourths?|fifths?|tenths?|and a half|dozen|factorial)\b(?=\W*\Z| of)", "#"),
        (r"(?<=\d) +thousand\b", "e3"),
        (r"(?<=\d) +million\b", "e6"),
        (r"(?<=\d) +billion\b", "e9"),
        (r"(?<=\d) +trillion\b", "e12"),
    )
]
_JOINING = re.compile(r",? ?(or|and|to)|(hours?|hrs?|minutes?|feet|foot|ft|pounds?|lbs?|dollars?),?( and)?", re.I)
"""Words between two figures that make them one answer: `3 or 5`, `2 hours 30 minutes`."""
_OPERATOR_BEFORE = re.compile(r"[\w)}] ?[+*^\xd7\xf7] ?\Z|[\w)}] ?- ?\Z(?<!\w-)|[{_]\Z")
_OPERATOR_AFTER = re.compile(r"[*^}]|[-+][\w(\\]|\s+[*/+^\xd7\xf7]\s|\s*(?:[<>\u2260\u2264\u2265]|!=)\s*[\d-]")
_PRICE = re.compile(r"[\d.,]+[^\\]*? [A-Za-z]{2}[^\\]*")
_NAME = re.compile(r"[A-Z]+|[A-Za-z](\([a-z]\))?")
_BRACKETS = {"(": ")", "[": "]", "{": "}"}


def plain(text: str) -> str:
    """With one spelling for signs, digit groups, and arithmetic that is written in words."""
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def word_count(text: str) -> int:
    return sum(token.lastgroup == "word" for token in _TOKEN.finditer(text))


def expressions(text: str) -> list[str]:
    """In order. Words and the ends of sentences part them; operators, brackets and the commas of a list do not."""
    if len(text) > MAX_CHARACTERS:
        end = text[-MAX_CHARACTERS:]
        start = re.search(r"\n\n(?=.*\S)", end) or re.search(r" [a-z]{3,} ", end)  # and not inside an expression
        text = end[start.start() :] if start else ""
    text = plain(text).strip()
    found: list[str] = []
    gap = ""
    for piece, is_expression in _pieces(text):
        if not is_expression:
            gap += piece
        elif found and piece.startswith("=") and gap.replace(" ", "").isalpha():  # 4 hours + 6 hours = 10
            found[-1], gap = f"{found[-1]} {piece}", ""
        elif found and (gap.strip(" ") == "," or _JOINING.fullmatch(gap.strip(" "))):
            found[-1], gap = f"{found[-1]}, {piece}", ""
        elif found and not gap.strip(" ") and piece[:1] in "-+*/=" and len(piece) > 1:
            found[-1], gap = f"{found[-1]} {piece}", ""
        else:
            found.append(piece.removeprefix("=").strip())
            gap = ""
    return [one for one in found if not _NAME.fullmatch(one)] or found  # as in "the largest $n$ is 34"


def _pieces(text: str) -> list[tuple[str, bool]]:
    """The whole text, each piece with whether it is an expression."""
    pieces, start, position = [], 0, 0
    while found := _DELIMITED.search(text, position):
        content = found[found.lastindex or 0].strip()
        if found.lastindex == 6 and _PRICE.fullmatch(found[6]):
            position = found.end() - 1
            continue
        before = text[start : found.start()]
        if sign := re.search(r"(?<![\w\n])-\Z", before):
            before, content = before[: sign.start()], f"-{content}"
        pieces += _undelimited(before, is_alone=False)
        pieces.append(((content.replace("&", "") if found.lastindex == 4 else content).rstrip(" .,"), True))
        start = position = found.end()
    return pieces + _undelimited(text[start:], is_alone=not pieces)


def _undelimited(text: str, is_alone: bool) -> list[tuple[str, bool]]:
    breaks = [token for token in _TOKEN.finditer(text) if _is_a_break(token)]
    if is_alone and text and all(token[0] == "." and token.end() == len(text) for token in breaks):
        return [(text.rstrip("."), True)] if text.rstrip(".") else []
    pieces, start = [], 0
    for token in (*breaks, None):
        run = text[start : token.start() if token else len(text)]
        core = _trimmed(run)
        if re.search(r"\d|\\[A-Za-z]|[A-Za-z] ?[-+*/^=] ?[A-Za-z]", core):
            pieces.append((core, True))
        else:
            pieces.append((run, False))
        if token:
            pieces.append((token[0], False))
            start = token.end()
    return pieces


def _is_a_break(token: re.Match[str]) -> bool:
    """In `price + 2` or `\\frac{ab}{c}` a word is a variable."""
    if token.lastgroup != "word":
        return token.lastgroup == "stop"
    text, start = token.string, token.start()
    before = _OPERATOR_BEFORE.search(text[max(0, start - 4) : start])
    is_a_dash = before and "-" in before[0] and len(token[0]) > 2
    return not ((before and not is_a_dash) or _OPERATOR_AFTER.match(text, token.end()))


def _trimmed(run: str) -> str:
    """Less the punctuation of the sentence around it, and a bracket that belongs to that."""
    run = re.sub(r"\A\s*\| |\s\|\s*\Z", "", run)  # a table's borders
    run = run.strip(" \t,!'")
    for opening, closing in _BRACKETS.items():
        if run.endswith(opening):
            run = run[:-1].rstrip(" ,")
        if run.startswith(closing):
            run = run[1:].lstrip(" ,")
    opened = sum(map(run.count, "([")) - sum(map(run.count, ")]"))
    if opened > 0 and run[:1] in "([":
        return run[1:].strip()
    if opened > 0 and (aside := re.search(r" \([^()]*\Z", run)):
        return f"{run[: aside.start()]}, {aside[0][2:]}"
    return run[:-1].strip() if opened < 0 and run[-1:] in ")]" else run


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
    found = expressions(_without_markup(plain(expression)))
    if len(found) != 1:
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
