"""Who attends to whom in one forward pass, as the index tensors and masks that every layer shares."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pawl.model.tiles import CPU, GPU, Tiles, plan_blocks
from pawl.model.trie import Branch, Indices

Store = Callable[[int, Tensor, Tensor], Tensor]
"""Given a layer, slots and their new keys and values, keeps them and returns that layer's whole pool."""


class Heads(NamedTuple):
    """A token's heads lie side by side: its queries, its keys, then as many values."""

    queries: int
    keys: int


class Rows(NamedTuple):
    """Which head vectors each block reads. They are picked one by one, so they land as the kernel wants them."""

    queries: list[Tensor]
    """[tiles, key heads, queries * repeats] The heads that share a key become further queries on it."""
    pairs: list[Tensor]
    """[2, tiles, key heads, keys] Keys, then values."""
    outputs: Tensor
    """[tokens * query heads] Where each result is among those of all the blocks."""


def pick(heads: Tensor, rows: Tensor) -> Tensor:
    """[any, heads, width] to [*rows.shape, width]."""
    return heads.view(-1, heads.shape[-1]).index_select(0, rows.view(-1)).view(*rows.shape, -1)


class Layout:
    """Without a `store`, the pass has the whole trie, and a slot is the index of one of its tokens."""

    def __init__(self, branches: Sequence[Branch], device: torch.device, store: Store | None = None) -> None:
        self.device, self.store = device, store
        self.blocks = plan_blocks(branches, CPU if device.type == "cpu" else GPU)
        self.tokens = self._tensor(np.concatenate([np.asarray(branch.tokens) for branch in branches]))
        self.positions = self._tensor(np.concatenate([np.arange(b.start, len(b.path)) for b in branches]))
        self._slots = self._tensor(np.concatenate([branch.path[branch.start :] for branch in branches]))
        self._rows: dict[Heads, Rows] = {}
        self._masks: dict[tuple[int | None, int, torch.dtype], list[Tensor]] = {}
        self.rotations: dict[Tensor, tuple[Tensor, Tensor]] = {}
        """For the layers to keep their rotary tables in."""

    def rows(self, heads: Heads) -> Rows:
        if heads not in self._rows:
            self._rows[heads] = self._plan_rows(heads)
        return self._rows[heads]

    def context(self, layer: int, joined: Tensor, heads: Heads) -> Iterable[Tensor]:
        """Each block's keys and values, given this pass's own in `joined`, which is [tokens, all heads, width]."""
        pool = self.store(layer, self._slots, joined[:, heads.queries :]) if self.store else joined
        return (pick(pool, pairs) for pairs in self.rows(heads).pairs)

    def masks(self, window: int | None, repeats: int, dtype: torch.dtype) -> list[Tensor]:
        """For each block, what to add to its scores: [tiles, 1, queries * repeats, keys]."""
        if (kind := (window, repeats, dtype)) not in self._masks:
            hidden = (self._hidden(index, window).repeat_interleave(repeats, 1) for index in range(len(self.blocks)))
            self._masks[kind] = [torch.zeros_like(h, dtype=dtype).masked_fill_(h, -torch.inf)[:, None] for h in hidden]
        return self._masks[kind]

    def _hidden(self, block: int, window: int | None) -> Tensor:
        hidden = self._off_path(self.blocks[block])
        return hidden if window is None else hidden | (self._distance(self.blocks[block]) >= window)

    def _off_path(self, block: Tiles) -> Tensor:
        """[tiles, queries, keys] Whether a key is off a query's path."""
        horizons, branches = self._tensor(block.horizons), self._tensor(block.key_branches[:, None])
        reach = horizons.gather(2, branches.expand(-1, horizons.shape[1], -1))
        return self._tensor(block.key_positions[:, None]) >= reach

    def _distance(self, block: Tiles) -> Tensor:
        """[tiles, queries, keys] How many positions back a key is."""
        return self._tensor(block.query_positions)[:, :, None] - self._tensor(block.key_positions[:, None])

    def _plan_rows(self, heads: Heads) -> Rows:
        per_token, repeats = heads.queries + 2 * heads.keys, heads.queries // heads.keys
        per_slot = 2 * heads.keys if self.store else per_token
        query_heads = np.arange(heads.queries).reshape(heads.keys, 1, repeats)
        pair_heads = self._tensor(np.arange(per_slot - 2 * heads.keys, per_slot).reshape(2, 1, heads.keys, 1))
        queries = [block.queries[:, None, :, None] * per_token + query_heads for block in self.blocks]
        return Rows(
            [self._tensor(rows).flatten(2) for rows in queries],
            [self._tensor(self._keys(block))[:, None] * per_slot + pair_heads for block in self.blocks],
            self._tensor(np.unique(np.concatenate(queries, axis=None), return_index=True)[1]),
        )

    def _keys(self, block: Tiles) -> Indices:
        return block.keys

    def _tensor(self, array: Indices) -> Tensor:
        return torch.as_tensor(array, device=self.device)


class StrideLayout(Layout):
    """Up to `steps` passes in a row, each with one token of every path, and all with the same shapes.

    A layer's context is gathered from the pool once, with room for the keys to come. After the first pass, all that
    changes is in `tokens` and `step`. Both are on the device, so a pass needs nothing from the host.
    """

    store: Store

    def __init__(
        self, paths: Sequence[Branch], ends: Sequence[int], steps: int, device: torch.device, store: Store
    ) -> None:
        """`paths` are stored but for their one token. One that runs past its position in `ends` stays there."""
        self.steps, self._stored = steps, paths[0].path[0]
        future = -1 - np.arange(len(paths) * steps).reshape(-1, steps)  # in place of slots
        extended = [Branch(np.concatenate([b.path, f]), b.tokens) for b, f in zip(paths, future, strict=True)]
        super().__init__(extended, device, store)  # as for the last pass
        self.size = sum(block.keys.size for block in self.blocks)
        """The tokens in each layer's context."""
        self.step = torch.zeros(1, dtype=torch.long, device=device)
        self._starts, self._ends = self.positions - (steps - 1), self._tensor(np.asarray(ends))
        self._sights = [(self._off_path(block), self._distance(block)) for block in self.blocks]
        self._contexts: dict[int, tuple[Tensor, list[Tensor]]] = {}
        self._places: Tensor | None = None
        self._places_now: Tensor | None = None

    def begin(self) -> None:
        """Call this before each pass."""
        self.positions = torch.minimum(self._starts + self.step, self._ends)
        self._masks, self.rotations, self._places_now = {}, {}, None

    def context(self, layer: int, joined: Tensor, heads: Heads) -> Iterable[Tensor]:
        entries = joined[:, heads.queries :]
        if layer not in self._contexts:
            pairs = self.rows(heads).pairs
            pool = self.store(layer, self.step[:0], entries[:0])
            whole = pick(pool, torch.cat([rows.view(-1) for rows in pairs]))
            parts = whole.split([rows.numel() for rows in pairs])
            self._contexts[layer] = whole, [part.view(*rows.shape, -1) for part, rows in zip(parts, pairs, strict=True)]
        if self._places is None:
            self._places = self._tensor(self._plan_places(heads))
        if self._places_now is None:
            self._places_now = self._places.index_select(1, self.step)[:, 0]
        whole, blocks = self._contexts[layer]
        whole.index_put_((self._places_now,), entries)
        return blocks

    def keep(self, paths: Sequence[int], steps: Sequence[int], slots: Sequence[int]) -> None:
        """Put in each of `slots` what that step computed for that path."""
        if slots and self._places is not None:
            rows, targets = self._places[paths, steps], self._tensor(np.asarray(slots))
            for layer, (whole, _) in self._contexts.items():
                self.store(layer, targets, pick(whole, rows))

    def _hidden(self, block: int, window: int | None) -> Tensor:
        hidden, at_last = self._sights[block]
        distance = at_last + (self.step - (self.steps - 1))
        return hidden | (distance < 0) if window is None else hidden | (distance < 0) | (distance >= window)

    def _keys(self, block: Tiles) -> Indices:
        return np.where(block.keys < 0, self._stored, block.keys)  # hidden keys must still be finite

    def _plan_places(self, heads: Heads) -> Indices:
        """[paths, steps, 2 * key heads] Where in a layer's context each new key and value goes."""
        places, first = np.empty((len(self.tokens) * self.steps, 2 * heads.keys), np.int64), 0
        for block in self.blocks:
            rows = first + np.arange(2 * heads.keys * block.keys.size).reshape(2, len(block.keys), heads.keys, -1)
            tile, key = np.nonzero((block.keys < 0) & ~block.is_padding)
            places[-1 - block.keys[tile, key]] = rows[:, tile, :, key].reshape(len(tile), -1)
            first += rows.size
        return places.reshape(-1, self.steps, 2 * heads.keys)
