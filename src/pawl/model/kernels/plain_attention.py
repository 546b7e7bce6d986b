"""Attention through PyTorch's own kernel, a few queries at a time, each time over only the keys that they can see."""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pawl.model.kernels.operands import Scoring
from pawl.model.packed import PackedBatch
from pawl.model.paged import BLOCK_TOKENS, Chunk, PagedBatch
from pawl.model.trie import Indices

_CHUNKS_AT_ONCE = 8
"""More read a shared prompt less often, but score more of each other's keys, which are then hidden."""


def _queries_at_once(device: torch.device) -> int:
    return 128 if device.type == "cpu" else 1024


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """`visible` is [queries, keys]. The heads that share a key become further queries on it."""
    count, heads, width = q.shape
    repeats = heads // k.shape[1]
    queries = q.unflatten(1, (-1, repeats)).permute(1, 2, 0, 3).reshape(1, -1, repeats * count, width)
    keys, values, visible = k.transpose(0, 1)[None], v.transpose(0, 1)[None], visible.repeat(repeats, 1)
    if scoring.softcap:  # which the fused kernel lacks
        scores = torch.tanh((queries @ keys.mT).float() * (scoring.scale / scoring.softcap)) * scoring.softcap
        output = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1).to(v.dtype) @ values
    else:
        output = scaled_dot_product_attention(queries, keys, values, visible, scale=scoring.scale)
    return output.reshape(heads, count, width).transpose(0, 1)


def _tiles(batch: PackedBatch, window: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Queries, the keys that any of them sees, and which sees which."""
    size, everyone = _queries_at_once(batch.device), torch.arange(len(batch.tokens), device=batch.device)
    for first in range(0, len(everyone), size):
        queries = slice(first, first + size)
        is_seen = batch.host_ends[: first + size] > first
        if window:
            is_seen &= batch.host_positions[: first + size] > batch.host_positions[queries].min() - window
        keys = torch.from_numpy(np.flatnonzero(is_seen)).to(batch.device, non_blocking=True)
        rows = everyone[queries, None]
        visible = (keys <= rows) & (rows < batch.ends[keys])
        if window:
            visible &= batch.positions[queries, None] - window < batch.positions[keys]
        yield queries, keys, visible


def attend(q: Tensor, k: Tensor, v: Tensor, batch: PackedBatch, scoring: Scoring) -> Tensor:
    output = q.new_empty(q.shape)
    for queries, keys, visible in _tiles(batch, scoring.window):
        output[queries] = _attend(q[queries], k[keys], v[keys], visible, scoring)
    return output


def attend_backward(inputs: list[Tensor], batch: PackedBatch, scoring: Scoring, outer: Tensor) -> list[Tensor]:
    q, k, v = (tensor.detach() for tensor in inputs)
    to_q, to_k, to_v = q.new_empty(q.shape), *(t.new_zeros(t.shape, dtype=torch.float32) for t in (k, v))
    for queries, keys, visible in _tiles(batch, scoring.window):
        leaves = [q[queries].requires_grad_(), k[keys].requires_grad_(), v[keys].requires_grad_()]
        with torch.enable_grad():
            output = _attend(leaves[0], leaves[1], leaves[2], visible, scoring)
        to_q[queries], keys_part, values_part = torch.autograd.grad(output, leaves, outer[queries])
        to_k.index_add_(0, keys, keys_part.float())
        to_v.index_add_(0, keys, values_part.float())
    return [to_q, to_k.to(k.dtype), to_v.to(v.dtype)]


class _Slots(NamedTuple):
    """Some of a list of slots, all in one slab."""

    slab: Tensor
    members: Tensor
    blocks: Tensor
    offsets: Tensor


class _Tile(NamedTuple):
    queries: slice
    keys: Tensor
    """Among those that the pass reads."""
    positions: Tensor
    """Of the keys."""
    on_path: Tensor
    """[chunks, keys]"""
    chunks: Tensor
    """[queries] Which of those each query belongs to."""


class _Plan:
    """The index tensors that all the layers of a pass share."""

    def __init__(self, batch: PagedBatch) -> None:
        self._storage = batch.storage
        contexts = [_context(chunk) for chunk in batch.chunks]
        read = np.unique(np.concatenate(contexts))
        self.writes, self.reads = self._by_slab(batch.slots), self._by_slab(read)
        owners = np.repeat(np.arange(len(contexts)), [len(chunk.tokens) for chunk in batch.chunks])
        self.tiles: list[_Tile] = []
        first = 0
        while first < len(owners):
            end = int(np.searchsorted(owners, owners[first] + _CHUNKS_AT_ONCE))
            end = min(end, first + _queries_at_once(batch.storage.device))
            paths = contexts[owners[first] : owners[end - 1] + 1]
            slots = np.unique(np.concatenate(paths))
            positions, on_path = np.empty(len(slots), np.int64), np.zeros((len(paths), len(slots)), bool)
            for number, path in enumerate(paths):
                places = np.searchsorted(slots, path)
                positions[places], on_path[number, places] = np.arange(len(path)), True
            arrays = np.searchsorted(read, slots), positions, on_path, owners[first:end] - owners[first]
            self.tiles.append(_Tile(slice(first, end), *map(self._tensor, arrays)))
            first = end

    def _by_slab(self, slots: Indices) -> list[_Slots]:
        found, first = [], 0
        blocks, offsets = np.divmod(slots, BLOCK_TOKENS)
        for slab in self._storage.slabs:
            members = np.flatnonzero((first <= blocks) & (blocks < first + len(slab)))
            if len(members):
                found.append(_Slots(slab, *map(self._tensor, (members, blocks[members] - first, offsets[members]))))
            first += len(slab)
        return found

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self._storage.device)


def _context(chunk: Chunk) -> Indices:
    """The slot of each position."""
    blocks, starts, counts = np.asarray(chunk.table).reshape(-1, 3).T
    return np.repeat(blocks * BLOCK_TOKENS - starts, counts) + np.arange(counts.sum())


_PLANS: WeakKeyDictionary[PagedBatch, _Plan] = WeakKeyDictionary()


def attend_paged(q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, layer: int, scoring: Scoring) -> Tensor:
    if batch not in _PLANS:
        _PLANS[batch] = _Plan(batch)
    plan, new = _PLANS[batch], torch.stack([k, v], dim=1)
    for slab, members, blocks, offsets in plan.writes:
        slab[:, layer][blocks, :, :, offsets] = new[members]
    context = torch.cat([slab[:, layer][blocks, :, :, offsets] for slab, _, blocks, offsets in plan.reads])
    output = q.new_zeros(q.shape)
    for tile in plan.tiles:
        here = batch.positions[tile.queries, None]
        visible = tile.on_path[tile.chunks] & (tile.positions <= here)
        if scoring.window:
            visible &= here - scoring.window < tile.positions
        keys, values = context.index_select(0, tile.keys).unbind(1)
        output[tile.queries] = _attend(q[tile.queries], keys, values, visible, scoring)
    return output
