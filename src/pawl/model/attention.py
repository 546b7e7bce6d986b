"""Attention over a trie of tokens, plugged into `transformers` in place of its own.

The architectures stay as `transformers` defines them. They are given the trie's tokens as one row, each with its own
position, and they hand the `layout` keyword down to here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from pawl.model.layout import Heads, Layout, pick

NAME = "pawl_trie"

ARCHITECTURES = frozenset(
    {"llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "gemma2", "gemma3_text", "phi3", "granite", "gpt2"}
)
"""Each is tested against its own attention. Others can be wrong in silence: some pass no window, some add sinks."""

_Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def attend(
    joined: Tensor, heads: Heads, layer: int, layout: Layout, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    """[tokens, all heads, width] to [1, tokens, query heads * width]."""
    masks = layout.masks(window, heads.queries // heads.keys, joined.dtype)
    # PyTorch's fused kernel has no soft cap, and on a CPU in bfloat16 it takes three times as long as the products.
    by_products = softcap is not None or (joined.is_cpu and joined.dtype == torch.bfloat16)
    kernel = partial(_by_products, scale, softcap) if by_products else partial(_fused, scale)
    output = (_Recomputed.apply if joined.requires_grad else _by_blocks)(joined, heads, layer, layout, kernel, masks)
    return output.view(1, len(joined), -1)


def _by_blocks(
    joined: Tensor, heads: Heads, layer: int, layout: Layout, kernel: _Kernel, masks: list[Tensor]
) -> Tensor:
    rows = layout.rows(heads)
    blocks = zip(rows.queries, layout.context(layer, joined, heads), masks, strict=True)
    outputs = [kernel(pick(joined, queries), pairs, mask).flatten(0, 2) for queries, pairs, mask in blocks]
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, rows.outputs)


class _Recomputed(torch.autograd.Function):
    """Keeps neither the scores nor each tile's copy of its keys, which both grow with the square of the length."""

    @staticmethod
    def forward(context: Any, joined: Tensor, *plan: Any) -> Tensor:
        context.save_for_backward(joined)
        context.plan = plan
        return _by_blocks(joined, *plan)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (joined,), (heads, _, layout, kernel, masks) = context.saved_tensors, context.plan
        rows, width = layout.rows(heads), joined.shape[-1]
        sizes = [queries.numel() for queries in rows.queries]
        padded = gradient.new_zeros(sum(sizes), width).index_copy_(0, rows.outputs, gradient)
        total = joined.new_zeros(joined.numel() // width, width)
        for queries, pairs, mask, outer in zip(rows.queries, rows.pairs, masks, padded.split(sizes), strict=True):
            inputs = pick(joined, queries).requires_grad_(), pick(joined, pairs).requires_grad_()
            with torch.enable_grad():
                output = kernel(*inputs, mask)
            parts = torch.autograd.grad(output, inputs, outer.view(output.shape))
            for index, part in zip((queries, pairs), parts, strict=True):
                total.index_add_(0, index.view(-1), part.reshape(-1, width))
        return total.view(joined.shape), *[None] * len(context.plan)


def _fused(scale: float, queries: Tensor, pairs: Tensor, mask: Tensor) -> Tensor:
    keys, values = pairs.unbind()
    return scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


def _by_products(scale: float, softcap: float | None, queries: Tensor, pairs: Tensor, mask: Tensor) -> Tensor:
    keys, values = pairs.unbind()
    scores = queries @ keys.mT
    if softcap is not None:
        scores, scale = torch.tanh(scores * (scale / softcap)), softcap
    return mask.add(scores, alpha=scale).softmax(dim=-1) @ values


def _for_transformers(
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
    heads, width = Heads(query.shape[1], key.shape[1]), query.shape[3]
    joined = torch.cat([part.squeeze(0).transpose(0, 1) for part in (query, key, value)], dim=1)
    output = attend(joined, heads, module.layer_idx, layout, scaling or width**-0.5, sliding_window, softcap)
    return output.unflatten(2, (-1, width)), None


AttentionInterface.register(NAME, _for_transformers)
