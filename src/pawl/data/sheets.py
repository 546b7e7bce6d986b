"""The cells of an Excel workbook's sheets.

openpyxl's streaming mode hides merged cells, and takes a formula that was never calculated for an empty cell. Its other
mode makes an object for each cell of a merged range, however large. So this drives the parser that lies under both.
"""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any

from openpyxl import load_workbook
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from pawl.data.cell_text import MAX_FORMAT, moment_text, number_text
from pawl.errors import InputError
from pawl.files import read_bytes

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
