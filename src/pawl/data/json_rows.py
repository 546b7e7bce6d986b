"""JSON and JSONL. Files often have the other one's suffix, so the text decides."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from pawl.data.records import Record, as_record, find_column
from pawl.errors import InputError

_GAP = re.compile(r"[\s,\ufeff]*")  # joining files leaves byte-order marks between rows


def read_json(text: str, name: str, columns: Collection[str]) -> list[Record]:
    values = list(_values(text, name))
    if len(values) == 1 and (rows := _rows_inside(values[0][1], columns)) is not None:
        return [as_record(row, f"{name} row {number}") for number, row in enumerate(rows, 1)]
    return [as_record(value, f"{name}:{line}") for line, value in values]


def _rows_inside(document: Any, columns: Collection[str]) -> list[Any] | None:
    """The rows of `[...]` or of a wrapper such as `{"data": [...]}`. None if the document is itself a row."""
    if isinstance(document, dict) and not any(find_column(document, column) for column in columns):
        lists = [value for value in document.values() if isinstance(value, list)]
        return lists[0] if len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]) else None
    return document if isinstance(document, list) else None


def _values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line it starts on."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, start, end = 1, 0, 0
    while (following := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]  # it always matches
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise InputError(f"This is not valid JSON: {where}.", f"{name}:{line}") from None
        except ValueError as error:
            raise InputError(str(error), f"{name}:{line}") from None
        except RecursionError:
            raise InputError("This JSON nests too deeply. Flatten it.", f"{name}:{line}") from None
        yield line, value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'The key "{key}" appears twice in one object. Keep one.')
    return mapping
