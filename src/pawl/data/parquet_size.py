"""Measuring a Parquet file before it is unpacked, since a small one can repeat a value a billion times."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import compute, parquet

from pawl.errors import InputError

MAX_PACKING = 200
MAX_TIGHTLY_PACKED_BYTES = 1_000_000_000
"""A file may unpack to this much, or to MAX_PACKING times its size if that is more."""
BYTES_PER_VALUE = 100
"""About what Python needs for a value and its place in a row, whatever it holds."""


def refuse_a_bomb(path: Path) -> None:
    limit = max(MAX_TIGHTLY_PACKED_BYTES, MAX_PACKING * path.stat().st_size)
    if any(size > limit for size in _sizes(path)):
        cause = f"This unpacks to over {limit:,} bytes, and to over {MAX_PACKING} times its size."
        raise InputError(f"{cause} Move text that every row repeats into a template, or save it as JSONL.", str(path))


def _sizes(path: Path) -> Iterator[int]:
    """Lower bounds on the unpacked size: first what the file states, then what has been counted so far."""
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
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_bytes_in, array.flatten()))
    if isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray | pyarrow.FixedSizeListArray):
        return _bytes_in(array.values)
    if isinstance(array, pyarrow.DictionaryArray):
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    return array.nbytes
