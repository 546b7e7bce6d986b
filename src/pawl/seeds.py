"""Every random choice follows from the run's seed and a position, so a checkpoint needs no random state."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def row_index(draw: int, rows: int, seed: int) -> int:
    """Which row the run's `draw`th prompt is. Each epoch takes every row once, in an order of its own."""
    epoch, position = divmod(draw, rows)
    return int(_order(rows, seed, epoch)[position])


@lru_cache(maxsize=2)
def _order(rows: int, seed: int, epoch: int) -> NDArray[np.uint64]:
    # Unlike NumPy's shuffles, its raw bit streams are promised not to change between versions.
    return np.random.PCG64(derive_seed(seed, "epoch", epoch)).random_raw(rows).argsort(kind="stable").astype(np.uint64)


def first_drawn(rows: Sequence[T], most: int, seed: int) -> list[T]:
    """The rows of the first draws, none of them twice."""
    return [rows[row_index(draw, len(rows), seed)] for draw in range(min(len(rows), most))]
