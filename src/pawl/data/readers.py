"""Rows from a file, the Hub or a Python object. `tables.py` and `workbooks.py` have CSV and Excel."""

import datetime
import importlib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import UUID

from pawl.data.records import Record, as_record, find_column, require_within_limits, too_deep
from pawl.data.tables import HEADER_WITHIN_ROWS, Blocks, count_named, read_table
from pawl.errors import InputError
from pawl.files import text_blocks

_WORKBOOK = re.compile(r"(?P<file>.*\.xls[xm])(#(?P<sheet>[^/\\]*))?", re.IGNORECASE | re.DOTALL)


def read_records(source: str | Path | Iterable[Any], **options: Any) -> list[Record]:
    return list(stream_records(source, **options))


def stream_records(
    source: str | Path | Iterable[Any],
    *,
    columns: Collection[str] = ("prompt",),
    name: str = "rows",
    subset: str | None = None,
    split: str = "train",
    revision: str | None = None,
    encoding: str | None = None,
) -> Iterator[Record]:
    """At least one row. Only a workbook, a JSON document and text that is not UTF-8 are held in memory whole.

    `columns` are the names that the caller will look for: they tell a table's header from a title above it.
    `name` stands for a Python object in messages, and `encoding` is `data.encoding`. The other arguments choose
    within an `hf://` data set.
    """
    records: Iterable[Record]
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
    is_empty = True
    for record in records:
        require_within_limits(record.values, record.place)
        is_empty = False
        yield record
    if is_empty:
        raise InputError("There are no rows here.", name)


def _read_file(path: Path, columns: Collection[str], encoding: str | None) -> Iterator[Record]:
    # Notepad saves rows.jsonl as rows.jsonl.txt.
    match Path(re.sub(r"(\.(jsonl?|csv|tsv))\.txt$", r"\1", path.name.lower())).suffix:
        case ".jsonl" | ".ndjson" | ".json":
            return read_json(_unfenced(text_blocks(path, encoding)), path.name, columns)
        case ".csv" | ".tsv":
            return read_table(_unfenced(text_blocks(path, encoding)), path.name, columns)
        case ".parquet":
            return read_parquet(path)
        case ".txt":
            return _read_lines(text_blocks(path, encoding), path.name, columns)
        case ".xls" | ".xlsb" | ".ods" | ".numbers":
            raise InputError("This kind of workbook cannot be read. Save it as .xlsx or CSV.", str(path))
    raise InputError("Name a .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt file, or hf://owner/name.", str(path))


def _read_lines(blocks: Blocks, name: str, columns: Collection[str]) -> Iterator[Record]:
    """One prompt a line, unless there is a header: Excel saves a sheet with tabs as .txt."""
    first, *others = next(blocks(), "").split("\n", HEADER_WITHIN_ROWS)[:HEADER_WITHIN_ROWS]
    if any(count_named(header.split("\t"), columns) for header in (first, *(line for line in others if "\t" in line))):
        return read_table(blocks, name, columns)
    lines = (line.strip() for block in blocks() for line in block.removesuffix("\n").split("\n"))
    return (as_record(line, f"{name}:{number}") for number, line in enumerate(lines, 1) if line)


def _unfenced(blocks: Blocks) -> Blocks:
    """Rows copied from a chat come inside a Markdown code block. Line numbers are kept."""
    if not next(blocks(), "").startswith("```"):
        return blocks
    text = "\n" + "".join(blocks()).partition("\n")[2].rstrip().removesuffix("```")
    return lambda: iter([text])


def _read_object(rows: Any, name: str) -> Iterator[Record]:
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):  # pandas, which has several kinds of null
        return columnar_records(rows.astype(object).where(rows.notna(), None).to_dict("records"), name)
    if hasattr(rows, "features"):  # a datasets.Dataset
        return columnar_records(rows, name)
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"Pass a list of rows, a Dataset or a DataFrame, not {type(rows).__name__}.", name)
    return (as_record(row, f"{name}[{index}]") for index, row in enumerate(rows))


_GAP = re.compile(r"[\s,\ufeff]*")  # joining files leaves byte-order marks between rows
_FIXES = {  # by the text at which the parser stopped
    r"//|/\*|#": "JSON has no comments. Remove this one.",
    r"['\u2018\u201c\u201d]": 'Put names and text in straight double quotes (").',
    r"True|False|None": "Write true, false and null.",
    r"[\n\t]": "Close the quote, or write a line break in a text as \\n and a tab as \\t.",
    r"\\": "Write a backslash as \\\\.",
}


def read_json(blocks: Blocks, name: str, columns: Collection[str]) -> Iterator[Record]:
    """JSON or JSONL. Files often have the other one's suffix, so the text decides."""
    values = _values(blocks(), name)
    first = list(islice(values, 2))
    if len(first) == 1 and (rows := _rows_inside(first[0][1], columns)) is not None:
        return (as_record(row, f"{name} row {number}") for number, row in enumerate(rows, 1))
    return (as_record(value, f"{name}:{line}") for line, value in chain(first, values))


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


def _values(blocks: Iterator[str], name: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line it starts on."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_constant)
    first_line = 1
    for text in blocks:
        line, start, end = first_line, 0, 0
        while (following := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]  # it always matches
            line, start = line + text.count("\n", start, following), following
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                if error.pos == len(text) and (more := _further(blocks, len(text) - start)):
                    kept = text.rfind("\n", 0, start) + 1  # the value goes on past this block
                    text, first_line, start, end = text[kept:] + more, line, start - kept, start - kept
                    continue
                where = f"{error.msg.removesuffix(' at')} at line {first_line + error.lineno - 1}, column {error.colno}"
                raise InputError(
                    f"This is not valid JSON: {where}. {_fix(text, error.pos)}".rstrip(), f"{name}:{line}"
                ) from None
            except ValueError as error:
                raise InputError(str(error), f"{name}:{line}") from None
            except RecursionError:
                raise too_deep(f"{name}:{line}") from None
            yield line, value
        first_line += text.count("\n")


def _further(blocks: Iterator[str], known: int) -> str:
    """Several times as much text again, so that a long document is not parsed anew for each block."""
    parts, length = [], 0
    while length < 8 * known and (block := next(blocks, "")):
        parts.append(block)
        length += len(block)
    return "".join(parts)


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


def read_parquet(path: Path) -> Iterator[Record]:
    parquet = from_extra("pyarrow.parquet", str(path))

    def rows() -> Iterator[Any]:
        try:
            _refuse_a_bomb(path)
            with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                for batch in file.iter_batches(batch_size=1024):
                    yield from batch.to_pylist()
        except (OSError, ValueError, OverflowError, NotImplementedError) as error:
            raise InputError(f"This cannot be read as a Parquet file: {error}", str(path)) from None

    return columnar_records(rows(), path.name)


def read_hub(source: str, subset: str | None, split: str, revision: str | None) -> Iterator[Record]:
    datasets = from_extra("datasets", source)
    name = source.removeprefix("hf://").removeprefix("datasets/")
    try:
        rows = datasets.load_dataset(name, subset, split=split, revision=revision)
    except Exception as error:  # the library has no common base for network, access and format errors
        fix = "Check the name, data.subset, data.split and data.eval_split; a private data set needs HF_TOKEN."
        raise InputError(f"The data set cannot be loaded: {str(error).rstrip('.')}. {fix}", source) from None
    try:
        yield from columnar_records(rows, f"{source} {split}")
    except ImportError:  # an image or a sound is decoded as its row is read
        raise InputError("A column holds media, which is not text or a number. Remove it.", source) from None


def columnar_records(rows: Iterable[Any], name: str) -> Iterator[Record]:
    """Parquet, Hub data sets and data frames give every row every field. The nulls are removed, at every depth."""
    places = ((row, f"{name} row {number}") for number, row in enumerate(rows, 1))
    return (as_record(_plain(row, place), place) for row, place in places)


def _plain(value: Any, place: str) -> Any:
    """`value` made only of what JSON can hold."""
    if hasattr(value, "tolist"):  # numpy
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {name: _plain(item, place) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item, place) for item in value]
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal | UUID):
        return str(value)
    raise InputError(f"A column holds {type(value).__name__}, which is not text or a number. Remove it.", place)


def from_extra(module: str, place: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError("This format needs an extra: pip install 'pawl-rl[datasets]'", place) from None


MAX_PACKING = 200
MAX_TIGHTLY_PACKED_BYTES = 1_000_000_000
"""A file may unpack to this much, or to MAX_PACKING times its size if that is more."""
BYTES_PER_VALUE = 100
"""About what Python needs for a value and its place in a row, whatever it holds."""


def _refuse_a_bomb(path: Path) -> None:
    """A small Parquet file can repeat a value a billion times, so it is measured before it is unpacked."""
    limit = max(MAX_TIGHTLY_PACKED_BYTES, MAX_PACKING * path.stat().st_size)
    if any(size > limit for size in _sizes(path)):
        cause = f"This unpacks to over {limit:,} bytes, and to over {MAX_PACKING} times its size."
        raise InputError(f"{cause} Move text that every row repeats into a template, or save it as JSONL.", str(path))


def _sizes(path: Path) -> Iterator[int]:
    """Lower bounds on the unpacked size: first what the file states, then what has been counted so far."""
    from pyarrow import parquet

    metadata = parquet.read_metadata(path)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    size = BYTES_PER_VALUE * max(metadata.num_rows, sum(chunk.num_values for chunk in chunks))
    yield size + sum(chunk.total_uncompressed_size for chunk in chunks)

    # What it states counts a repeated text once. Read as a dictionary, that can be measured without being copied.
    texts = {chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"}
    deltas = {chunk.path_in_schema for chunk in chunks if any("DELTA" in name for name in chunk.encodings)}
    with parquet.ParquetFile(path, read_dictionary=list(texts - deltas)) as file:
        for index in range(len(groups)):
            for batch in file.iter_batches(batch_size=1024, row_groups=[index]):
                size += sum(map(_bytes_in, batch.columns))
                yield size


def _bytes_in(array: Any) -> int:
    import pyarrow
    from pyarrow import compute

    if isinstance(array, pyarrow.StructArray):
        return sum(map(_bytes_in, array.flatten()))
    if isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray | pyarrow.FixedSizeListArray):
        return _bytes_in(array.values)
    if isinstance(array, pyarrow.DictionaryArray):
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    return array.nbytes
