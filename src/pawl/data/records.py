"""A row as it was read, before it has a prompt."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from pawl.errors import InputError, did_you_mean
from pawl.json_text import MAX_DEPTH, json_object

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

    if (characters := size(value, 0)) > MAX_ROW_CHARACTERS:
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
    if (column := find_column(holder, name)) is not None:
        yield holder[column]
    outer, dot, inner = name.partition(".")
    if dot and (column := find_column(holder, outer)) is not None:
        yield from _matches(holder[column], inner)


def missing_column(user: str, name: str, values: Mapping[str, Any], place: str, fix: str = "") -> InputError:
    spellings = [plain_name(column) if " " in column else column for column in values]  # as a template can write them
    columns = f"Columns: {', '.join(values) or 'none'}.{did_you_mean(name, spellings)}"
    return InputError(f'{user} needs the column "{name}", which this row lacks. {columns} {fix}'.rstrip(), place)
