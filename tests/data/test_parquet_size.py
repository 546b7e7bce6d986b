import pytest

from pawl.data.readers import read_records
from pawl.errors import InputError

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


def repeated(text, count):
    return pyarrow.DictionaryArray.from_arrays(pyarrow.repeat(0, count), [text])


def saved(folder, column, **options):
    parquet.write_table(pyarrow.table({"prompt": column}), folder / "a.parquet", store_schema=False, **options)
    return folder / "a.parquet"


@pytest.mark.parametrize(
    "column",
    [
        lambda: pyarrow.nulls(11_000_000),
        lambda: repeated("x" * 1_000_000, 1_001),
        lambda: pyarrow.ListArray.from_arrays(
            [0, 1_001], pyarrow.StructArray.from_arrays([repeated("x" * 1_000_000, 1_001)], ["content"])
        ),
    ],
    ids=["many rows", "one text in many rows", "one text many times in a row"],
)
def test_a_small_file_that_unpacks_to_something_huge_is_refused(tmp_path, column):
    file = saved(tmp_path, column())
    assert file.stat().st_size < 100_000
    with pytest.raises(InputError, match="unpacks to over 1,000,000,000 bytes"):
        read_records(file)


@pytest.mark.parametrize(
    "options", [{}, {"row_group_size": 700}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}]
)
def test_a_file_that_repeats_a_long_prompt_is_read(tmp_path, options):
    assert len(read_records(saved(tmp_path, ["x" * 5_000] * 2_000, **options))) == 2_000
