"""The three-way split: rows to train on, rows to watch during training, and rows that confirm the result.

Rows are ranked by a hash of their content. Confirm rows come from one end of the ranking and watch rows from the
other. So neither a seed nor the order of the file matters, and a new row can only push held-out rows into training.

A row that `pawl eval` wrote names the split that it came from, and stays in it.
"""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pawl.config.schema import DataConfig
from pawl.data.keys import alike, as_json, exact_key, likenesses, prompt_key
from pawl.data.prompts import Templates, Templating
from pawl.data.readers import read_records
from pawl.data.records import column_value, find_column, has_column, missing_column
from pawl.data.writers import unescaped
from pawl.errors import InputError
from pawl.types import Row

log = logging.getLogger(__name__)


CONFIRM_ROWS = 400
WATCH_ROWS = 100
_LEAST_WATCH_ROWS = 40
"""Fewer could not tell one checkpoint from another."""

EVAL_PREFIX = "eval/"
"""Of the columns that `pawl eval` adds to a row."""
SPLIT_COLUMN = f"{EVAL_PREFIX}split"

Watch = bool | Literal["auto"]
"""Whether rows are watched. `auto` does so if `data.watch_size` is set, or there are rows enough."""


@dataclass(frozen=True, slots=True)
class Splits:
    """Each split keeps the order of its file."""

    train: tuple[Row, ...]
    watch: tuple[Row, ...]
    confirm: tuple[Row, ...]
    suites: Mapping[str, tuple[Row, ...]] = field(default_factory=dict)
    """The rows that gate metrics bring with them, by their source. They are held out too."""

    @property
    def rows(self) -> list[Row]:
        return [*self.train, *self.watch, *self.confirm, *(row for suite in self.suites.values() for row in suite)]

    def hashes(self) -> dict[str, str]:
        """For each split, a hash of its rows' values in order. Where the file lies does not matter."""
        splits = {"train": self.train, "watch": self.watch, "confirm": self.confirm}
        splits["suite"] = tuple(row for suite in self.suites.values() for row in suite)
        return {name: _hash(rows) for name, rows in splits.items()}


@dataclass(frozen=True, slots=True)
class _Ranked:
    row: Row
    rank: bytes
    """Rows of equal rank stay together."""
    likenesses: tuple[bytes, ...]
    """A row that shares any of these with a held-out row must not be trained on."""
    split: str | None
    """The one that `pawl eval` took it from."""


def load_splits(
    data: DataConfig,
    *,
    watch: Watch,
    rows: Iterable[Any] | None = None,
    eval_rows: Iterable[Any] | None = None,
    suites: Iterable[str] = (),
    templating: Templating | None = None,
    exact: bool = False,
) -> Splits:
    """`rows` and `eval_rows` stand in for `data.train` and `data.eval`.

    `exact` tells rows apart by their punctuation. It is for a stored run whose splits were made that way.
    """
    source, eval_source = data.train if rows is None else rows, data.eval if eval_rows is None else eval_rows
    if source is None:
        raise InputError("There are no prompts. Set data.train to a file or to hf://owner/name.")
    pool, once_held_out = _apart(_load(source, "rows", data.split, data, templating, exact))
    if eval_source is None and data.eval_size != 0 and any(ranked.split for ranked in pool):
        eval_source = _test_rows_beside(source, is_needed=all(ranked.split for ranked in pool))

    if eval_source is None or data.eval_size == 0:
        # Rows that were chosen because one model failed them would favour any other.
        free = [ranked for ranked in pool if not ranked.split]
        confirm = _hold_out(free or pool, "eval_size", data.eval_size, CONFIRM_ROWS, len(free) // 2)
        pool = _without_leaks(_less(pool, confirm), confirm)
    else:
        confirm = _load(eval_source, "eval_rows", data.eval_split, data, templating, exact)
        _refuse_training_rows(confirm)
        pool = _without_leaks(pool, confirm)
        confirm = _take(confirm, data.eval_size or len(confirm), len(confirm))

    loaded = {suite: _load_suite(suite, data, templating, exact) for suite in dict.fromkeys(suites)}
    in_suites = [ranked for suite in loaded.values() for ranked in suite]
    _refuse_training_rows(in_suites)
    pool = _without_leaks(pool, in_suites)

    free = [ranked for ranked in pool if not ranked.split] or pool
    watch_size = data.watch_size if is_watched(watch, data, len(free)) else 0
    watched = _hold_out(free, "watch_size", watch_size, WATCH_ROWS, len(free) // 5, from_top=True)
    pool = _without_leaks(_less(pool, watched), [*watched, *once_held_out])
    return Splits(_rows(pool), _rows(watched), _rows(confirm), {name: _rows(suite) for name, suite in loaded.items()})


def is_watched(watch: Watch, data: DataConfig, rows: int) -> bool:
    return (data.watch_size is not None or rows // 5 >= _LEAST_WATCH_ROWS) if watch == "auto" else watch


def held_out_file_for(file: Path) -> Path:
    """Where `pawl eval` leaves the test set that goes with a file of training rows."""
    return file.with_suffix(".test.jsonl")


def _test_rows_beside(source: Iterable[Any], is_needed: bool) -> str | None:
    if isinstance(source, str) and (file := held_out_file_for(Path(source))).is_file():
        log.info("The held-out rows are those in %s.", file.name)
        return str(file)
    if not is_needed:
        return None
    cause = "These are training rows from `pawl eval`, so none of them can be held out."
    raise InputError(
        f"{cause} Set data.eval, or put the .test.jsonl file that came with them beside them.", "data.train"
    )


def _apart(pool: list[_Ranked]) -> tuple[list[_Ranked], list[_Ranked]]:
    """The rows that may be trained on, and those that `pawl eval` took from a held-out split."""
    held = [ranked for ranked in pool if ranked.split not in (None, "train")]
    cause = f"`pawl eval` took {len(held):,} of these rows from the held-out ones"
    if len(held) == len(pool):
        fix = "For rows to train on, give it --wrong-only."
        raise InputError(f"{cause}, which leaves none to train on. {fix}", held[0].row.place)
    if held:
        log.warning("%s  %s, so they are dropped.", held[0].row.place, cause)
    return _less(pool, held), held


def _refuse_training_rows(held: list[_Ranked]) -> None:
    for ranked in held:
        if ranked.split == "train":
            cause = "`pawl eval` took this row from the training split, so it cannot be held out."
            raise InputError(f"{cause} Hold out other rows.", ranked.row.place)


def _less(pool: list[_Ranked], taken: list[_Ranked]) -> list[_Ranked]:
    keys = {ranked.row.key for ranked in taken}
    return [ranked for ranked in pool if ranked.row.key not in keys]


def _rows(pool: list[_Ranked]) -> tuple[Row, ...]:
    return tuple(ranked.row for ranked in pool)


def _load_suite(source: str, data: DataConfig, templating: Templating | None, exact: bool) -> list[_Ranked]:
    """A suite may be on another task. If it lacks the columns of the run's templates, its prompts stand as written."""
    own = data.model_copy(update={"subset": None, "revision": None, "split_by": None})
    needed = Templates(data.prompt, data.system, templating).variables
    first = read_records(source, columns=needed | {"prompt"}, split=data.eval_split, encoding=data.encoding)[0]
    if not all(find_column(first.values, column) for column in needed):
        own = own.model_copy(update={"prompt": None, "system": None})
    return _load(source, source, data.eval_split, own, templating, exact)


def _load(
    source: Iterable[Any], name: str, split: str, data: DataConfig, templating: Templating | None, exact: bool
) -> list[_Ranked]:
    templates = Templates(data.prompt, data.system, templating)
    choice: dict[str, Any] = {"subset": data.subset, "split": split, "revision": data.revision}
    records = read_records(source, columns=templates.columns, name=name, encoding=data.encoding, **choice)
    ranked, origin = [], f"{name} {source}" if isinstance(source, str) else name
    for index, record in enumerate(records):
        taken_from = record.values.get(SPLIT_COLUMN) or None
        values = _as_first_written(record.values, source) if SPLIT_COLUMN in record.values else record.values
        row = templates.apply(values, record.place, key=f"{origin}#{index}")
        rank = exact_key(templates.inputs(row))
        keys = (prompt_key(row), rank) if exact else likenesses(row)
        if data.split_by is not None:
            if not has_column(row.values, data.split_by):
                raise missing_column("data.split_by", data.split_by, row.values, row.place)
            rank = exact_key([data.split_by, column_value(row.values, data.split_by)])
            keys = (*keys, rank)
        ranked.append(_Ranked(row, rank, keys, taken_from))
    return ranked if exact or data.split_by else _ranked_together(ranked)


def _as_first_written(values: Mapping[str, Any], source: Iterable[Any]) -> dict[str, Any]:
    """Of a row that `pawl eval` wrote."""
    own = {column: value for column, value in values.items() if not column.startswith(EVAL_PREFIX)}
    if isinstance(source, str) and source.lower().endswith(".csv"):
        return {unescaped(column): unescaped(value) for column, value in own.items()}
    return own


def _ranked_together(pool: list[_Ranked]) -> list[_Ranked]:
    """Forms of one problem all take the lowest of their ranks. A row that has no other form keeps its own."""
    pool = list(pool)
    for members in alike([ranked.likenesses[-1:] for ranked in pool]):
        rank = min(pool[index].rank for index in members)
        for index in members:
            if pool[index].rank != rank:
                pool[index] = replace(pool[index], rank=rank)
    return pool


def _hold_out(
    pool: list[_Ranked], setting: str, size: int | None, default: int, default_limit: int, from_top: bool = False
) -> list[_Ranked]:
    if size is not None and size >= len(pool):
        raise InputError(f"data.{setting} is {size}, which leaves none of the {len(pool)} rows to train on. Lower it.")
    size, limit = (min(default, default_limit), default_limit) if size is None else (size, len(pool) - 1)
    held = _take(pool, size, limit, from_top)
    if len(held) < size / 2:
        cause = "rows with the same prompt or data.split_by value stay together"
        log.warning("Only %d rows are held out for data.%s, not %d, because %s.", len(held), setting, size, cause)
    return held


def _take(pool: list[_Ranked], size: int, limit: int, from_top: bool = False) -> list[_Ranked]:
    """Whole ranks from one end until there are `size` rows, but never over `limit`."""
    ranks, count = set(), 0
    for rank, rows in sorted(Counter(ranked.rank for ranked in pool).items(), reverse=from_top):
        if count >= size or count + rows > limit:
            break
        ranks.add(rank)
        count += rows
    return [ranked for ranked in pool if ranked.rank in ranks]


def _without_leaks(pool: list[_Ranked], held: list[_Ranked]) -> list[_Ranked]:
    taken = {key for ranked in held for key in ranked.likenesses}
    leaks = [ranked.row.place for ranked in pool if not taken.isdisjoint(ranked.likenesses)]
    if len(leaks) == len(pool):
        raise InputError("Every training row is also held out, so none is left to train on. Hold out other rows.")
    if leaks:
        cause = "a held-out row has the same prompt or data.split_by value"
        places = ", ".join(leaks[:3]) + (", ..." if len(leaks) > 3 else "")
        log.warning("Dropped %d of %d training rows, because %s: %s", len(leaks), len(pool), cause, places)
    return [ranked for ranked in pool if taken.isdisjoint(ranked.likenesses)]


def _hash(rows: Sequence[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(as_json(dict(row.values)).encode())
    return digest.hexdigest()
