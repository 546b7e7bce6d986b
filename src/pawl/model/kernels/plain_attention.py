"""Attention in plain PyTorch, a few queries at a time; and linear attention: a convolution, then the delta rule."""

from collections.abc import Callable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention, silu, softplus

from pawl.model.kernels.operands import BLOCK_TOKENS, Chunk, Gates, PackedBatch, PagedBatch, Scoring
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


Scan = Callable[[list[Tensor], Tensor], tuple[Tensor, Tensor]]

_SPAN = 64
"""The tokens that a scan takes in one set of products."""


def activated(gates: Gates) -> list[Tensor]:
    """The log-decay and beta, in float32."""
    rate = gates.log_rate.float().exp()
    return [-rate * softplus(gates.decay.float() + gates.bias), gates.beta.float().sigmoid()]


def convolve(x: Tensor, weight: Tensor, batch: PackedBatch) -> Tensor:
    inputs = pad(x.float(), (0, 0, 1, 0))  # row 0 is what comes before a sequence
    parents, rows = pad(batch.parents + 1, (1, 0)), batch.parents + 1
    total = inputs[1:] * weight[-1]
    for tap in reversed(range(len(weight) - 1)):
        total = total + inputs.index_select(0, rows) * weight[tap]
        rows = parents[rows]
    return silu(total).to(x.dtype)


def convolve_paged(x: Tensor, weight: Tensor, batch: PagedBatch, layer: int) -> Tensor:
    history, channels = len(weight) - 1, x.shape[1]
    output, part = x.new_zeros(x.shape), slice(history * channels)
    for chunks, rows in _by_length(batch):
        before = _read(chunks, layer, part, batch).view(-1, history, channels)
        inputs = torch.cat([before, x[rows].float()], dim=1)
        total = torch.stack([inputs[:, tap : tap + rows.shape[1]] * weight[tap] for tap in range(len(weight))]).sum(0)
        output[rows] = silu(total).to(x.dtype)
        _write(chunks, layer, part, inputs[:, -history:])
    return output


def delta_rule(inputs: list[Tensor], batch: PackedBatch, scan: Scan) -> Tensor:
    """Segments at one depth of the trie are scanned together, each from the last state of the one before it."""
    firsts, counts, befores = batch.segments.T
    depths = np.zeros(len(firsts), np.int64)
    for segment, before in enumerate(befores):
        depths[segment] = 0 if before < 0 else depths[before] + 1

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(batch.device, non_blocking=True)

    # Rows are padded with a token of zeros, which leaves the state as it is.
    padded = [torch.cat([tensor, torch.zeros_like(tensor[:1])]) for tensor in _with_value_heads(inputs)]
    tokens, heads, width = inputs[2].shape
    states = inputs[3].new_zeros(1, heads, inputs[1].shape[2], width)
    previous, outputs, orders = np.array([-1]), [], []
    for depth in range(depths.max() + 1):
        level = np.flatnonzero(depths == depth)
        steps = np.arange(counts[level].max())
        rows = np.where(steps < counts[level, None], firsts[level, None] + steps, tokens)
        picked = on_device(rows.reshape(-1))
        forked = states.index_select(0, on_device(np.searchsorted(previous, befores[level])))
        output, states = scan([tensor.index_select(0, picked).unflatten(0, rows.shape) for tensor in padded], forked)
        outputs.append(output.flatten(0, 1))
        orders.append(rows.reshape(-1))
        previous = level
    return torch.cat(outputs).index_select(0, on_device(np.concatenate(orders).argsort()[:tokens]))


def delta_rule_paged(inputs: list[Tensor], batch: PagedBatch, layer: int) -> Tensor:
    inputs = _with_value_heads(inputs)
    (_, heads, key_width), v = inputs[1].shape, inputs[2]
    output, part = v.new_zeros(v.shape), slice(-heads * key_width * v.shape[2], None)
    for chunks, rows in _by_length(batch):
        before = _read(chunks, layer, part, batch).view(len(chunks), heads, key_width, -1)
        output[rows], after = scan([tensor[rows] for tensor in inputs], before)
        _write(chunks, layer, part, after)
    return output


def scan(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """Within a span, what each token writes depends linearly on what the earlier ones wrote: a triangular system."""
    outputs = []
    for span in zip(*(tensor.transpose(1, 2).float().split(_SPAN, dim=2) for tensor in inputs), strict=True):
        q, k, v, log_decay, beta = span
        elapsed = log_decay.cumsum(dim=-1)[..., None]
        is_later = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1)
        fading = (elapsed - elapsed.mT).masked_fill(is_later, -torch.inf).exp()
        written = beta[..., None] * (v - elapsed.exp() * (k @ state))
        if q.shape[2] > 1:
            overlaps = (beta[..., None] * (k @ k.mT) * fading).tril(-1)
            identity = torch.eye(q.shape[2], device=q.device)
            written = torch.linalg.solve_triangular(overlaps + identity, written, upper=False)
        outputs.append(elapsed.exp() * (q @ state) + (q @ k.mT * fading) @ written)
        state = elapsed[:, :, -1:].exp() * state + (k * fading[:, :, -1, :, None]).mT @ written
    return torch.cat(outputs, dim=2).transpose(1, 2).to(inputs[2].dtype), state


def _with_value_heads(inputs: list[Tensor]) -> list[Tensor]:
    q, k, v, *gates = inputs
    repeats = v.shape[1] // k.shape[1]
    return [q.repeat_interleave(repeats, dim=1), k.repeat_interleave(repeats, dim=1), v, *gates]


def _by_length(batch: PagedBatch) -> list[tuple[list[Chunk], Tensor]]:
    """Chunks of one length, and the rows of their tokens as [chunks, length]."""
    alike: dict[int, dict[Chunk, int]] = {}
    first = 0
    for chunk in batch.chunks:
        alike.setdefault(len(chunk.tokens), {})[chunk] = first
        first += len(chunk.tokens)
    device = batch.storage.device
    return [
        (list(firsts), torch.as_tensor(np.add.outer(list(firsts.values()), np.arange(length)), device=device))
        for length, firsts in alike.items()
    ]


def _read(chunks: list[Chunk], layer: int, part: slice, batch: PagedBatch) -> Tensor:
    nothing = torch.zeros(batch.storage.shape.state_width, device=batch.storage.device)
    return torch.stack([(nothing if chunk.source is None else chunk.source[layer])[part] for chunk in chunks])


def _write(chunks: list[Chunk], layer: int, part: slice, states: Tensor) -> None:
    for chunk, state in zip(chunks, states, strict=True):
        assert chunk.target is not None
        chunk.target[layer, part] = state.flatten()
