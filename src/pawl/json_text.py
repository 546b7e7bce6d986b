"""Finding JSON in what a model wrote."""

import json
import math
import re
from typing import Any

MAX_DEPTH = 100
"""Deeper objects count as invalid, so that nothing which walks a result runs out of stack."""

HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
"""JSON's escapes can spell one, and tokenizers crash on it."""

_OPENING = re.compile(r'\{\s*["}]')
_TOKEN = re.compile(r'\s*("[^"\\\n]*(?:\\.[^"\\\n]*)*"|[{}\[\]:,]|-?\d[\d.eE+-]*|true|false|null)')


def last_json_object(text: str) -> dict[str, Any] | None:
    """The last valid JSON object in `text`, in linear time. The objects inside a cut-off object do not count."""
    found, position = None, 0
    while opening := _OPENING.search(text, position):
        end, retry = _extent(text, opening.start())
        if (parsed := json_object(text[opening.start() : end])) is None:
            position = retry
        else:
            found, position = parsed, end
    return found


def json_object(text: str) -> dict[str, Any] | None:
    """The object that is the whole of `text`."""
    try:
        value = json.loads(text, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and _is_usable(value) else None


def _extent(text: str, start: int) -> tuple[int, int]:
    """Where the JSON-like text at `start` ends, and where to look next if it proves invalid.

    Trying a parser at every brace would take quadratic time. This goes back only as far as the last string.
    """
    brackets: list[str] = []
    end, previous, swallowed = start, ":", None
    while match := _TOKEN.match(text, end):
        token = match[1]
        if token == "{" and previous != ":" and brackets[-1] != "[":
            break  # no value can start here, so a draft was abandoned
        end, previous = match.end(), token
        if token in ("{", "["):
            brackets.append(token)
        elif token in ("}", "]"):
            brackets.pop()
            if not brackets:
                break
        elif token.startswith('"'):
            # After a stray quote, the `{"` of a real object reads as the end of a string.
            swallowed = text.rindex("{", 0, end) if token[:-1].rstrip().endswith("{") else None
    return end, swallowed or end


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not JSON")
    return number


def _is_usable(value: Any, room: int = MAX_DEPTH) -> bool:
    if isinstance(value, str):
        return not HALF_A_CHARACTER.search(value)
    if not isinstance(value, dict | list):
        return True
    children = (*value, *value.values()) if isinstance(value, dict) else value
    return room > 0 and all(_is_usable(child, room - 1) for child in children)
