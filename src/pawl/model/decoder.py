"""The fast path's decoder: one definition for training and for sampling, written in terms of the kernels.

Activations are [tokens, width], with no batch axis. A `PackedBatch` makes a pass one of training, and a `PagedBatch`
one of sampling. `architectures.py` fills these classes from a `transformers` model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pawl.model.kernels import autograd
from pawl.model.kernels.operands import CacheShape, Gates, Norm, PackedBatch, PagedBatch, Rotation, Scoring
from pawl.model.kernels.plain import Kernels
from pawl.model.kernels.plain_attention import activated
from pawl.model.linear import FusedProjection


@dataclass(frozen=True)
class Context:
    """What every layer of a pass is given."""

    batch: PackedBatch | PagedBatch
    rotations: Sequence[Rotation]


Block = Callable[[Tensor, Context], Tensor]
"""Half a layer, from its norm to what it adds to the residual stream."""


@dataclass(frozen=True)
class Attention:
    kernels: Kernels
    index: int
    """Among the attention layers."""
    inputs: FusedProjection
    output: FusedProjection
    query_heads: int
    key_heads: int
    width: int
    scoring: Scoring
    rotation: int | None
    """Which of the context's."""
    query_norm: Norm | None
    key_norm: Norm | None
    is_gated: bool
    """Then each query head is followed by a gate for its output."""

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        kernels, batch, tokens = self.kernels, context.batch, len(hidden)
        heads = self.inputs(hidden).view(tokens, -1, self.width)
        q, k, v = heads.split([self.query_heads * (1 + self.is_gated), self.key_heads, self.key_heads], dim=1)
        if self.is_gated:
            q, gates = q.unflatten(1, (-1, 2)).unbind(2)
        rotation = None if self.rotation is None else context.rotations[self.rotation]
        q, k = autograd.norm(kernels, q, self.query_norm, rotation), autograd.norm(kernels, k, self.key_norm, rotation)
        if isinstance(batch, PagedBatch):
            output = kernels.attend_paged(q, k, v, batch, self.index, self.scoring)
        else:
            output = autograd.attend(kernels, q, k, v, batch, self.scoring)
        if self.is_gated:
            output = autograd.gate(kernels, gates, output, "sigmoid")
        return self.output(output.view(tokens, -1))


@dataclass(frozen=True)
class GatedDeltaNet:
    """Qwen3.5's linear attention."""

    kernels: Kernels
    index: int
    """Among the recurrent layers."""
    inputs: FusedProjection
    """Queries, keys and values, then the output's gates, beta and the decay."""
    output: FusedProjection
    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: Tensor
    log_rate: Tensor
    decay_bias: Tensor
    query_norm: Norm
    key_norm: Norm
    output_norm: Norm

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        kernels, batch, tokens = self.kernels, context.batch, len(hidden)
        keys, values = self.key_heads * self.key_width, self.value_heads * self.value_width
        x, z, beta, decay = self.inputs(hidden).split([2 * keys + values, values, *[self.value_heads] * 2], dim=1)
        if isinstance(batch, PagedBatch):
            x = kernels.convolve_paged(x, self.taps, batch, self.index)
        else:
            x = autograd.convolve(kernels, x, self.taps, batch)
        q, k, v = x.split([keys, keys, values], dim=1)
        q = autograd.norm(kernels, q.view(tokens, self.key_heads, -1), self.query_norm)
        k = autograd.norm(kernels, k.view(tokens, self.key_heads, -1), self.key_norm)
        v, gates = v.view(tokens, self.value_heads, -1), Gates(decay, beta, self.log_rate, self.decay_bias)
        if isinstance(batch, PagedBatch):
            output = kernels.delta_rule_paged(q, k, v, gates, batch, self.index)
        else:
            output = autograd.delta_rule(kernels, [q, k, v, *activated(gates)], batch)
        output = autograd.gate(kernels, z.view(v.shape), autograd.norm(kernels, output, self.output_norm), "silu")
        return self.output(output.view(tokens, -1))


@dataclass(frozen=True)
class FeedForward:
    up: FusedProjection
    down: FusedProjection
    """With the activation before it."""

    def __call__(self, hidden: Tensor, _: Context) -> Tensor:
        return self.down(self.up(hidden))


@dataclass(frozen=True)
class Experts:
    """The router and the experts take no LoRA, and run as `transformers` has them."""

    norm: autograd.Normalise
    module: Any

    def __call__(self, hidden: Tensor, _: Context) -> Tensor:
        return self.module(self.norm(hidden)[None])[0]


@dataclass(frozen=True)
class Layer:
    kernels: Kernels
    blocks: Sequence[tuple[Block, autograd.Normalise | None]]
    """Each with the norm of its result, if it has one."""
    residual_scale: float

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        for block, norm in self.blocks:
            output = block(hidden, context)
            hidden = autograd.add(self.kernels, hidden, norm(output) if norm else output, self.residual_scale)
        return hidden


@dataclass(frozen=True)
class Decoder:
    embed: Callable[[Tensor, Tensor], tuple[Tensor, list[Rotation]]]
    """From tokens and their positions to the first layer's input, and the context's rotations."""
    run: Callable[[Tensor, Context], Tensor]
    """The layers and the final norm."""
    cache_shape: CacheShape
    can_capture: bool
    """Whether `run` can be a graph."""

    def __call__(self, batch: PackedBatch | PagedBatch) -> Tensor:
        """The final hidden state of each token."""
        hidden, rotations = self.embed(batch.tokens, batch.positions)
        return self.run(hidden, Context(batch, rotations))
