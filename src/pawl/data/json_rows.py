"""JSON and JSONL. Files often have the other one's suffix, so the text decides."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from pawl.data.records import Record, as_record, find_column, too_deep
from pawl.errors import InputError

_GAP = re.compile(r"[\s,\ufeff]*")  # joining files leaves byte-order marks between rows
_FIXES = {  # by the text at which the parser stopped
    r"//|/\*|#": "JSON has no comments. Remove this one.",
    r"['\u2018\u201c\u201d]": 'Put names and text in straight double quotes (").',
    r"True|False|None": "Write true, false and null.",
    r"[\n\t]": "Close the quote, or write a line break in a text as \\n and a tab as \\t.",
    r"\\": "Write a backslash as \\\\.",
}


def read_json(text: str, name: str, columns: Collection[str]) -> list[Record]:
    values = list(_values(text, name))
    if len(values) == 1 and (rows := _rows_inside(values[0][1], columns)) is not None:
        return [as_record(row, f"{name} row {number}") for number, row in enumerate(rows, 1)]
    return [as_record(value, f"{name}:{line}") for line, value in values]


def _rows_inside(document: Any, columns: Collection[str]) -> list[Any] | None:
    """The rows of `[...]` or of a wrapper such as `{"data": [...]}`. None if the document is itself a row."""
    if isinstance(document, dict) and (rows := _from_columns(document)):
        return rows
    if isinstance(document, dict) and not any(find_column(document, column) for column in columns):
        lists = [value for value in document.values() if isinstance(value, list)]
        return lists[0] if len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]) else None
    return document if isinstance(document, list) else None


def _from_columns(document: dict[str, Any]) -> list[dict[str, Any]]:
    """What `DataFrame.to_json` writes unless told otherwise: `{"prompt": {"0": ..., "1": ...}, ...}`."""
    index = next(iter(document.values()), None)
    if not (isinstance(index, dict) and all(map(str.isdecimal, index))):
        return []
    if not all(isinstance(column, dict) and column.keys() == index.keys() for column in document.values()):
        return []
    return [{name: column[row] for name, column in document.items()} for row in index]


def _values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line it starts on."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_constant)
    line, start, end = 1, 0, 0
    while (following := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]  # it always matches
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise InputError(
                f"This is not valid JSON: {where}. {_fix(text, error.pos)}".rstrip(), f"{name}:{line}"
            ) from None
        except ValueError as error:
            raise InputError(str(error), f"{name}:{line}") from None
        except RecursionError:
            raise too_deep(f"{name}:{line}") from None
        yield line, value


def _fix(text: str, position: int) -> str:
    # Python 3.13 stops at the comma, and earlier versions after it.
    if re.match(r",?\s*[\]}]", text[position:]) and text[: position + 1].rstrip("]}").rstrip().endswith(","):
        return "Remove the comma after the last item."
    return next((fix for sign, fix in _FIXES.items() if re.compile(sign).match(text, position)), "")


def _constant(name: str) -> float | None:
    """Python writes a data frame's missing value as NaN, which a template would print as if it were text."""
    return None if name == "NaN" else float(name)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'The key "{key}" appears twice in one object. Keep one.')
    return mapping
