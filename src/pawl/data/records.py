"""A row as it was read: its columns, its limits, and conversations in the forms that data sets hold them."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from pawl.errors import InputError, did_you_mean
from pawl.text import MAX_DEPTH, json_object
from pawl.types import Message

MAX_ROW_CHARACTERS = 250_000_000
"""Generous, because the tests of one programming problem can take tens of megabytes."""


@dataclass(frozen=True, slots=True)
class Record:
    values: Mapping[str, Any]
    place: str


def as_record(item: Any, place: str) -> Record:
    """A mapping is a row of columns. Text, or a list of messages, is a row with only a prompt."""
    if isinstance(item, Mapping):
        return Record({str(name): value for name, value in item.items()}, place)
    if isinstance(item, str | list):
        return Record({"prompt": item}, place)
    raise InputError(f'A row must be text or a mapping such as {{"prompt": "..."}}, not {item!r:.40}.', place)


def require_within_limits(value: Any, place: str) -> None:
    """Whatever later walks a row or writes it out can then do so without a check of its own."""

    def size(value: Any, depth: int) -> int:
        if isinstance(value, str):
            return len(value)
        if not isinstance(value, dict | list | tuple):
            return 1
        if depth == MAX_DEPTH:
            raise too_deep(place)
        items = chain(value, value.values()) if isinstance(value, dict) else value
        return sum(size(item, depth + 1) for item in items)

    characters = size(value, 0)
    if characters > MAX_ROW_CHARACTERS:
        raise too_large(f"{characters:,}", place)


def too_large(characters: str, place: str) -> InputError:
    cause = f"This row has {characters} characters, and the limit is {MAX_ROW_CHARACTERS:,}."
    return InputError(f"{cause} Keep large values in files of their own, and put their paths in the row.", place)


def too_deep(place: str) -> InputError:
    return InputError(f"This row nests more than {MAX_DEPTH} levels deep. Flatten it.", place)


@lru_cache(maxsize=4096)  # every row asks about the same few names
def plain_name(column: str) -> str:
    """What is left of a column's name when case and spacing are ignored: `Question Text` is `question_text`."""
    return re.sub(r"[\s_-]+", "_", column.strip().lower())


def find_column(values: Mapping[str, Any], name: str) -> str | None:
    """The column called `name`, or else the one whose name differs only in case and spacing."""
    if name in values:
        return name
    return next((column for column in values if plain_name(str(column)) == plain_name(name)), None)


def column_value(values: Mapping[str, Any], name: str) -> Any:
    """None if there is no such column. Dots lead into a nested one: `reward_model.ground_truth`, `answers.text.0`."""
    return next(_matches(values, name), None)


def has_column(values: Mapping[str, Any], name: str) -> bool:
    return bool(list(islice(_matches(values, name), 1)))


def _matches(holder: Any, name: str) -> Iterator[Any]:
    """A column whose own name has the dots comes first. In a table's cell, an object is JSON text."""
    if isinstance(holder, str):
        holder = json_object(holder)
    if isinstance(holder, list | tuple):
        holder = {str(index): item for index, item in enumerate(holder)}
    if not isinstance(holder, Mapping):
        return
    column = find_column(holder, name)
    if column is not None:
        yield holder[column]
    outer, dot, inner = name.partition(".")
    if dot and (column := find_column(holder, outer)) is not None:
        yield from _matches(holder[column], inner)


def missing_column(user: str, name: str, values: Mapping[str, Any], place: str, fix: str = "") -> InputError:
    spellings = [plain_name(column) if " " in column else column for column in values]  # as a template can write them
    columns = f"Columns: {', '.join(values) or 'none'}.{did_you_mean(name, spellings)}"
    return InputError(f'{user} needs the column "{name}", which this row lacks. {columns} {fix}'.rstrip(), place)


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
