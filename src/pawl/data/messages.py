"""Conversations in the forms that data sets hold them, made into `{role, content}` messages."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pawl.data.records import require_within_limits
from pawl.episode import Message
from pawl.errors import InputError

MAX_PROMPT_CHARACTERS = 10_000_000
"""About 2.5 million tokens."""

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def as_prompt(value: Any, place: str) -> str | list[Message]:
    """Text stays text, unless it spells out a list of messages, as a table's cell must."""
    if isinstance(value, str):
        if not _STARTS_AS_MESSAGES.match(value):
            return value
        require_short(len(value), place)
        value = _parse(value.strip(), place)
        require_within_limits(value, place)
    if not isinstance(value, list | tuple):
        raise InputError(f"A prompt must be text or a list of messages, not {value!r:.40}.", place)
    return [_message(item, place) for item in value]


def require_short(characters: int, place: str) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        cause = f"This text has {characters:,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}."
        raise InputError(f"{cause} Shorten it or remove the row.", place)


def _parse(text: str, place: str) -> Any:
    for parse in (json.loads, _parse_python):
        with suppress(ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
            return parse(text)
    raise InputError("The prompt starts like a list of messages, but is not valid JSON. Check its quotes.", place)


def _parse_python(text: str) -> Any:
    """pandas writes a list into a cell as Python would, and an array likewise but with line breaks for commas."""
    with warnings.catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval(text.replace("}\n {", "}, {"))))


def _message(item: Any, place: str) -> Message:
    fields: Mapping[str, Any] = item if isinstance(item, Mapping) else {}
    message = {_SHAREGPT_KEYS.get(key, key): value for key, value in fields.items()}
    if "role" not in message or not ("content" in message or "tool_calls" in message):
        raise InputError(f"Each message needs a role and a content, unlike {item!r:.60}.", place)
    role = _ROLES.get(str(message["role"]).strip().lower())
    if role is None:
        raise InputError(f'"{message["role"]}" is not a role. Use system, user, assistant or tool.', place)
    return message | {"role": role, "content": _text(message.get("content"), place)}


def _text(content: Any, place: str) -> str:
    match content:
        case None:
            return ""
        case str(text) | {"text": str(text)}:
            return text
        case [*parts]:
            return "".join(_text(part, place) for part in parts)
    raise InputError(f"A message's content must be text, not {content!r:.60}.", place)
