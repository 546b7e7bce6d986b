"""The table in an Excel workbook: which sheet holds it, where it starts, and what its merged cells mean."""

import logging
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from openpyxl.utils import get_column_letter

from pawl.data.records import Record
from pawl.data.sheets import Cell, Sheet, open_sheets
from pawl.data.tables import HEADER_WITHIN_ROWS, count_named, refuse_an_empty_grid, report, table_records
from pawl.errors import InputError, did_you_mean

log = logging.getLogger(__name__)

MAX_SHEET_CHARACTERS = 1_000_000_000
"""A text is stored once however many cells hold it, so the size of the file does not bound this."""

Rows = dict[int, dict[int, Cell]]
"""Cells by row, then by column."""


def read_workbook(path: Path, title: str | None, columns: Collection[str]) -> list[Record]:
    """Without a `title`, the sheet is the visible one that names the most of `columns`."""
    with open_sheets(path) as sheets:
        sheet = _titled(sheets, title, path.name) if title else _likeliest(sheets, columns, path.name)
        rows = dict(sheet.rows())
    if not rows:
        return []
    name = f"{path.name}#{sheet.title}" if len(sheets) > 1 else path.name
    _, header = _find_header(rows, columns)
    if header != min(rows):
        log.warning("%s: the header is in row %d, so the rows above it were skipped.", name, header)
    rows = {number: cells for number, cells in rows.items() if number >= header}

    width = len({column for cells in rows.values() for column in cells})
    refuse_an_empty_grid(len(rows) * width, sum(map(len, rows.values())), name)
    _fill_merged(rows, sheet)
    if sum(len(cell.text) for cells in rows.values() for cell in cells.values()) > MAX_SHEET_CHARACTERS:
        raise InputError(f"This sheet has over {MAX_SHEET_CHARACTERS:,} characters. Save it as CSV.", name)
    # Where the header's cells are merged downwards, its last row has all the names.
    last = max((bottom for _, top, _, bottom in sheet.merged if top == header), default=header)
    header = max(number for number in rows if number <= last)
    rows = {number: cells for number, cells in rows.items() if number >= header}
    return table_records(_texts(rows, sheet, name), name)


def _titled(sheets: list[Sheet], title: str, name: str) -> Sheet:
    for sheet in sheets:
        if sheet.title.strip().casefold() == title.strip().casefold():
            return sheet
    titles = [sheet.title for sheet in sheets]
    raise InputError(f'There is no sheet "{title}". Sheets: {", ".join(titles)}.{did_you_mean(title, titles)}', name)


def _likeliest(sheets: list[Sheet], columns: Collection[str], name: str) -> Sheet:
    openings = {sheet: dict(islice(sheet.rows(), HEADER_WITHIN_ROWS)) for sheet in sheets if not sheet.is_hidden}
    named = {sheet: _find_header(rows, columns)[0] for sheet, rows in openings.items() if rows}
    if not named:
        raise InputError("There are no rows here: every visible sheet is empty.", name)
    most = max(named.values())
    first, *equals = (sheet for sheet in named if named[sheet] == most)
    if equals:
        titles = ", ".join(sheet.title for sheet in (first, *equals))
        raise InputError(f"Several sheets could hold the rows: {titles}. Name one, as in {name}#{first.title}", name)
    if len(named) > 1:
        log.warning('%s: only the sheet "%s" was read. To choose another, write %s#SHEET.', name, first.title, name)
    return first


def _find_header(rows: Rows, columns: Collection[str]) -> tuple[int, int]:
    """How many of `columns` the header names, and its row. A row of one cell is likelier to be a title."""
    named, _, minus_number = max(
        (count_named((cell.text for cell in cells.values()), columns), len(cells) > 1, -number)
        for number, cells in islice(rows.items(), HEADER_WITHIN_ROWS)
    )
    return named, -minus_number


def _fill_merged(rows: Rows, sheet: Sheet) -> None:
    """A cell that is merged downwards belongs to each row beside it."""
    bottoms = {(top, left): bottom for left, top, _, bottom in sheet.merged}
    reaching: dict[int, tuple[int, Cell]] = {}
    for number, cells in rows.items():
        reaching = {column: (bottom, cell) for column, (bottom, cell) in reaching.items() if bottom >= number}
        reaching |= {
            column: (bottoms[number, column], cell) for column, cell in cells.items() if (number, column) in bottoms
        }
        cells.update({column: cell for column, (_, cell) in reaching.items()})


def _texts(rows: Rows, sheet: Sheet, name: str) -> list[tuple[int, list[str]]]:
    """The named columns of each row that has something in them."""
    header = min(rows)
    named = dict.fromkeys(sorted(rows[header]))
    oddities = {}
    if across := [top for left, top, right, _ in sheet.merged if top > header and left < right and right in named]:
        oddities["a cell is merged across columns, and was read as the first of them"] = min(across)
    texts = []
    for number, cells in rows.items():
        for column, cell in cells.items():
            if column not in named:
                oddities.setdefault("a column has no name, and was skipped", number)
            elif cell.fault:
                raise InputError(f"Cell {get_column_letter(column)}{number} {cell.fault}", f"{name}:{number}")
            elif cell.oddity:
                oddities.setdefault(cell.oddity, number)
        if not named.keys().isdisjoint(cells):
            texts.append((number, [cells[column].text if column in cells else "" for column in named]))
    report(oddities, name)
    return texts
