"""What kernels take besides activations: weights, and where the tokens of a training or a sampling pass lie.

A training pass is a trie of tokens in depth-first order, so a token's descendants are the ones that follow it, up to
its `end`. Token `i` therefore attends to token `j` exactly if `j <= i < ends[j]`, which says all that a mask would.

In a sampling pass, compiled kernels find blocks and states by address. So the cache can grow without a copy, and can
be freed and made again, while a captured graph stays valid.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pawl.model.trie import Indices, build_trie
from pawl.types import Tokens

COMPILED_ACTIVATIONS = ("silu", "gelu_pytorch_tanh", "sigmoid")
"""By their names in `transformers`. Any other takes the plain kernel."""

Pass = Callable[[], Tensor]


class Update(NamedTuple):
    """LoRA's part of a product: `low @ up.T`. The rank is a multiple of 16."""

    low: Tensor
    """[tokens, rank]"""
    up: Tensor
    """[outputs, rank]"""


class Norm(NamedTuple):
    """`x / sqrt(mean(x²) + epsilon) * (offset + weight)`, over the last axis."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0
    bias: Tensor | None = None
    """With one, this is LayerNorm: the mean is taken off first, and the bias is added last."""


class Rotation(NamedTuple):
    """Both are [tokens, half]. Features `i` and `half + i` of a head turn together; those past `2 * half` stay."""

    cos: Tensor
    sin: Tensor


class Scoring(NamedTuple):
    """A score is `softcap * tanh(scale * x / softcap)`, or with no cap `scale * x`."""

    scale: float
    softcap: float = 0.0
    window: int = 0
    """In attention, a query sees only keys that are fewer positions back than this. 0 is no limit."""


class Gates(NamedTuple):
    """The delta rule's gates, before their activations."""

    decay: Tensor
    """[tokens, value heads] The state is multiplied by `exp(-exp(log_rate) * softplus(decay + bias))`."""
    beta: Tensor
    """[tokens, value heads] Its sigmoid is how much of a token is written to the state."""
    log_rate: Tensor
    """[value heads]"""
    bias: Tensor
    """[value heads]"""


class PackedBatch:
    """Every tensor is int64, and on `device`."""

    def __init__(self, sequences: Sequence[Tokens], device: torch.device) -> None:
        self.device = device
        self._branches, self.paths = build_trie(sequences)
        self.tokens = self._tensor(np.concatenate([branch.tokens for branch in self._branches]))
        self.host_positions = np.concatenate([np.arange(branch.start, len(branch.path)) for branch in self._branches])
        self.positions = self._tensor(self.host_positions)
        self.host_ends = np.empty(len(self.tokens), np.int64)
        for branch in self._branches:
            self.host_ends[branch.path] = branch.path[-1] + 1
        self.ends = self._tensor(self.host_ends)

    @cached_property
    def parents(self) -> Tensor:
        """[tokens] The token before each, or -1."""
        return self._tensor(self._parents)

    @cached_property
    def segments(self) -> Indices:
        """[segments, 3] The runs of tokens between forks: first token, count, and the segment before, or -1."""
        parents, tokens = self._parents, np.arange(len(self._parents))
        is_first = (parents != tokens - 1) | (parents < 0)
        is_first[parents[is_first] + 1] = True
        firsts = tokens[is_first]
        owners = np.cumsum(is_first) - 1
        before = np.where(parents[firsts] < 0, -1, owners[parents[firsts]])
        return np.stack([firsts, np.diff(firsts, append=len(tokens)), before], axis=1)

    @cached_property
    def _parents(self) -> Indices:
        return np.concatenate([np.append(-1, branch.path)[branch.start : -1] for branch in self._branches])

    def _tensor(self, array: Indices) -> Tensor:
        return torch.as_tensor(array, dtype=torch.long, device=self.device)


BLOCK_TOKENS = 16
TILE_QUERIES = 32


@dataclass(frozen=True)
class CacheShape:
    """What a model keeps of the tokens that it has seen."""

    attention_layers: int
    key_heads: int
    head_width: int
    recurrent_layers: int = 0
    state_width: int = 0
    """Of one recurrent layer: its convolution's last inputs, [taps - 1, channels], then [heads, key, value]."""

    @property
    def block(self) -> tuple[int, ...]:
        """Keys, then values. Kernels may order the last two axes as suits them."""
        return self.attention_layers, 2, self.key_heads, BLOCK_TOKENS, self.head_width

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        return prod(self.block) // BLOCK_TOKENS * dtype.itemsize

    @property
    def bytes_per_state(self) -> int:
        return self.recurrent_layers * self.state_width * 4


class Storage:
    """The cache's memory. Blocks are numbered through a list of slabs, none of which ever moves."""

    def __init__(self, shape: CacheShape, device: torch.device, dtype: torch.dtype) -> None:
        self.shape, self.device, self.dtype = shape, device, dtype
        self.slabs: list[Tensor] = []
        self.addresses = np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self.addresses)

    def grow(self, blocks: int) -> None:
        """They are not cleared: a kernel must not trust what lies past a block's last token."""
        slab = torch.empty(blocks, *self.shape.block, device=self.device, dtype=self.dtype)
        self.slabs.append(slab)
        self.addresses = np.append(self.addresses, slab.data_ptr() + np.arange(blocks) * (slab.nbytes // blocks))

    def new_state(self) -> Tensor:
        return torch.empty(self.shape.recurrent_layers, self.shape.state_width, device=self.device, dtype=torch.float32)


@dataclass(frozen=True, slots=True, eq=False)
class Chunk:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    """The position of the first."""
    table: "array[int]"
    """The sequence's blocks, three numbers each: the block, its first token's position, and how many tokens count.

    A block may be shared with a sequence that uses more of it, so any entry can be short. The table reaches at least
    to the chunk's last token.
    """
    slots: Sequence[int]
    """For each token, `block * BLOCK_TOKENS + offset` to write its key and value to, or -1 if they are there."""
    source: Tensor | None = None
    """The recurrent state before the chunk, unless it starts the sequence."""
    target: Tensor | None = None
    """Where the state after it goes. Either it is `source`, which then no other chunk reads, or it is new."""


class PagedBatch:
    """A chunk may attend to keys that another writes in the same pass, so a layer must store them all first.

    Every tensor is int64. `rows` pads a batch of single tokens with rows of zeros, which kernels must skip: they read
    nothing, write nothing to the cache, and their output can be anything.
    """

    def __init__(self, chunks: Sequence[Chunk], storage: Storage, rows: int = 0) -> None:
        self.chunks, self.storage = chunks, storage
        self.longest = max((len(chunk.tokens) for chunk in chunks), default=1)

        entries = np.frombuffer(bytearray().join(chunk.table for chunk in chunks), np.int64).reshape(-1, 3)
        entries[:, 0] = storage.addresses[entries[:, 0]]
        self._table = torch.from_numpy(entries).to(storage.device, non_blocking=True)

        tokens: list[tuple[int, int, int]] = []
        tiles, runs = [], []
        table = self._table.data_ptr()
        for chunk in chunks:
            first, count = len(tokens), len(chunk.tokens)
            for done in range(0, count, TILE_QUERIES):
                queries = min(TILE_QUERIES, count - done)
                tiles.append((first + done, queries, chunk.start + done, table, len(chunk.table) // 3))
            runs.append((first, count, _address(chunk.source), _address(chunk.target)))
            tokens += zip(chunk.tokens, range(chunk.start, chunk.start + count), chunk.slots, strict=True)
            table += len(chunk.table) * chunk.table.itemsize
        ids, positions, self.slots = np.array(tokens, np.int64).reshape(-1, 3).T
        blocks, offsets = np.divmod(self.slots, BLOCK_TOKENS)
        writes = np.stack([np.where(self.slots < 0, 0, storage.addresses[blocks]), offsets], axis=1)

        columns = {"ids": (ids, 1), "positions": (positions, 1), "writes": (writes, 2)}
        parts = [_padded(*column, rows) for column in (*columns.values(), (tiles, 5), (runs, 4))]
        self.data = torch.from_numpy(np.concatenate(parts)).to(storage.device, non_blocking=True)
        """All the tensors below. To replay a graph on another batch, copy that batch's over it."""
        views = self.data.split([len(part) for part in parts])
        self.tokens, self.positions = views[:2]
        self.writes = views[2].view(-1, 2)
        """[tokens, 2] The address of the block to write to, or 0, and the offset in it."""
        self.tiles = views[3].view(-1, 5)
        """[tiles, 5] Up to TILE_QUERIES tokens of one chunk: the first's row, their count, the first's position, the
        address of the chunk's table, and its entries. In that table each block is given by its address."""
        self.runs = views[4].view(-1, 4)
        """[chunks, 4] The first token's row, the count, and the addresses of the source and target states, or 0."""


def _address(state: Tensor | None) -> int:
    return 0 if state is None else state.data_ptr()


def _padded(values: object, width: int, rows: int) -> np.ndarray:
    flat = np.asarray(values, np.int64).reshape(-1)
    return np.concatenate([flat, np.zeros(max(0, rows * width - len(flat)), np.int64)])
