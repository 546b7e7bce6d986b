"""The table in an Excel workbook: which sheet holds it, what its cells show, and what its merged cells mean.

openpyxl's streaming mode hides merged cells, and takes a formula that was never calculated for an empty cell. Its other
mode makes an object for each cell of a merged range, however large. So this drives the parser that lies under both.
"""

import datetime
import logging
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

from openpyxl import load_workbook
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils import get_column_letter
from openpyxl.utils.datetime import from_excel
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from pawl.data.records import Record
from pawl.data.tables import HEADER_WITHIN_ROWS, count_named, refuse_an_empty_grid, report, table_records
from pawl.errors import InputError, did_you_mean
from pawl.files import read_bytes

log = logging.getLogger(__name__)


MAX_FORMAT = 255
"""Excel's own limit."""

_PIECE = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]|(?P<bare>.)'
)
_PLAIN_DIGITS = re.compile(r"(?P<whole>[#?]*0*|[#?0]+(,[#?0]+)+)(\.(?P<places>0*)[#?]*)?")


@dataclass(frozen=True, slots=True)
class _NumberFormat:
    around: tuple[str, ...]
    """The fixed text before, between and after the runs of digits."""
    runs: tuple[str, ...]
    """Such as `#,##0.00`. A code such as `000-0000` has several."""
    is_percentage: bool


def number_text(value: float, number_format: str) -> tuple[str, bool]:
    """The text, and whether the sheet shows the same. It is never rounded, and a negative number has a minus sign.

    Excel stores 007 as the number 7 and the format `000`.
    """
    # Excel shows 15 digits, which hides the noise in 0.1 + 0.2.
    number = Decimal(value) if isinstance(value, int) else Decimal(f"{value:.15g}")
    if number_format.lower() in ("general", "@"):
        return f"{number:f}", True
    layout = _layout(number_format)
    if layout is None:
        return f"{number:f}", False
    sign, size = "-" if number < 0 else "", number.copy_abs()
    whole, _, fraction = f"{size.scaleb(2) if layout.is_percentage else size:f}".partition(".")
    first, *between, last = layout.around

    if len(layout.runs) == 1 and (digits := _PLAIN_DIGITS.fullmatch(run := layout.runs[0])):
        whole = f"{int(whole):,}" if "," in run else whole.zfill(digits["whole"].count("0"))
        fraction = fraction.ljust(len(digits["places"] or ""), "0")
        text = f"{whole}.{fraction}" if fraction else whole
        return f"{sign}{first}{text}{last}".strip(), len(fraction) <= len(run.partition(".")[2])

    code = "".join(layout.runs)
    whole = whole.zfill(len(code.lstrip("#")))
    if fraction or set(code) - set("#0") or len(whole) != len(code):
        return f"{number:f}", False
    left = iter(whole)
    filled = (
        "".join(next(left) for _ in run) + after for run, after in zip(layout.runs, [*between, last], strict=True)
    )
    return f"{sign}{first}{''.join(filled)}".strip(), True


def moment_text(moment: datetime.date | datetime.time | datetime.timedelta) -> str:
    """In ISO 8601, since the order in which a sheet shows day and month depends on the computer that opens it."""
    if isinstance(moment, datetime.timedelta):
        minutes, seconds = divmod(round(abs(moment).total_seconds()), 60)
        return f"{'-' if moment.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(moment).removesuffix(" 00:00:00")


@lru_cache(maxsize=1024)
def _layout(number_format: str) -> _NumberFormat | None:
    """Of the format's first section. None for fractions, exponents and conditions."""
    if len(number_format) > MAX_FORMAT or re.search(r"\[[<>=]", number_format):
        return None
    around, runs, is_percentage = [""], list[str](), False
    for piece in _PIECE.finditer(number_format):
        bare = piece["bare"] or ""
        if bare == ";":
            break
        if bare.isalpha() or bare == "/":
            return None
        if bare and bare in "0#?,.":
            if around[-1] or not runs:
                runs.append("")
                around.append("")
            runs[-1] += bare
        else:
            around[-1] += piece["quoted"] or piece["escaped"] or piece["currency"] or bare
            is_percentage |= bare == "%"
    return _NumberFormat(tuple(around), tuple(runs), is_percentage) if runs else None


MAX_PACKING = 200
MAX_TIGHTLY_PACKED_BYTES = 20_000_000
"""How much of a workbook may be packed more tightly than MAX_PACKING to 1. Real ones are near 10 to 1."""

_CONTROL_CHARACTER = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_is_date = lru_cache(maxsize=1024)(is_date_format)


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    oddity: str | None = None
    """How the text differs from what the sheet shows."""
    fault: str | None = None
    """Why it cannot be used, and the fix."""


class Sheet:
    def __init__(self, worksheet: Any, is_calculated: bool) -> None:
        self._worksheet, self._is_calculated = worksheet, is_calculated
        self.title: str = worksheet.title
        self.is_hidden: bool = worksheet.sheet_state != "visible"
        self.merged: list[tuple[int, int, int, int]] = []
        """The left, top, right and bottom of each merged range. Known once all rows have been read."""

    def rows(self) -> Iterator[tuple[int, dict[int, Cell]]]:
        """The number of each row that is not blank, and its cells that are not, by column."""
        with self._worksheet._get_source() as source:
            parser = _Parser(source, self._worksheet._shared_strings, data_only=True)
            for number, stored in parser.parse():
                if cells := {one["column"]: cell for one in stored if (cell := self._cell(**one))}:
                    yield number, cells
        self.merged = [merged.bounds for merged in parser.merged_cells.mergeCell] if parser.merged_cells else []

    def _cell(self, is_formula: bool, **stored: Any) -> Cell | None:
        value, kind = stored["value"], stored["data_type"]
        if is_formula and kind == "n" and (value is None or (value == 0 and not self._is_calculated)):
            fix = "Open the workbook in a spreadsheet program, recalculate it and save it."
            return Cell("=", fault=f"holds a formula whose result was never saved. {fix}")
        if value is None:
            return None
        if kind == "e":
            return Cell(value, fault=f"holds the error {value:.20}. Correct it or clear it.")
        if isinstance(value, str):
            return _text_cell(value)
        if isinstance(value, bool):
            return Cell(str(value).upper())
        if kind == "n":
            number_format = ReadOnlyCell(self._worksheet, **stored).number_format[: MAX_FORMAT + 1]
            if not _is_date(number_format):
                text, is_as_shown = number_text(value, number_format)
                return Cell(text, None if is_as_shown else "a number was read in full, and not as its format shows it")
            try:
                value = from_excel(value, self._worksheet.parent.epoch, is_timedelta_format(number_format))
            except (OverflowError, ValueError):
                return Cell(str(value), fault="is formatted as a date, but is not one. Change its format.")
        # Excel also makes dates of answers such as 1/2 and 3-4.
        return Cell(moment_text(value), "a date or time was read in the form 2025-01-31 09:30:00")


class _Parser(WorkSheetParser):  # type: ignore[misc]  # openpyxl is untyped
    def parse_cell(self, element: Any) -> dict[str, Any]:
        return super().parse_cell(element) | {"is_formula": element.find(FORMULA_TAG) is not None}


@contextmanager
def open_sheets(path: Path) -> Iterator[list[Sheet]]:
    """Sheets are parsed as they are read, so damage that shows inside the block is explained too."""
    data = read_bytes(path)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        cause = "This workbook has a password, or is in the old .xls format."
        raise InputError(f"{cause} Save it as .xlsx without a password.", str(path))
    try:
        with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(BytesIO(data)) as archive:
            _refuse_a_bomb(archive, str(path))
            book = load_workbook(BytesIO(data), read_only=True, keep_links=False)
            if not book.worksheets:  # as in Excel's "Strict Open XML"
                raise ValueError("no sheet was found")
            is_calculated = _is_calculated(archive)
            yield [Sheet(worksheet, is_calculated) for worksheet in book.worksheets]
    except InputError:
        raise
    except Exception as error:  # a damaged file raises whatever zipfile, zlib, the XML parser or openpyxl trips on
        cause = f"This is damaged, or is not an Excel workbook ({error.__cause__ or error!s:.100})."
        raise InputError(f"{cause} Save it again as .xlsx or CSV.", str(path)) from None


def _refuse_a_bomb(archive: zipfile.ZipFile, place: str) -> None:
    tight = sum(part.file_size for part in archive.infolist() if part.file_size > MAX_PACKING * part.compress_size)
    if tight > MAX_TIGHTLY_PACKED_BYTES:
        cause = f"{tight:,} bytes of this workbook are packed more than {MAX_PACKING} to 1, as in a zip bomb."
        raise InputError(f"{cause} If it is sound, save it as CSV.", place)


def _is_calculated(archive: zipfile.ZipFile) -> bool:
    """XlsxWriter saves 0 as the result of every formula, and asks whoever opens the workbook to calculate them."""
    settings = archive.read("xl/workbook.xml") if "xl/workbook.xml" in archive.namelist() else b""
    return not re.search(rb'fullCalcOnLoad="(1|true)"', settings)


@lru_cache(maxsize=1024)  # many cells can share one stored text
def _text_cell(text: str) -> Cell | None:
    text = _CONTROL_CHARACTER.sub(lambda found: chr(int(found[1], 16)), text)
    return Cell(text.replace("\r\n", "\n").replace("\r", "\n")) if text.strip() else None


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
    return list(table_records(iter(_texts(rows, sheet, name)), name))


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
