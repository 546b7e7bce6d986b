"""Attention over a trie of tokens, plugged into `transformers` in place of its own.

The architectures stay as `transformers` defines them. They are given the trie's tokens as one row, each with its own
position, and they hand the `layout` keyword down to `attend`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from pawl.model.tiles import Tiles, plan_blocks
from pawl.model.trie import Branch, Indices

NAME = "pawl_trie"

ARCHITECTURES = frozenset(
    {"llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "gemma2", "gemma3_text", "phi3", "granite", "gpt2"}
)
"""Each is tested against its own attention. Others can be wrong in silence: some pass no window, some add sinks."""

Store = Callable[[int, Tensor, Tensor], Tensor]
"""Given a layer, slots and their new keys and values, keeps them and returns that layer's whole pool."""


class Layout:
    """One forward pass: its tokens, and who attends to whom. Every layer shares it.

    Without a `store`, the pass has the whole trie, and a slot is the index of one of its tokens.
    """

    def __init__(self, branches: Sequence[Branch], device: torch.device, store: Store | None = None) -> None:
        self.device, self.store = device, store
        max_queries, call_cost = (64, 2_000) if device.type == "cpu" else (512, 1_000_000)
        self.blocks = plan_blocks(branches, max_queries, call_cost)
        self.tokens = self._join([np.asarray(branch.tokens) for branch in branches])
        self.positions = self._join([np.arange(branch.start, len(branch.path)) for branch in branches])
        self.slots = self._join([branch.path[branch.start :] for branch in branches])
        self.keys = self._join([block.keys for block in self.blocks])
        queries = np.concatenate([block.queries.ravel() for block in self.blocks])
        self.queries = self._join([queries])
        self.unpad = self._join([np.unique(queries, return_index=True)[1]])
        self.query_counts = [block.queries.size for block in self.blocks]
        self.key_counts = [block.keys.size for block in self.blocks]
        self._masks: dict[tuple[int | None, int, torch.dtype], list[Tensor]] = {}

    def masks(self, window: int | None, repeats: int, dtype: torch.dtype) -> list[Tensor]:
        """For each block, what to add to its scores: [tiles, 1, queries * repeats, keys]."""
        if (kind := (window, repeats, dtype)) not in self._masks:
            self._masks[kind] = [self._mask(block, *kind) for block in self.blocks]
        return self._masks[kind]

    def _mask(self, block: Tiles, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        horizons, branches, key_positions, query_positions = (
            torch.as_tensor(array, device=self.device)
            for array in (block.horizons, block.key_branches, block.key_positions, block.query_positions)
        )
        hidden = key_positions[:, None] >= horizons.gather(2, branches[:, None].expand(-1, horizons.shape[1], -1))
        if window is not None:  # a window counts positions, not places in the pack
            hidden |= key_positions[:, None] <= query_positions[:, :, None] - window
        mask = torch.zeros(hidden.shape, dtype=dtype, device=self.device).masked_fill_(hidden, -torch.inf)
        return mask.repeat_interleave(repeats, dim=1)[:, None]

    def _join(self, arrays: list[Indices]) -> Tensor:
        return torch.as_tensor(np.concatenate(arrays, axis=None), device=self.device)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width], with fewer heads for keys and values. Returns [1, tokens, heads, width]."""
    heads, kv_heads, width = query.shape[1], key.shape[1], query.shape[3]
    pool = torch.cat([key.transpose(1, 2), value.transpose(1, 2)], dim=2).squeeze(0)  # [slots, 2 * kv_heads, width]
    if layout.store is not None:
        pool = layout.store(module.layer_idx, layout.slots, pool)
    # Without a fused backward pass every score would be kept, so there they are computed again.
    keeps_scores = torch.is_grad_enabled() and (softcap is not None or query.is_mps)
    kernel = partial(checkpoint, _kernel, use_reentrant=False) if keeps_scores else _kernel
    outputs = []
    for queries, pairs, mask in zip(
        query.squeeze(0).transpose(0, 1).index_select(0, layout.queries).split(layout.query_counts),
        pool.index_select(0, layout.keys).split(layout.key_counts),
        layout.masks(sliding_window, heads // kv_heads, query.dtype),
        strict=True,
    ):
        tiles = len(mask)
        # The heads that share a key become further queries on it, so that keys are never repeated.
        folded = queries.view(tiles, -1, kv_heads, heads // kv_heads, width).transpose(1, 2)
        keys, values = pairs.view(tiles, -1, 2 * kv_heads, width).transpose(1, 2).chunk(2, dim=1)
        output = kernel(folded.flatten(2, 3), keys, values, mask, scaling or width**-0.5, softcap)
        outputs.append(output.unflatten(2, folded.shape[2:4]).transpose(1, 2).reshape(-1, heads, width))
    return torch.cat(outputs).index_select(0, layout.unpad)[None], None


def _kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float | None) -> Tensor:
    if softcap is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap + mask
    return scores.softmax(dim=-1, dtype=torch.float32).to(value.dtype) @ value


AttentionInterface.register(NAME, attend)
