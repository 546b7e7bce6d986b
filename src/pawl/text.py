"""Text from users and models: making it fit to pass on or to print, and finding its reasoning and its JSON."""

import json
import math
import re
from typing import Any


def whole_characters(text: str) -> str:
    """JSON can spell half of a character, which no tokenizer takes. It becomes `?`."""
    return text.encode(errors="replace").decode()


def abridged(text: str, length: int) -> str:
    """Its start and its end, and how much lay between."""
    excess = len(text) - length
    if excess <= 0:
        return text
    return f"{text[: length // 2]}\n[{excess:,} characters are left out here]\n{text[length // 2 + excess :]}"


REASONING_TAG = re.compile(
    r"[<\[]/?(\w+:)?(think|thinking|thought|reasoning)[>\]]|<\|(START|END)_THINKING\|>", re.IGNORECASE
)
CHANNEL_TAG = re.compile(r"<\|channel\|?>|<channel\|>")
"""Gemma 4 writes `<|channel>thought ... <channel|>`, and gpt-oss `<|channel|>analysis<|message|> ...`."""
HARMONY_TOKENS = ("<|channel|>", "<|constrain|>", "<|message|>", "<|start|>", "<|end|>")
"""Those that gpt-oss writes inside one turn."""

REASONING_OPENING = re.compile(
    r"[<\[](?:\w+:)?(?:think|thinking|thought|reasoning)[>\]]|<\|START_THINKING\|>|<\|channel>"
    r"|<\|channel\|>(?:analysis<\|message\|>|\Z)",
    re.IGNORECASE,
)
_FINAL_CHANNEL = re.compile(r"<\|channel\|>\s*final\b[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>")


def reasoning_closing(opening: str) -> str:
    """What ends the block that `opening` begins, so that the answer can follow."""
    if opening.startswith("<|channel|>"):
        return "<|end|><|start|>assistant<|channel|>final<|message|>"
    if opening == "<|channel>":
        return "<channel|>"
    return opening.replace("START", "END") if opening.startswith("<|") else f"{opening[0]}/{opening[1:]}"


def after_reasoning(message: str) -> str | None:
    """What follows the reasoning, or None if that never ends."""
    text, is_unclosed = _past_reasoning(message)
    return None if is_unclosed else text


def spoken(message: str) -> str:
    """What a message says to others: all but its reasoning."""
    return _past_reasoning(message)[0].strip()


def _past_reasoning(message: str) -> tuple[str, bool]:
    if "<|channel|>" in message:
        *earlier, last = _FINAL_CHANNEL.split(message)
        return (re.split(r"<\|(?:end|return|start|channel)\|>", last)[0], False) if earlier else ("", True)
    # Any other tag has to open the message, so that `[thought]` in the middle of an answer hides nothing.
    first = REASONING_OPENING.match(message.lstrip())
    for opening in dict.fromkeys([first[0] if first else "<think>", "<think>", "<|channel>"]):
        message, unclosed, _ = message.rpartition(reasoning_closing(opening))[2].partition(opening)
        if unclosed:
            return message, True
    return message, False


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
        parsed = json_object(text[opening.start() : end])
        if parsed is None:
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
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not JSON")
    return number


def _is_usable(value: Any, room: int = MAX_DEPTH) -> bool:
    if isinstance(value, str):
        return not HALF_A_CHARACTER.search(value)
    if not isinstance(value, dict | list):
        return True
    children = (*value, *value.values()) if isinstance(value, dict) else value
    return room > 0 and all(_is_usable(child, room - 1) for child in children)


_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def printable(text: str) -> str:
    """Text from a row or a model cannot move the cursor, recolour the terminal or reverse what follows."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def excerpt(text: str, length: int = 80, *, ending: bool = False) -> str:
    """One line of `text`: its start, or its `ending`."""
    line = " ".join(text.split())
    if len(line) <= length:
        return line
    return "..." + line[3 - length :] if ending else line[: length - 3] + "..."


def shared_ends(first: str, second: str) -> tuple[int, int]:
    """How many characters two texts have in common at their start, and after that at their end."""

    def shared(one: str, other: str) -> int:
        differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
        return next(differing, min(len(one), len(other)))

    start = shared(first, second)
    return start, shared(first[start:][::-1], second[start:][::-1])


def contrasted(first: str, second: str, length: int = 80) -> tuple[str, str]:
    """One line of each text, from the same place, with the first difference in view."""
    one, other = (" ".join(text.split()) for text in (first, second))
    if one == other and first != second:  # they differ only in white space, so that is spelled out
        one, other = (json.dumps(text, ensure_ascii=False) for text in (first, second))
    start = shared_ends(one, other)[0]
    if start > length // 2 and max(len(one), len(other)) > length:
        one, other = ("..." + line[start - length // 4 :] for line in (one, other))
    one, other = (line if len(line) <= length else line[: length - 3] + "..." for line in (one, other))
    return one, other


def as_text(value: Any) -> str:
    """Anything else as JSON. Half of a character, which no tokenizer takes, becomes `?`."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return whole_characters(text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
