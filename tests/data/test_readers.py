import csv
import datetime
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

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
    "spaced.csv": 'prompt, answer\n"Hi, you; there", 007\nBye, "1,000"',
    "joined.csv": ',prompt,answer\n0,"Hi, you; there",007\n,prompt,answer\n0,Bye,"1,000"',
}


def values(source, **options):
    return [record.values for record in read_records(source, **options)]


def saved(folder, name, text):
    (folder / name).write_text(text)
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
        ("a.csv", 'prompt\nfine\n"open\nmore', "a.csv:3  A quoted cell"),
        ("a.csv", "prompt,prompt\na,b", 'Two columns are called "prompt"'),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "a.jsonl:2  This is not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', 'key "prompt" appears twice'),
        ("a.jsonl", '"a"\n5', "a.jsonl:2  A row must be text or a mapping"),
        pytest.param("a.json", "[" * 100_000, "nests too deeply", id="deep"),
        ("a.parquet", "text", "cannot be read as a Parquet file"),
        ("a.xlsx", "", "Save the sheet as CSV"),
    ],
)
def test_a_file_that_cannot_be_read_for_sure_is_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_records(saved(tmp_path, name, text))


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
