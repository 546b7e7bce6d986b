"""The two halves of a Llama-like layer, in half the operators that `transformers` spends on them.

The architecture still builds the model and runs its layers: only the `forward` of these blocks is replaced.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from pawl.model.attention import attend
from pawl.model.layout import Heads, Layout
from pawl.model.projections import Layer

_FAMILIES = ("Llama", "Qwen2", "Qwen3", "Qwen3Moe", "Mistral", "Granite", "Gemma2", "Gemma3")


def _attention(
    block: Any,
    project: Layer,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *,
    layout: Layout,
    **_: Any,
) -> tuple[Tensor, None]:
    config, width = block.config, block.head_dim
    heads = Heads(config.num_attention_heads, config.num_key_value_heads)
    joined = project(hidden_states).view(hidden_states.shape[1], -1, width)
    if hasattr(block, "q_norm"):
        queries, keys, values = joined.split([heads.queries, heads.keys, heads.keys], dim=1)
        joined = torch.cat([block.q_norm(queries), block.k_norm(keys), values], dim=1)
    if (angles := position_embeddings[0]) not in layout.rotations:
        layout.rotations[angles] = _rotation(*position_embeddings, heads)
    cos, sin = layout.rotations[angles]
    joined = (joined * cos).addcmul_(joined.roll(width // 2, dims=-1), sin)
    window = getattr(config if config.model_type == "mistral" else block, "sliding_window", None)
    softcap = block.attn_logit_softcapping if config.model_type == "gemma2" else None
    return block.o_proj(attend(joined, heads, block.layer_idx, layout, block.scaling, window, softcap)), None


def _rotation(cos: Tensor, sin: Tensor, heads: Heads) -> tuple[Tensor, Tensor]:
    """From [1, tokens, width] to [tokens, all heads, width]. Values turn by nothing, so all heads go in one step."""
    first, second = sin.chunk(2, dim=-1)
    is_value = (torch.arange(heads.queries + 2 * heads.keys, device=cos.device) >= sum(heads))[:, None]
    signed = torch.cat([-first, second], dim=-1)
    return cos[0, :, None].masked_fill(is_value, 1), signed[0, :, None].masked_fill(is_value, 0)


def _feed_forward(block: Any, project: Layer, x: Tensor) -> Tensor:
    both = project(x)
    if both.requires_grad and getattr(block.config, "hidden_act", None) == "silu":
        return block.down_proj(_SwiGlu.apply(both))
    gate, up = both.chunk(2, dim=-1)
    return block.down_proj(block.act_fn(gate) * up)


class _SwiGlu(torch.autograd.Function):
    """Keeps only its input."""

    @staticmethod
    def forward(context: Any, both: Tensor) -> Tensor:
        context.save_for_backward(both)
        gate, up = both.chunk(2, dim=-1)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> Tensor:
        (both,) = context.saved_tensors
        gradient = torch.empty_like(both)
        (gate, up), (to_gate, to_up) = both.chunk(2, dim=-1), gradient.chunk(2, dim=-1)
        torch.mul(outer, silu(gate), out=to_up)
        torch.ops.aten.silu_backward(outer * up, gate, grad_input=to_gate)
        return gradient


_BLOCKS: dict[str, tuple[tuple[str, ...], Callable[..., Any]]] = {
    **{f"{family}Attention": (("q_proj", "k_proj", "v_proj"), _attention) for family in _FAMILIES},
    **{f"{family}MLP": (("gate_proj", "up_proj"), _feed_forward) for family in _FAMILIES},
}


def first_layers(block: nn.Module) -> tuple[str, ...]:
    """The names of the layers that read the block's input. Empty, unless it is a block that can be fused."""
    return _BLOCKS[type(block).__name__][0] if type(block).__name__ in _BLOCKS else ()


def fused_forward(block: nn.Module, project: Layer) -> Callable[..., Any]:
    """`project` gives the outputs of the block's first layers, side by side."""
    return partial(_BLOCKS[type(block).__name__][1], block, project)
