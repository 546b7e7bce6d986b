"""Parquet files, Hub data sets and data frames.

These give every row every field, with a null where it had none. The nulls are removed, at every depth.
"""

import datetime
import importlib
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import UUID

from pawl.data.records import Record, as_record
from pawl.errors import InputError


def read_parquet(path: Path) -> list[Record]:
    parquet = _from_extra("pyarrow.parquet", str(path))
    from pawl.data.parquet_size import refuse_a_bomb  # it needs the extra too

    try:
        refuse_a_bomb(path)
        rows = parquet.ParquetFile(path).read().to_pylist()
    except (OSError, ValueError, OverflowError, NotImplementedError) as error:
        raise InputError(f"This cannot be read as a Parquet file: {error}", str(path)) from None
    return columnar_records(rows, path.name)


def read_hub(source: str, subset: str | None, split: str, revision: str | None) -> list[Record]:
    datasets = _from_extra("datasets", source)
    name = source.removeprefix("hf://").removeprefix("datasets/")
    try:
        rows = datasets.load_dataset(name, subset, split=split, revision=revision)
    except Exception as error:  # the library has no common base for network, access and format errors
        fix = "Check the name, data.subset, data.split and data.eval_split; a private data set needs HF_TOKEN."
        raise InputError(f"The data set cannot be loaded: {str(error).rstrip('.')}. {fix}", source) from None
    try:
        return columnar_records(rows, f"{source} {split}")
    except ImportError:  # an image or a sound is decoded as its row is read
        raise InputError("A column holds media, which is not text or a number. Remove it.", source) from None


def columnar_records(rows: Iterable[Any], name: str) -> list[Record]:
    places = ((row, f"{name} row {number}") for number, row in enumerate(rows, 1))
    return [as_record(_plain(row, place), place) for row, place in places]


def _plain(value: Any, place: str) -> Any:
    """`value` made only of what JSON can hold."""
    if hasattr(value, "tolist"):  # numpy
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {name: _plain(item, place) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item, place) for item in value]
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal | UUID):
        return str(value)
    raise InputError(f"A column holds {type(value).__name__}, which is not text or a number. Remove it.", place)


def _from_extra(module: str, place: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError("Reading this needs an extra: pip install 'pawl-rl[datasets]'", place) from None
