"""Cutting attention over a trie into small dense problems.

One mask over a whole pack would cost the square of its length. A tile instead takes a few neighbouring branches and
only the keys on their paths, with those that they share listed once. Tiles of like size are padded into a block,
which is one call to the attention kernel. Training, prefill and decoding all use this.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pawl.model.trie import Branch, Indices, shared_length

MAX_BRANCHES = 8
"""In a tile. More would read a shared prompt less often, but score more keys that the mask then hides."""
_KEY_ALIGNMENT = 8  # GPU kernels copy a mask whose rows are not a multiple of this
_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True, slots=True)
class Tiles:
    """One tile or, with a leading axis, a block of them."""

    queries: Indices
    """[queries] Which of the pass's tokens ask."""
    query_positions: Indices
    horizons: Indices
    """[queries, MAX_BRANCHES] A query sees those keys of each branch whose position is below this."""
    keys: Indices
    """[keys] The slots to read."""
    key_positions: Indices
    key_branches: Indices
    """[keys] The branch of the tile that first needed each key."""


def plan_blocks(branches: Sequence[Branch], max_queries: int, call_cost: int) -> list[Tiles]:
    """`call_cost` is the number of wasted query-key pairs that take as long as one more call to the kernel."""
    blocks: list[list[Tiles]] = []
    queries = keys = useful = 0
    for tile in sorted(_tiles(branches, max_queries), key=lambda tile: (len(tile.queries), len(tile.keys))):
        area = len(tile.queries) * len(tile.keys)
        queries, keys, useful = len(tile.queries), max(keys, len(tile.keys)), useful + area
        if blocks and (len(blocks[-1]) + 1) * queries * keys <= 1.15 * useful + call_cost:
            blocks[-1].append(tile)
        else:
            blocks.append([tile])
            keys, useful = len(tile.keys), area
    return [_stack(block) for block in blocks]


def _tiles(branches: Sequence[Branch], max_queries: int) -> Iterator[Tiles]:
    pieces: list[tuple[Indices, int]] = []
    first = count = 0
    for branch in branches:
        start = branch.start
        while start < len(branch.path):
            end = min(len(branch.path), start + max_queries - count)
            pieces.append((branch.path[:end], start))
            count, start = count + end - start, end
            if count == max_queries or len(pieces) == MAX_BRANCHES:
                yield _tile(pieces, first)
                pieces, first, count = [], first + count, 0
    if pieces:
        yield _tile(pieces, first)


def _tile(pieces: list[tuple[Indices, int]], first_query: int) -> Tiles:
    """Each piece is a path, and the position from which its tokens are queries."""
    keys, key_positions, query_positions = [], [], []
    reach = np.zeros((len(pieces), MAX_BRANCHES), np.int64)  # how far each piece's path follows each earlier one's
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
    keys = -(-max(len(tile.keys) for tile in tiles) // _KEY_ALIGNMENT) * _KEY_ALIGNMENT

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
