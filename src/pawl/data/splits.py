"""The three-way split: rows to train on, rows to watch during training, and rows that confirm the result.

Rows are ranked by a hash of their content. Confirm rows come from one end of the ranking and watch rows from the
other. So neither a seed nor the order of the file matters, and a new row can only push held-out rows into training.
"""

import hashlib
import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pawl.config.settings import DataConfig
from pawl.data.prompts import Templates, Templating
from pawl.data.readers import read_records
from pawl.data.records import find_column, missing_column
from pawl.episode import Row
from pawl.errors import InputError

log = logging.getLogger(__name__)

CONFIRM_ROWS = 400
WATCH_ROWS = 100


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


def load_splits(
    data: DataConfig,
    *,
    watch: bool,
    rows: Iterable[Any] | None = None,
    eval_rows: Iterable[Any] | None = None,
    suites: Iterable[str] = (),
    templating: Templating | None = None,
) -> Splits:
    """`rows` and `eval_rows` stand in for `data.train` and `data.eval`. `watch` asks for the default watch rows."""
    source, eval_source = data.train if rows is None else rows, data.eval if eval_rows is None else eval_rows
    if source is None:
        raise InputError("There are no prompts. Set data.train to a file or to hf://owner/name.")
    pool = _load(source, "rows", data.split, data, templating)

    if eval_source is None or data.eval_size == 0:
        confirm, pool = _hold_out(pool, "eval_size", data.eval_size, CONFIRM_ROWS, len(pool) // 2)
        pool = _without_leaks(pool, confirm)
    else:
        confirm = _load(eval_source, "eval_rows", data.eval_split, data, templating)
        pool = _without_leaks(pool, confirm)
        confirm, _ = _take(confirm, data.eval_size or len(confirm), len(confirm))

    loaded = {suite: _load_suite(suite, data, templating) for suite in dict.fromkeys(suites)}
    pool = _without_leaks(pool, [ranked for suite in loaded.values() for ranked in suite])

    watch_size = data.watch_size if watch else data.watch_size or 0
    watched, pool = _hold_out(pool, "watch_size", watch_size, WATCH_ROWS, len(pool) // 5, from_top=True)
    pool = _without_leaks(pool, watched)
    return Splits(_rows(pool), _rows(watched), _rows(confirm), {name: _rows(suite) for name, suite in loaded.items()})


def prompt_key(row: Row) -> bytes:
    """Equal for rows that ask the same thing."""
    return _key([row.identity] if row.identity else (message["content"] for message in row.messages))


def _rows(pool: list[_Ranked]) -> tuple[Row, ...]:
    return tuple(ranked.row for ranked in pool)


def _load_suite(source: str, data: DataConfig, templating: Templating | None) -> list[_Ranked]:
    """A suite may be on another task. If it lacks the columns of the run's templates, its prompts stand as written."""
    own = data.model_copy(update={"subset": None, "revision": None, "split_by": None})
    needed = Templates(data.prompt, data.system, templating).variables
    first = read_records(source, columns=needed | {"prompt"}, split=data.eval_split)[0]
    if not all(find_column(first.values, column) for column in needed):
        own = own.model_copy(update={"prompt": None, "system": None})
    return _load(source, source, data.eval_split, own, templating)


def _load(
    source: Iterable[Any], name: str, split: str, data: DataConfig, templating: Templating | None
) -> list[_Ranked]:
    templates = Templates(data.prompt, data.system, templating)
    records = read_records(
        source, columns=templates.columns, name=name, subset=data.subset, split=split, revision=data.revision
    )
    ranked = []
    for record in records:
        row = templates.apply(record.values, record.place)
        keys = [prompt_key(row), _key(templates.inputs(row))]
        if data.split_by is not None:
            if (column := find_column(row.values, data.split_by)) is None:
                raise missing_column("data.split_by", data.split_by, row.values, row.place)
            keys.append(_key([data.split_by, row.values[column]]))
        ranked.append(_Ranked(row, keys[-1], tuple(keys)))
    return ranked


def _hold_out(
    pool: list[_Ranked], setting: str, size: int | None, default: int, default_limit: int, from_top: bool = False
) -> tuple[list[_Ranked], list[_Ranked]]:
    if size is not None and size >= len(pool):
        raise InputError(f"data.{setting} is {size}, which leaves none of the {len(pool)} rows to train on. Lower it.")
    size, limit = (min(default, default_limit), default_limit) if size is None else (size, len(pool) - 1)
    held, rest = _take(pool, size, limit, from_top)
    if len(held) < size / 2:
        cause = "rows with the same prompt or data.split_by value stay together"
        log.warning("Only %d rows are held out for data.%s, not %d, because %s.", len(held), setting, size, cause)
    return held, rest


def _take(pool: list[_Ranked], size: int, limit: int, from_top: bool = False) -> tuple[list[_Ranked], list[_Ranked]]:
    """Whole ranks from one end until there are `size` rows, but never over `limit`; and the rest."""
    ranks, count = set(), 0
    for rank, rows in sorted(Counter(ranked.rank for ranked in pool).items(), reverse=from_top):
        if count >= size or count + rows > limit:
            break
        ranks.add(rank)
        count += rows
    return [ranked for ranked in pool if ranked.rank in ranks], [ranked for ranked in pool if ranked.rank not in ranks]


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


def _key(parts: Iterable[Any]) -> bytes:
    """Equal for values that differ only in case, spacing or how accents are encoded."""
    texts = (part if isinstance(part, str) else _json(part) for part in parts)
    text = "\0".join(" ".join(unicodedata.normalize("NFC", text).casefold().split()) for text in texts)
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _hash(rows: Sequence[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(_json(dict(row.values)).encode())
    return digest.hexdigest()


def _json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=_describe)


def _describe(value: Any) -> Any:
    """A Python caller's rows can hold any object. This is the same in every process."""
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else re.sub(r" at 0x\w+", "", repr(value))
