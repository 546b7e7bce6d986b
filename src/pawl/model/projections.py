"""The model's linear layers, under whichever adapter is in use.

Layers that read the same input, such as those for queries, keys and values, are one projection: one large product
and one pair of LoRA's small ones. They also share the mask of LoRA's dropout.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout
from transformers.pytorch_utils import Conv1D

from pawl.model.frozen import FrozenLinear, PackedLinear
from pawl.model.lora import Adapter, shape_of

Layer = Callable[[Tensor], Tensor]


class Projection:
    def __init__(self, layers: Mapping[str, Any], kind: type[FrozenLinear] | None) -> None:
        """`layers`, by path, keep their class and their parameters' names. Without a `kind`, also their products."""
        self._widths = {path: shape_of(layer)[0] for path, layer in layers.items()}
        self.base: Layer
        if kind and all(type(layer) in (nn.Linear, Conv1D) for layer in layers.values()):
            self.base = kind.replacing(list(layers.values()))
        else:
            forwards = [layer.forward for layer in layers.values()]
            self.base = forwards[0] if len(forwards) == 1 else partial(_side_by_side, forwards)
        self.current = self.base
        for index, layer in enumerate(layers.values()):
            layer.forward = self if len(layers) == 1 else partial(self._part, index)

    def __call__(self, x: Tensor) -> Tensor:
        return self.current(x)

    def under(self, adapter: Adapter, dtype: torch.dtype, dropout: float, fold: bool) -> Layer:
        """Gradients flow back from the result to `adapter`, unless it is folded into a copy of the weight."""
        if not (loras := {path: adapter[path] for path in self._widths if path in adapter}):
            return self.base
        first = next(iter(loras.values()))
        down, up = first.down, first.up.T
        if len(self._widths) > 1:
            ups = {path: lora.up.T * (lora.scale / first.scale) for path, lora in loras.items()}
            down = torch.cat([lora.down for lora in loras.values()])
            up = torch.block_diag(*(ups.get(path, up.new_zeros(0, width)) for path, width in self._widths.items()))
        update = down.to(dtype).T, up.to(dtype).contiguous(), first.scale
        if fold and isinstance(self.base, PackedLinear):
            return self.base.plus(*update)
        return partial(_adapted, self.base, *update, dropout)

    def _part(self, index: int, x: Tensor) -> Tensor:
        return self(x).split(list(self._widths.values()), dim=-1)[index]


class Adapted:
    """An adapter, made ready for a model's projections. Inside a `with` block they apply it."""

    def __init__(
        self,
        projections: Iterable[Projection],
        adapter: Adapter,
        dtype: torch.dtype,
        dropout: float = 0.0,
        fold: bool = False,
    ) -> None:
        self._layers = [(projection, projection.under(adapter, dtype, dropout, fold)) for projection in projections]

    def __enter__(self) -> None:
        for projection, layer in self._layers:
            projection.current = layer

    def __exit__(self, *_: object) -> None:
        for projection, _layer in self._layers:
            projection.current = projection.base


def _adapted(base: Layer, down: Tensor, up: Tensor, scale: float, rate: float, x: Tensor) -> Tensor:
    if x.dtype != down.dtype:  # some architectures widen an input
        down, up = down.to(x.dtype), up.to(x.dtype)
    rows = x.reshape(-1, x.shape[-1])
    low_rank = (_dropped(rows, rate) if rate else rows).mm(down)
    return base(rows).addmm_(low_rank, up, alpha=scale).view(*x.shape[:-1], -1)


def _dropped(rows: Tensor, rate: float) -> Tensor:
    """Gradient checkpointing needs the same mask twice, and restores the CPU's generator but not that of MPS."""
    return rows * dropout(torch.ones(rows.shape), rate).to(rows) if rows.is_mps else dropout(rows, rate)


def _side_by_side(layers: list[Layer], x: Tensor) -> Tensor:
    return torch.cat([layer(x) for layer in layers], dim=-1)
