import datetime
import zipfile
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from pawl.config.load import load_config
from pawl.data.readers import read_records
from pawl.data.splits import load_splits
from pawl.errors import InputError

HEADER = ["prompt", "answer"]
SHEET = "xl/worksheets/sheet1.xml"


def saved(folder, *, merged=(), formats=None, hidden=(), **sheets):
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    for cell, number_format in (formats or {}).items():
        sheet[cell].number_format = number_format
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


def edited(path, old, new, part=SHEET):
    """For what other programs write and openpyxl cannot."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    assert old in parts[part]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in (parts | {part: parts[part].replace(old, new, 1)}).items():
            archive.writestr(name, text)
    return path


def values(source):
    return [record.values for record in read_records(source)]


def answers(source):
    return [row["answer"] for row in values(source)]


def test_cells_read_as_the_text_that_the_sheet_shows(tmp_path, caplog):
    rows = [HEADER, *(["q", answer] for answer in (7, 1000, "007", 2.0, True, None, "a_x000D_\nb"))]
    path = saved(tmp_path, rows=rows, formats={"B2": "000", "B3": "#,##0"})
    assert answers(path) == ["007", "1,000", "007", "2", "TRUE", "", "a\nb"]
    assert not caplog.text


def test_dates_and_rounded_numbers_are_read_in_full_with_a_warning(tmp_path, caplog):
    day, hours = datetime.datetime(2025, 1, 31), datetime.timedelta(hours=33, minutes=30)
    rows = [HEADER, *(["q", answer] for answer in (day, day + hours, datetime.time(9, 30), hours, 3.14159))]
    path = saved(tmp_path, rows=rows, formats={"B2": "d-mmm", "B6": "0.00"})
    assert answers(path) == ["2025-01-31", "2025-02-01 09:30:00", "09:30:00", "33:30:00", "3.14159"]
    assert "a.xlsx:2  Here, and perhaps further on, a date" in caplog.text
    assert "a.xlsx:6  Here, and perhaps further on, a number was read in full" in caplog.text


def test_dates_count_from_1904_where_the_workbook_says_so(tmp_path):
    path = saved(tmp_path, rows=[HEADER, ["q", 1]], formats={"B2": "yyyy-mm-dd"})
    assert answers(edited(path, "<workbookPr", '<workbookPr date1904="1"', "xl/workbook.xml")) == ["1904-01-02"]


def test_a_title_blank_rows_margins_and_notes_are_skipped(tmp_path, caplog):
    rows = [["Questions", None, "=TODAY()"], [], [None, " Prompt", "answer"], [], [None, "q", "a", None, "check this"]]
    (record,) = read_records(saved(tmp_path, rows=rows, merged=["A1:B1"]))
    assert (record.values, record.place) == ({"Prompt": "q", "answer": "a"}, "a.xlsx:5")
    assert "the header is in row 3" in caplog.text
    assert "a column has no name" in caplog.text


def test_a_title_is_told_from_a_header_of_unknown_names(tmp_path):
    assert values(saved(tmp_path, rows=[["Questions"], ["a", "b"], [1, 2]])) == [{"a": "1", "b": "2"}]


def test_a_cell_merged_downwards_belongs_to_each_row(tmp_path):
    path = saved(tmp_path, rows=[HEADER, ["q", "yes"], ["r"], ["s"], ["t"]], merged=["B2:B4"])
    assert answers(path) == ["yes", "yes", "yes", ""]


def test_a_header_of_two_merged_rows_is_not_taken_for_data(tmp_path):
    path = saved(tmp_path, rows=[["prompt", "Labels"], [None, "a", "b"], ["q", 1, 2]], merged=["A1:A2", "B1:C1"])
    assert values(path) == [{"prompt": "q", "a": "1", "b": "2"}]


def test_a_cell_merged_across_columns_is_reported(tmp_path, caplog):
    assert answers(saved(tmp_path, rows=[HEADER, ["q", "a"], ["Part two"]], merged=["A3:B3"])) == ["a", ""]
    assert "a.xlsx:3  Here, and perhaps further on, a cell is merged across" in caplog.text


def test_sizes_that_the_sheet_claims_cost_nothing_and_hide_nothing(tmp_path):
    path = saved(tmp_path, rows=[HEADER, ["q", "a"], ["r"]], merged=["B2:B3"])
    edited(path, 'ref="B2:B3"', 'ref="B2:XFD1048576"')
    edited(path, '<dimension ref="A1:B3"', '<dimension ref="A1"')
    assert answers(edited(path, '<row r="3"', '<row r="1000000"')) == ["a", "a"]


@pytest.mark.parametrize(
    ("stored", "answer"),
    [("><f>1+1</f><v>2</v>", "2"), ("><f>1-1</f><v>0</v>", "0"), (' t="str"><f>""</f><v></v>', "")],
)
def test_a_formula_gives_its_saved_result(tmp_path, stored, answer):
    path = edited(saved(tmp_path, rows=[HEADER, ["q", 5]]), ' t="n"><v>5</v>', stored)
    assert answers(edited(path, ' fullCalcOnLoad="1"', "", "xl/workbook.xml")) == [answer]


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ("><f>1+1</f><v/>", "formula whose result was never saved"),
        ("><f>1+1</f><v>0</v>", "formula whose result was never saved"),
        (' t="e"><f>1/0</f><v>#DIV/0!</v>', "the error #DIV/0!"),
    ],
)
def test_a_cell_without_a_value_is_refused(tmp_path, stored, message):
    with pytest.raises(InputError, match=rf"a\.xlsx:2  Cell B2 holds .*{message}"):
        read_records(edited(saved(tmp_path, rows=[HEADER, ["q", 5]]), ' t="n"><v>5</v>', stored))


def test_the_visible_sheet_with_the_columns_is_read(tmp_path, caplog):
    path = saved(
        tmp_path, Notes=[["Read me"]], Old=[HEADER, ["q", 1]], Empty=[], New=[HEADER, ["q", 2]], hidden=["Old"]
    )
    assert [(record.place, record.values["answer"]) for record in read_records(path)] == [("a.xlsx#New:2", "2")]
    assert 'only the sheet "New" was read' in caplog.text


def test_of_sheets_that_are_alike_one_must_be_named(tmp_path):
    path = saved(tmp_path, Train=[HEADER, ["q", 1]], Test=[HEADER, ["r", 2]])
    with pytest.raises(InputError, match=r"Train, Test\. Name one, as in a\.xlsx#Train"):
        read_records(path)
    with pytest.raises(InputError, match="Did you mean Test"):
        read_records(f"{path}#Tests")
    (tmp_path / "job.yaml").write_text("model: {name: a/b}\ndata:\n  train: a.xlsx#train\n  eval: a.xlsx#Test")
    splits = load_splits(load_config(tmp_path / "job.yaml").data, watch=False)
    assert [row.place for row in splits.rows] == ["a.xlsx#Train:2", "a.xlsx#Test:2"]


@pytest.mark.parametrize(
    ("data", "message"), [(b"prompt\nq", "not an Excel workbook"), (b"\xd0\xcf\x11\xe0\xa1\xb1", "has a password")]
)
def test_another_kind_of_file_is_refused(tmp_path, data, message):
    (tmp_path / "a.xlsx").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_records(tmp_path / "a.xlsx")


def test_a_zip_bomb_is_refused_unopened(tmp_path):
    path = edited(saved(tmp_path, rows=[HEADER, ["q", "a"]]), "</sheetData>", " " * 21_000_000 + "</sheetData>")
    with pytest.raises(InputError, match="zip bomb"):
        read_records(path)


def test_entities_that_multiply_are_refused(tmp_path):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    path = edited(saved(tmp_path, rows=[HEADER, ["q", "here"]]), "here", "&e9;")
    edited(path, "<worksheet", f'<!DOCTYPE worksheet [<!ENTITY e0 "{"x" * 1000}">{entities}]><worksheet')
    with pytest.raises(InputError, match="damaged"):
        read_records(path)


def test_a_text_that_is_repeated_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("pawl.data.workbooks.MAX_SHEET_CHARACTERS", 1000)
    with pytest.raises(InputError, match="over 1,000 characters"):
        read_records(saved(tmp_path, rows=[HEADER, ["q", "x" * 400], ["r"], ["s"]], merged=["B2:B4"]))


def test_a_vast_sheet_that_is_nearly_empty_is_refused(tmp_path):
    with pytest.raises(InputError, match="fewer than 1 in 100"):
        read_records(saved(tmp_path, rows=[["prompt", *range(1000)], *[["q"]] * 1000]))


@given(
    rows=st.lists(st.lists(st.sampled_from([None, " ", "prompt", "a", 1, "=A1"]), max_size=3), max_size=4),
    merged=st.lists(st.sampled_from(["A1:A2", "B1:C1", "B2:C4", "A3:A9"]), unique=True),
)
def test_any_sheet_gives_rows_with_the_same_columns_or_is_explained(tmp_path_factory, rows, merged):
    with suppress(InputError):
        read = values(saved(tmp_path_factory.getbasetemp(), rows=rows, merged=merged))
        assert all(row.keys() == read[0].keys() and any(row.values()) for row in read)
