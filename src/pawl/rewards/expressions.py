"""Finding the mathematical expressions in prose, each of them whole."""

import re
from typing import Any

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
