"""Cutting attention over a trie into small dense problems.

One mask over a whole pack would cost the square of its length. A tile instead takes a few neighbouring branches and
only the keys on their paths, with those that they share listed once. Tiles of like size are padded into a block,
which is one call to the attention kernel. Training, prefill and decoding all use this.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pawl.model.trie import Branch, Indices, shared_length

_MAX_BRANCHES = 32
_KEY_COST = 6
"""Reading a key takes as long as scoring it against this many queries."""
_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Sizes:
    """What suits a device. A pair is a query and a key."""

    tile_queries: int
    block_pairs: int
    call_pairs: int
    """The wasted pairs that take as long as one more call to the kernel."""


CPU = Sizes(tile_queries=64, block_pairs=2**17, call_pairs=2_000)
GPU = Sizes(tile_queries=512, block_pairs=2**24, call_pairs=1_000_000)


@dataclass(frozen=True, slots=True)
class Tiles:
    """One tile or, with a leading axis, a block of them."""

    queries: Indices
    """[queries] Which of the pass's tokens ask."""
    query_positions: Indices
    horizons: Indices
    """[queries, branches] A query sees those keys of each branch whose position is below this."""
    keys: Indices
    """[keys] The slots to read."""
    key_positions: Indices
    key_branches: Indices
    """[keys] The branch of the tile that first needed each key."""

    @property
    def is_padding(self) -> NDArray[np.bool_]:
        """[keys]"""
        return self.key_positions == _NEVER


def plan_blocks(branches: Sequence[Branch], sizes: Sizes) -> list[Tiles]:
    tiles = _tiles(branches, sizes.tile_queries, _branches_per_tile(branches))
    blocks: list[list[Tiles]] = [[]]
    keys = useful = 0
    for tile in sorted(tiles, key=lambda tile: (len(tile.queries), len(tile.keys))):
        area = len(tile.queries) * len(tile.keys)
        keys, useful = max(keys, len(tile.keys)), useful + area
        padded = (len(blocks[-1]) + 1) * len(tile.queries) * keys
        if blocks[-1] and padded > min(sizes.block_pairs, 1.15 * useful + min(sizes.call_pairs, useful)):
            blocks.append([])
            keys, useful = len(tile.keys), area
        blocks[-1].append(tile)
    return [_stack(block) for block in blocks]


def _branches_per_tile(branches: Sequence[Branch]) -> int:
    """More read a shared prompt less often, but score more of each other's keys, which the mask then hides."""
    shared = [0, *(shared_length(first.path, second.path) for first, second in pairwise(branches))]
    distinct, queries = sum(len(b.path) for b in branches) - sum(shared), sum(len(b.tokens) for b in branches)
    if queries > len(branches):
        return _MAX_BRANCHES if distinct == queries else 8  # the second have histories of their own
    counts = (_MAX_BRANCHES, 16, 8, 4, 2, 1)
    return min(counts, key=lambda n: (distinct + sum(shared[::n])) * (_KEY_COST + min(n, len(branches))))


def _tiles(branches: Sequence[Branch], max_queries: int, max_branches: int) -> Iterator[Tiles]:
    pieces: list[tuple[Indices, int]] = []
    first = count = 0
    for branch in branches:
        start = branch.start
        while start < len(branch.path):
            end = min(len(branch.path), start + max_queries - count)
            pieces.append((branch.path[:end], start))
            count, start = count + end - start, end
            if count == max_queries or len(pieces) == max_branches:
                yield _tile(pieces, first)
                pieces, first, count = [], first + count, 0
    if pieces:
        yield _tile(pieces, first)


def _tile(pieces: list[tuple[Indices, int]], first_query: int) -> Tiles:
    """Each piece is a path, and the position from which its tokens are queries."""
    keys, key_positions, query_positions = [], [], []
    reach = np.zeros((len(pieces), _MAX_BRANCHES), np.int64)  # how far each piece's path follows each earlier one's
    for index, (path, start) in enumerate(pieces):
        shared = shared_length(pieces[index - 1][0], path) if index else 0
        reach[index] = np.minimum(reach[index - 1], shared)
        reach[index, index] = _NEVER
        keys.append(path[shared:])
        key_positions.append(np.arange(shared, len(path)))
        query_positions.append(np.arange(start, len(path)))
    positions = np.concatenate(query_positions)
    return Tiles(
        queries=np.arange(first_query, first_query + len(positions)),
        query_positions=positions,
        horizons=np.minimum(reach.repeat([len(piece) for piece in query_positions], axis=0), positions[:, None] + 1),
        keys=np.concatenate(keys),
        key_positions=np.concatenate(key_positions),
        key_branches=np.arange(len(pieces)).repeat([len(piece) for piece in keys]),
    )


def _stack(tiles: list[Tiles]) -> Tiles:
    """Pad by repeating a tile's last query and last key, so that no row is empty and no unwritten slot is read."""
    queries = max(len(tile.queries) for tile in tiles)
    keys = _round_up(max(len(tile.keys) for tile in tiles))

    def padded(name: str, size: int) -> Indices:
        return np.stack([getattr(tile, name).take(np.arange(size), axis=0, mode="clip") for tile in tiles])

    is_padding = np.arange(keys) >= np.array([len(tile.keys) for tile in tiles])[:, None]
    return Tiles(
        queries=padded("queries", queries),
        query_positions=padded("query_positions", queries),
        horizons=padded("horizons", queries),
        keys=padded("keys", keys),
        key_positions=np.where(is_padding, _NEVER, padded("key_positions", keys)),
        key_branches=padded("key_branches", keys),
    )


def _round_up(keys: int) -> int:
    """A GPU's kernel copies a mask whose rows are no multiple of 8. A CPU's is compiled anew for each size."""
    unit = max(16, 2 ** (keys.bit_length() - 4))
    return -(-keys // unit) * unit
