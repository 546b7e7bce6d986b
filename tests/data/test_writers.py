import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from pawl.data import writers
from pawl.data.readers import read_records, stream_records
from pawl.data.writers import output_path, unescaped, write_rows
from pawl.errors import InputError


def written(path, rows):
    write_rows(path, lambda: iter(rows))
    return path


def cells(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\n=1", "\uff1d1", "'=1"])
def test_no_cell_or_header_starts_a_formula(tmp_path, text):
    assert cells(written(tmp_path / "a.csv", [{text: text}])) == [["'" + text], ["'" + text]]


def test_numbers_and_plain_text_stay_as_they_are_and_every_column_has_a_place(tmp_path):
    rows = [{"a": -5, "b": "-1.5e3"}, {"c": {"é": [1]}, "a": "it's = 007", "b": None}]
    expected = [["a", "b", "c"], ["-5", "-1.5e3", ""], ["it's = 007", "", '{"é": [1]}']]
    assert cells(written(tmp_path / "a.csv", rows)) == expected


@given(st.text("'=-+@ \t\n1a", max_size=5))
def test_the_escape_can_be_undone(tmp_path_factory, text):
    (_, (cell,)) = cells(written(tmp_path_factory.getbasetemp() / "escaped.csv", [{"a": text}]))
    assert unescaped(cell) == text


def test_json_lines_survive_any_reader_of_lines(tmp_path):
    rows = [{"a": "one\u2028two\x85", "b": "half \ud83d"}]
    assert [json.loads(line) for line in written(tmp_path / "a.jsonl", rows).read_text().splitlines()] == rows


def test_parquet_keeps_types_that_hold_and_writes_the_others_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "_PARQUET_BATCH", 1)
    rows = [
        {"late": None, "number": 1, "mixed": 1, "nested": {"a": 1}, "empty": {}, "huge": 2**60 + 1},
        {"late": "x", "number": 2.5, "mixed": "one", "nested": {"b": [2]}, "empty": {}, "huge": 0.5},
    ]
    assert parquet.read_table(written(tmp_path / "a.parquet", rows)).to_pydict() == {
        "late": [None, "x"],
        "number": [1, 2.5],
        "mixed": ["1", "one"],
        "nested": [{"a": 1, "b": None}, {"a": None, "b": [2]}],
        "empty": ["{}", "{}"],
        "huge": [str(2**60 + 1), "0.5"],
    }


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = written(tmp_path / "a.jsonl", [{"a": 1}])
    with pytest.raises(ZeroDivisionError):
        write_rows(path, lambda: ({"a": 1 / number} for number in (1, 0)))
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"a": 1}\n']


@pytest.mark.parametrize(
    ("name", "overwrite", "message"),
    [
        ("a.xlsx", False, "ends in .jsonl"),
        ("old.csv", False, "--overwrite"),
        ("input.csv", True, "Rows are read from this file"),
        ("old.csv/a.csv", False, "Cannot write here"),
    ],
)
def test_an_output_that_would_fail_or_lose_data_is_refused_at_once(tmp_path, name, overwrite, message):
    (tmp_path / "old.csv").touch()
    with pytest.raises(InputError, match=message):
        output_path(tmp_path / name, overwrite, [tmp_path / "input.csv"])


ROWS = [{"prompt": f'Line {number},\n"quoted" é', "n": str(number)} for number in range(30)]


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "indented.jsonl", "array.json"])
def test_rows_and_their_places_are_the_same_wherever_a_block_ends(tmp_path, monkeypatch, form):
    path = tmp_path / f"rows.{form}"
    if "." in form:
        path.write_text("\n".join(json.dumps(one, indent=2) for one in ([ROWS] if "array" in form else ROWS)))
    else:
        written(path, ROWS)
    whole = read_records(path)
    monkeypatch.setattr("pawl.files._BLOCK", 7)
    assert read_records(path) == whole and [record.values for record in whole] == ROWS


def test_every_byte_order_mark_before_the_header_is_dropped(tmp_path):
    (tmp_path / "rows.csv").write_text("\ufeff\ufeffprompt\nHello\n")
    assert read_records(tmp_path / "rows.csv")[0].values == {"prompt": "Hello"}


def test_a_fault_in_a_later_block_is_named_by_its_line_after_the_rows_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr("pawl.files._BLOCK", 7)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n\n{"prompt": "b"}\n{"prompt":\n  \'c\'}\n')
    rows = stream_records(tmp_path / "rows.jsonl")
    assert [next(rows).place, next(rows).place] == ["rows.jsonl:1", "rows.jsonl:3"]
    with pytest.raises(InputError, match=r"rows.jsonl:4  .* at line 5, column 3"):
        next(rows)
