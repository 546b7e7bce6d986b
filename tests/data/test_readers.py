import csv
import datetime
import json
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pawl.data.prompts import Templates
from pawl.data.readers import read_records
from pawl.errors import InputError

ROWS = [{"prompt": "Hi, you; there", "answer": "007"}, {"prompt": "Bye", "answer": "1,000"}]
UNEVEN = [{"prompt": "a", "rules": [{"min": 1}, {"word": "x"}]}, {"prompt": "b", "answer": 2}]
SAVED_AS = {
    "lines.jsonl": "\n\n".join(map(json.dumps, ROWS)),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "fenced.json": f"```json\n{json.dumps(ROWS)}\n```\n",
    "commas.CSV": 'prompt,answer\n"Hi, you; there",007\nBye,"1,000"',
    "semicolons.csv": 'sep=;\nprompt;answer\n"Hi, you; there";007\nBye;1,000',
    "tabs.tsv": "prompt\tanswer\nHi, you; there\t007\nBye\t1,000",
    "titled.csv": 'Questions, May;;\n;;\n prompt ;answer;\n"Hi, you; there";007;\n;;\nBye;1,000;',
    "stray.csv": 'prompt,answer\n"Hi, you; there",007,\nBye,"1,000"',
    "spaced.csv": 'prompt, answer\n"Hi, you; there", 007\nBye, "1,000"',
    "joined.csv": ',prompt,answer\n0,"Hi, you; there",007\n,prompt,answer\n0,Bye,"1,000"',
    "marked.csv": 'prompt,answer\n"Hi, you; there",007\n\ufeff"prompt",answer\nBye,"1,000"',
    "excel.txt": "Questions\t\nprompt\tanswer\nHi, you; there\t007\nBye\t1,000",
    "notepad.jsonl.txt": "\n".join(map(json.dumps, ROWS)),
    "pandas.json": json.dumps({name: {n: row[name] for n, row in enumerate(ROWS)} for name in ROWS[0]}),
}


def values(source, **options):
    return [record.values for record in read_records(source, **options)]


def saved(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


@pytest.mark.parametrize("name", SAVED_AS)
def test_the_same_rows_read_alike_however_they_were_saved(tmp_path, name):
    assert values(saved(tmp_path, name, SAVED_AS[name])) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [("a.csv", 'prompt\n"x\ny"\n\nz', [2, 5]), ("a.jsonl", '\n"x"\n\n"y"', [2, 4]), ("a.txt", "x\n \ny\n", [1, 3])],
)
def test_a_rows_place_is_the_line_it_starts_on(tmp_path, name, text, lines):
    assert [record.place for record in read_records(saved(tmp_path, name, text))] == [f"{name}:{n}" for n in lines]


def test_skipped_lines_are_reported(tmp_path, caplog):
    read_records(saved(tmp_path, "a.csv", SAVED_AS["titled.csv"]))
    assert "the header is on line 3" in caplog.text


def test_a_lone_conversation_is_one_row(tmp_path):
    row = {"prompt": [{"role": "user", "content": "Hi"}]}
    assert values(saved(tmp_path, "a.jsonl", json.dumps(row))) == [row]


def test_an_unquoted_tsv_keeps_its_quotation_marks(tmp_path):
    assert values(saved(tmp_path, "a.tsv", 'prompt\tn\n"No" she said\t1')) == [{"prompt": '"No" she said', "n": "1"}]


def test_commas_do_not_split_a_tsv_of_one_column(tmp_path):
    assert values(saved(tmp_path, "a.tsv", "prompt\nHi, you")) == [{"prompt": "Hi, you"}]


def test_a_cell_may_be_as_long_as_a_book(tmp_path):
    assert values(saved(tmp_path, "a.csv", "prompt\n" + "x" * 500_000)) == [{"prompt": "x" * 500_000}]


@given(cells=st.lists(st.text('ab ,;|\t"\n0é'), min_size=1, max_size=5), delimiter=st.sampled_from(",;\t"))
def test_any_cell_that_a_csv_writer_wrote_is_read_back(tmp_path_factory, cells, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "n"), *((cell, "1") for cell in cells)])
    assert [row["prompt"] for row in values(path)] == cells


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,answer\nHi, you,1", "a.csv:2  This row has more cells"),
        ("a.csv", "prompt,answer,note\nHi,1,\nBye,1,250,", "a.csv:3  This row has more cells"),
        ("a.csv", 'prompt\nfine\n"open\nmore', "a.csv:3  A quoted cell"),
        ("a.csv", "prompt,prompt\na,b", 'Two columns are called "prompt"'),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "a.jsonl:2  This is not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', 'key "prompt" appears twice'),
        ("a.jsonl", '{"prompt": "a", }', "Remove the comma"),
        ("a.jsonl", '// May\n{"prompt": "a"}', "no comments"),
        ("a.jsonl", "{'prompt': 'a'}", "straight double quotes"),
        ("a.jsonl", '{"prompt": "a\nb"}', "a line break in a text"),
        ("a.jsonl", r'{"prompt": "\sqrt 2"}', "Write a backslash"),
        ("a.jsonl", '"a"\n5', "a.jsonl:2  A row must be text or a mapping"),
        pytest.param("a.json", "[" * 100_000, "nests more than 100 levels", id="very deep"),
        pytest.param("a.jsonl", '{"prompt": ' + "[" * 100 + "]" * 100 + "}", "a.jsonl:1  .*100 levels", id="deep"),
        pytest.param("a.csv", ",".join(map(str, range(2000))) + "\nx" * 2000, "fewer than 1 in 100", id="sparse"),
        ("a.parquet", "text", "cannot be read as a Parquet file"),
        ("a.ods", "", "Save it as .xlsx or CSV"),
    ],
)
def test_a_file_that_cannot_be_read_for_sure_is_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_records(saved(tmp_path, name, text))


def test_a_row_past_the_size_limit_is_refused():
    with pytest.raises(InputError, match=r"rows\[1\]  This row has 251,000,012 characters"):
        read_records(["fine", {"prompt": "a", "tests": ["x" * 1_000_000] * 251}])


def test_a_row_that_holds_itself_is_refused():
    row = {"prompt": "a"}
    row["again"] = [row, row]
    with pytest.raises(InputError, match="100 levels"):
        read_records([row])


@pytest.mark.parametrize("number", ["3,5", "1.234,5", "1 234,5", "1.000"])
def test_numbers_that_may_have_a_decimal_comma_stay_text_with_a_warning(tmp_path, caplog, number):
    assert values(saved(tmp_path, "a.csv", f"prompt;answer\na;1.5\nb;{number}"))[1]["answer"] == number
    assert f'a.csv:3  "{number}" stays as it is written' in caplog.text


def test_a_last_row_of_totals_is_pointed_out(tmp_path, caplog):
    assert len(values(saved(tmp_path, "a.csv", "prompt,n\na,1\nTotal,1"))) == 2
    assert "a.csv:3  This looks like a row of totals" in caplog.text


def test_nan_is_a_missing_value(tmp_path):
    assert values(saved(tmp_path, "a.jsonl", '{"prompt": "a", "hint": NaN}')) == [{"prompt": "a", "hint": None}]


PIECES = [*'[]{}:,;|\t\n "\\\ufeff0', '"prompt"', "prompt", "sep=", "```", "NaN", '[{"role":', '"user"', '"content":']


@given(pieces=st.lists(st.sampled_from(PIECES)), suffix=st.sampled_from(["csv", "tsv", "jsonl", "txt"]))
def test_any_text_gives_prompts_or_is_explained(tmp_path_factory, pieces, suffix):
    with suppress(InputError):
        for record in read_records(saved(tmp_path_factory.getbasetemp(), f"any.{suffix}", "".join(pieces))):
            assert Templates().apply(record.values, record.place).has_prompt


@given(
    rows=st.lists(st.fixed_dictionaries({"prompt": st.text()}, optional={"n": st.lists(st.integers())}), min_size=1),
    indent=st.sampled_from([None, 1]),
    as_array=st.booleans(),
)
def test_any_rows_written_as_json_are_read_back(tmp_path_factory, rows, indent, as_array):
    text = "\n".join(json.dumps(part, indent=indent, ensure_ascii=False) for part in ([rows] if as_array else rows))
    assert values(saved(tmp_path_factory.getbasetemp(), "written.jsonl", text)) == rows


def test_rows_with_different_keys_gain_no_null_fields(tmp_path):
    written = [*UNEVEN, {"prompt": "c", "answer": None}]
    assert values(saved(tmp_path, "a.jsonl", "\n".join(map(json.dumps, written)))) == values(written) == written


@pytest.fixture
def dataset():
    columns = {name: [row.get(name) for row in UNEVEN] for name in ("prompt", "rules", "answer")}
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


def test_columnar_sources_lose_the_nulls_that_their_schema_added(dataset, tmp_path):
    dataset.to_parquet(tmp_path / "a.parquet")
    assert values(dataset) == values(dataset.to_pandas()) == values(tmp_path / "a.parquet") == UNEVEN


def test_dates_become_text(dataset):
    assert values(dataset.add_column("day", [datetime.date(2025, 1, 31)] * 2))[0]["day"] == "2025-01-31"


def test_a_hub_name_and_split_reach_the_datasets_library(dataset, tmp_path, monkeypatch):
    dataset.to_parquet(tmp_path / "owner/rows/test.parquet")  # the library looks in such a folder before the Hub
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    assert values("hf://owner/rows", split="test") == UNEVEN
    with pytest.raises(InputError, match='Unknown split "train"'):
        read_records("hf://owner/rows")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"pawl-rl\[datasets\]"):
        read_records("hf://owner/rows")


def test_a_hub_column_of_sound_is_refused_in_words(monkeypatch):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"clip": [{"bytes": b"RIFF", "path": "a.wav"}]})
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows.cast_column("clip", datasets.Audio()))
    with pytest.raises(InputError, match="not text or a number"):
        read_records("hf://owner/rows")


def test_a_table_s_row_past_the_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr("pawl.data.tables.MAX_ROW_CHARACTERS", 100)
    (tmp_path / "a.csv").write_text("prompt\n" + "short\n" * 50 + '"' + "long\n" * 30)
    with pytest.raises(InputError, match=r"a\.csv:52  This row has 101 or more characters"):
        read_records(tmp_path / "a.csv")
