"""Rows into a JSONL, CSV or Parquet file, a few at a time. The file appears only once it is whole."""

import csv
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from pawl.data.readers import from_extra
from pawl.errors import InputError
from pawl.files import staged_file, user_path
from pawl.text import as_text, whole_characters

Rows = Callable[[], Iterator[Mapping[str, Any]]]
"""Gives the rows from the first. A table needs them more than once, as its header comes before them."""

_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+@\uff1d\uff0b\uff0d\uff20-])")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_PARQUET_BATCH = 4096


def output_path(name: str | Path, overwrite: bool, inputs: Iterable[str | Path | None] = ()) -> Path:
    """Raises InputError now for whatever would stop the file from being written once the work is done."""
    path = user_path(name).absolute()
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise InputError("Name a file that ends in .jsonl, .csv or .parquet.", str(name))
    if any(source and user_path(source).resolve() == path.resolve() for source in inputs):
        raise InputError("Rows are read from this file. Name another for the output.", str(name))
    if path.exists() and not overwrite:
        raise InputError("This file exists. Name a new one, or add --overwrite.", str(name))
    if path.suffix.lower() == ".parquet":
        from_extra("pyarrow.parquet", str(name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write here: {error.strerror}. Name another place.", str(name)) from None
    return path


def write_rows(path: Path, rows: Rows) -> None:
    with staged_file(path) as staged:
        _WRITERS[path.suffix.lower()](staged, rows)


def json_line(row: Mapping[str, Any]) -> str:
    text = json.dumps(row, ensure_ascii=False, default=str)
    for separator in "\x85\u2028\u2029":  # legal in JSON, but many readers split lines on them
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace").decode() + "\n"


def _write_jsonl(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(map(json_line, rows()))


def _write_csv(path: Path, rows: Rows) -> None:
    """Excel needs the byte-order mark to see UTF-8. All is quoted, as an import may split at `;` too."""
    columns = dict.fromkeys(column for row in rows() for column in row)
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows())


def _cell(value: Any) -> str:
    """A spreadsheet takes a cell that starts with an apostrophe for text."""
    text = "" if value is None else as_text(value).replace("\0", "\ufffd")
    return f"'{text}" if _is_formula(text) else text


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def unescaped(cell: str) -> str:
    """The text that a cell of one of these CSV files stands for."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _write_parquet(path: Path, rows: Rows) -> None:
    """A column whose values have no one type is written as text, with JSON for what is not text."""
    import pyarrow
    from pyarrow import parquet

    types: dict[str, Any] = {}
    for batch in _batches(rows):
        for column in dict.fromkeys(column for row in batch for column in row):
            types[column] = _joint_type(types.get(column, pyarrow.null()), [row.get(column) for row in batch])
    for batch in _batches(rows):  # a whole number may be too large for a column that later turned to floats
        for column, kind in types.items():
            types[column] = kind and _if_it_holds(kind, [row.get(column) for row in batch])

    schema = pyarrow.schema({whole_characters(column): kind or pyarrow.string() for column, kind in types.items()})
    with parquet.ParquetWriter(path, schema) as writer:
        for batch in _batches(rows):
            columns = [
                [value if kind or value is None else as_text(value) for value in (row.get(column) for row in batch)]
                for column, kind in types.items()
            ]
            writer.write_batch(pyarrow.record_batch(columns, schema=schema))


def _batches(rows: Rows) -> Iterator[list[Mapping[str, Any]]]:
    rest = rows()
    while batch := list(islice(rest, _PARQUET_BATCH)):
        yield batch


def _joint_type(known: Any, values: list[Any]) -> Any:
    """None if there is none."""
    import pyarrow

    if known is None:
        return None
    try:
        schemas = [pyarrow.schema({"column": kind}) for kind in (known, pyarrow.array(values).type)]
        return pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pyarrow.ArrowException, ValueError, OverflowError):
        return None


def _if_it_holds(kind: Any, values: list[Any]) -> Any:
    import pyarrow

    try:
        pyarrow.array(values, kind)
    except (pyarrow.ArrowException, ValueError, OverflowError):
        return None
    return None if "struct<>" in str(kind) else kind  # Parquet has no object without fields


_WRITERS = {".jsonl": _write_jsonl, ".csv": _write_csv, ".parquet": _write_parquet}
