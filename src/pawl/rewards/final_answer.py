"""The one reader of a final answer. It is given what follows the reasoning.

An answer is marked by `<answer>` tags, a box, `####` or "Answer:", and the last mark counts. A finished text with no
mark ends in its last whole expression.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pawl.rewards.expressions import MAX_CHARACTERS, expressions, word_count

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


class Mark(NamedTuple):
    content: str
    kind: str


def marked_answer(text: str, is_finished: bool = True) -> str | None:
    """None if there is no mark, and empty if the last one was cut off."""
    if (mark := _last_mark(text, is_finished)) is None:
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
    if (mark := _last_mark(text, is_finished)) is None:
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


def _last_mark(text: str, is_finished: bool) -> Mark | None:
    last = None
    for last in _marks(text, is_finished):  # noqa: B007
        pass
    if last and last.kind == "tag":  # the tags may hold a box, say
        return _last_mark(last.content, True) or last
    return last


def _marks(text: str, is_finished: bool) -> Iterator[Mark]:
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
            mark = Mark(", ".join(dict.fromkeys(boxes)) if content else "", "box")
        elif found.lastgroup != "tag":
            if (line := _line(text, found, is_finished)) is None:
                continue
            mark = Mark(line, "line")
        elif "/" in found[0]:
            if has_marked:
                continue
            mark = Mark(text[: found.start()].strip(), "tag")  # the prompt opened it
        else:
            following = next((later for later in candidates[index + 1 :] if later.lastgroup == "tag"), None)
            if following and _CLOSING_TAG.match(following[0]):
                mark, end = Mark(text[found.end() : following.start()].strip(), "tag"), following.end()
            elif following or (has_marked and is_finished):  # it only speaks of the tag
                continue
            else:
                mark, end = Mark(text[found.end() :].strip() if is_finished else "", "tag"), len(text)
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
