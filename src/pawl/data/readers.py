"""Rows from a file, the Hub or a Python object."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from pawl.data.columnar import columnar_records, read_hub, read_parquet
from pawl.data.json_rows import read_json
from pawl.data.records import Record, as_record, require_within_limits
from pawl.data.tables import HEADER_WITHIN_ROWS, count_named, read_table
from pawl.errors import InputError
from pawl.files import read_text

_WORKBOOK = re.compile(r"(?P<file>.*\.xls[xm])(#(?P<sheet>[^/\\]*))?", re.IGNORECASE | re.DOTALL)


def read_records(
    source: str | Path | Iterable[Any],
    *,
    columns: Collection[str] = ("prompt",),
    name: str = "rows",
    subset: str | None = None,
    split: str = "train",
    revision: str | None = None,
    encoding: str | None = None,
) -> list[Record]:
    """At least one row.

    `columns` are the names that the caller will look for: they tell a table's header from a title above it.
    `name` stands for a Python object in messages, and `encoding` is `data.encoding`. The other arguments choose
    within an `hf://` data set.
    """
    if not isinstance(source, str | Path):
        records = _read_object(source, name)
    elif (name := str(source)).startswith("hf://"):
        records = read_hub(name, subset, split, revision)
    elif "://" in name:
        raise InputError("Rows cannot be read from a URL. Download the file, or use hf://owner/name.", name)
    elif workbook := _WORKBOOK.fullmatch(name):
        from pawl.data.workbooks import read_workbook  # openpyxl is slow to import

        records = read_workbook(Path(workbook["file"]), workbook["sheet"], columns)
    else:
        records = _read_file(Path(source), columns, encoding)
    if not records:
        raise InputError("There are no rows here.", name)
    for record in records:
        require_within_limits(record.values, record.place)
    return records


def _read_file(path: Path, columns: Collection[str], encoding: str | None) -> list[Record]:
    # Notepad saves rows.jsonl as rows.jsonl.txt.
    match Path(re.sub(r"(\.(jsonl?|csv|tsv))\.txt$", r"\1", path.name.lower())).suffix:
        case ".jsonl" | ".ndjson" | ".json":
            return read_json(_unfenced(read_text(path, encoding)), path.name, columns)
        case ".csv" | ".tsv":
            return read_table(_unfenced(read_text(path, encoding)), path.name, columns)
        case ".parquet":
            return read_parquet(path)
        case ".txt":
            return _read_lines(read_text(path, encoding), path.name, columns)
        case ".xls" | ".xlsb" | ".ods" | ".numbers":
            raise InputError("This kind of workbook cannot be read. Save it as .xlsx or CSV.", str(path))
    raise InputError("Name a .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt file, or hf://owner/name.", str(path))


def _read_lines(text: str, name: str, columns: Collection[str]) -> list[Record]:
    """One prompt a line, unless there is a header: Excel saves a sheet with tabs as .txt."""
    lines = text.split("\n")
    headers = [lines[0], *(line for line in lines[:HEADER_WITHIN_ROWS] if "\t" in line)]
    if any(count_named(header.split("\t"), columns) for header in headers):
        return read_table(text, name, columns)
    return [as_record(line.strip(), f"{name}:{number}") for number, line in enumerate(lines, 1) if line.strip()]


def _unfenced(text: str) -> str:
    """Rows copied from a chat come inside a Markdown code block. Line numbers are kept."""
    if not text.startswith("```"):
        return text
    return "\n" + text.partition("\n")[2].rstrip().removesuffix("```")


def _read_object(rows: Any, name: str) -> list[Record]:
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):  # pandas, which has several kinds of null
        return columnar_records(rows.astype(object).where(rows.notna(), None).to_dict("records"), name)
    if hasattr(rows, "features"):  # a datasets.Dataset
        return columnar_records(rows, name)
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"Pass a list of rows, a Dataset or a DataFrame, not {type(rows).__name__}.", name)
    return [as_record(row, f"{name}[{index}]") for index, row in enumerate(rows)]
