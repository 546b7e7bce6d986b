"""CSV and TSV, as spreadsheets and people write them. Cells stay text, so 007 stays 007."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from pawl.data.records import MAX_ROW_CHARACTERS, Record, plain_name, too_large
from pawl.errors import InputError

log = logging.getLogger(__name__)

Blocks = Callable[[], Iterator[str]]
"""Gives a text from its start, in blocks of whole lines."""
Rows = Iterator[tuple[int, list[str]]]
"""Each row's line, and its cells."""

HEADER_WITHIN_ROWS = 20
MAX_EMPTY_GRID = 1_000_000
MAX_CELLS_PER_WRITTEN = 100
"""Each row gets every column, so a long header over short rows would fill the memory from a small file."""

_DECIMAL_COMMA = re.compile(r"[-+]?\d[\d. \xa0\u202f]{0,20},\d+|[-+]?[1-9]\d{0,2}(\.\d{3})+")

csv.field_size_limit(2**31 - 1)  # the default, 131,072 characters, is less than a long prompt


def read_table(blocks: Blocks, name: str, columns: Collection[str]) -> Iterator[Record]:
    """The header is the early row that names the most of `columns`; the delimiter is the one that shows them."""
    delimiter, header_line, header = _find_header(next(blocks(), ""), name, columns)
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])  # typed as `a, b, c`
    dialect = {"delimiter": delimiter, "skipinitialspace": spaced, "strict": True}
    if delimiter == "\t":
        try:
            deque(_rows(blocks(), name, **dialect), maxlen=0)
        except InputError:
            dialect["quoting"] = csv.QUOTE_NONE  # many TSV writers never quote

    rows = _from_the_header(_rows(blocks(), name, **dialect), header_line, name)
    if delimiter == ";":  # which spreadsheets choose where the comma is the decimal mark
        rows = _warning_of_decimal_commas(rows, name)
    return table_records(_refusing_shifted_rows(rows, name), name)


def _from_the_header(rows: Rows, header_line: int, name: str) -> Rows:
    has_title = False
    for line, cells in rows:
        if line >= header_line:
            if has_title:
                log.warning("%s: the header is on line %d, so the lines above it were skipped.", name, header_line)
            yield line, cells
            break
        has_title |= not cells[0].startswith("sep=")
    yield from rows


def count_named(cells: Iterable[str], columns: Collection[str]) -> int:
    """How many of `columns` these cells would name, if they were the header."""
    return len(set(map(plain_name, columns)) & {plain_name(cell.strip(' "')) for cell in cells})


def _find_header(text: str, name: str, columns: Collection[str]) -> tuple[str, int, list[str]]:
    def likelihood(candidate: tuple[str, int, list[str]]) -> tuple[int, ...]:
        _, line, cells = candidate
        return count_named(cells, columns), -line, len(cells)

    candidates = (
        (delimiter, line, cells)
        for delimiter in ("\t,;|" if name.lower().endswith((".tsv", ".txt")) else ",\t;|")  # the first wins a tie
        for line, cells in islice(_rows([text[:100_000]], name, delimiter=delimiter), HEADER_WITHIN_ROWS)
        if not cells[0].startswith("sep=")  # Excel's note of the delimiter
    )
    return max(candidates, key=likelihood, default=(",", 1, []))


def _rows(blocks: Iterable[str], name: str, **dialect: Any) -> Rows:
    """The rows that are not blank, each with the line it starts on."""
    line, row_length = 1, 0

    def lines() -> Iterator[str]:
        """The reader takes four bytes for each character of a row, so it never sees one that is past the limit."""
        nonlocal row_length
        for text in blocks:
            position = 0
            while position < len(text):
                start, position = position, text.find("\n", position) + 1 or len(text)
                row_length += position - start
                if row_length > MAX_ROW_CHARACTERS:
                    raise too_large(f"{row_length:,} or more", f"{name}:{line}")
                yield text[start:position]

    reader = csv.reader(lines(), **dialect)
    try:
        for cells in reader:
            row_length = 0
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        cause = 'A quoted cell does not end properly. Close its quote, and write a quote inside it as "".'
        raise InputError(cause, f"{name}:{line}") from None


def _refusing_shifted_rows(rows: Rows, name: str) -> Rows:
    """Where rows may end in a blank cell, one cell too many can be `1,250` unquoted, and not just a stray delimiter."""
    header_line = width = first_too_long = 0
    may_end_blank = False
    for line, cells in rows:
        if not width:
            header_line, width = line, len(cells)
        elif len(cells) > width:
            first_too_long = first_too_long or line
        elif len(cells) == width and not cells[-1].strip():
            may_end_blank = True
        if first_too_long and may_end_blank:
            raise _too_many_cells(width, header_line, f"{name}:{first_too_long}")
        yield line, cells


def _too_many_cells(width: int, header_line: int, place: str) -> InputError:
    cause = f"This row has more cells than the {width} of the header on line {header_line}."
    return InputError(f"{cause} Quote text that holds the delimiter, or name the column.", place)


def _warning_of_decimal_commas(rows: Rows, name: str) -> Rows:
    """1,234 may be a fraction, a thousand or a list of two, so the text is not changed."""
    for line, cells in rows:
        yield line, cells
        if number := next(filter(_DECIMAL_COMMA.fullmatch, cells), None):
            advice = "If this file has decimal commas and a reward reads numbers, write them as 1234.5."
            log.warning('%s:%d  "%.30s" stays as it is written. %s', name, line, number, advice)
            break
    yield from rows


def table_records(rows: Rows, name: str) -> Iterator[Record]:
    """The first of `rows` is the header."""
    header_line, header = next(rows, (0, []))
    if not header:
        return
    names = [cell.strip() for cell in header]
    if twice := [column for column, count in Counter(names).items() if column and count > 1]:
        raise InputError(f'Two columns are called "{twice[0]}". Rename one.', f"{name}:{header_line}")
    width = max(index for index, column in enumerate(names) if column) + 1

    oddities: dict[str, int] = {}
    line, cells, written = header_line, header, len(header)
    for height, (line, cells) in enumerate(rows, 2):
        written += len(cells)
        refuse_an_empty_grid(height * width, written, name)
        if cells[0].lstrip("\ufeff").strip(' "') == names[0] and cells[1:] == header[1:]:  # files were joined
            oddities.setdefault("the header is repeated, and was skipped", line)
            continue
        if any(cell.strip() for cell in cells[width:]):
            raise _too_many_cells(width, header_line, f"{name}:{line}")
        if len(cells) < width:
            oddities.setdefault("there are fewer cells than columns, so the last were left empty", line)
        values = dict(zip(names, cells + [""] * (width - len(cells)), strict=False))
        if values.pop("", "").strip():
            oddities.setdefault("a column has no name, and was skipped", line)
        yield Record(values, f"{name}:{line}")
    report(oddities, name)
    if line != header_line and plain_name(cells[0]).rstrip(":") in ("total", "totals", "grand_total", "sum"):
        log.warning(
            "%s:%d  This looks like a row of totals, but was read like any other. If it is one, remove it.", name, line
        )


def refuse_an_empty_grid(cells: int, written: int, name: str) -> None:
    if cells > max(MAX_EMPTY_GRID, MAX_CELLS_PER_WRITTEN * written):
        cause = f"This table spans at least {cells:,} cells, and fewer than 1 in {MAX_CELLS_PER_WRITTEN} are written."
        raise InputError(f"{cause} Remove the columns that are not used.", name)


def report(oddities: Mapping[str, int], name: str) -> None:
    """`oddities` gives the line on which each was first met."""
    for oddity, line in oddities.items():
        log.warning("%s:%d  Here, and perhaps further on, %s.", name, line, oddity)
