"""The model's linear layers: products with a weight that never changes, under whichever adapter is in use.

Layers that read the same input, such as those for queries, keys and values, are one projection: one large product
and one pair of LoRA's small ones. They also share the mask of LoRA's dropout.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, pad
from transformers.pytorch_utils import Conv1D

from pawl.model.kernels.autograd import Prologue
from pawl.model.kernels.operands import Update
from pawl.model.kernels.plain import Kernels
from pawl.model.lora import Adapter, shape_of, weight_of

# oneDNN keeps a kernel of half a megabyte for each of the last 1,024 shapes, and most shapes never come again.
for _setting in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_setting, "256")


class Linear(Protocol):
    def forward(self, x: Tensor, update: Update | None = None) -> Tensor:
        """[tokens, inputs] to [tokens, outputs]."""

    def backward(self, outer: Tensor) -> Tensor:
        """`outer @ weight`."""


class Dense:
    """Reads the layer's weight at each call: that of a sharded base is there only while its layer runs."""

    def __init__(self, layer: Any, kernels: Kernels) -> None:
        self.layer, self.kernels = layer, kernels

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs]"""
        return weight_of(self.layer)

    def forward(self, x: Tensor, update: Update | None = None) -> Tensor:
        return self.kernels.linear(x, self.weight, self.layer.bias, update)

    def backward(self, outer: Tensor) -> Tensor:
        return self.kernels.matmul(outer, self.weight)


class Joined(Dense):
    """Layers with the same input, as one product. Their own weights become views of its weight."""

    def __init__(self, layers: Sequence[Any], kernels: Kernels) -> None:
        super().__init__(nn.Linear(1, 1, bias=False, device="meta"), kernels)
        self._parts = layers
        weights = [weight_of(layer) for layer in layers]
        if any(layer.bias is not None for layer in layers):
            biases = [w.new_zeros(len(w)) if x.bias is None else x.bias for x, w in zip(layers, weights, strict=True)]
            self.layer.bias = nn.Parameter(torch.cat(biases), requires_grad=False)
        self._hold(torch.cat(weights).contiguous())

    def compact(self) -> None:
        """Keep the weight as the kernels prefer. The layers' own `forward` may not work after this."""
        self._hold(self.kernels.stored(self.weight))

    def _hold(self, weight: Tensor) -> None:
        self.layer.weight = nn.Parameter(weight, requires_grad=False)
        for layer, part in zip(self._parts, weight.split([shape_of(layer)[0] for layer in self._parts]), strict=True):
            layer.weight.data = part.T if isinstance(layer, Conv1D) else part


class SideBySide:
    """Layers with the same input, whose weights cannot be joined."""

    def __init__(self, parts: Sequence[Linear], widths: list[int]) -> None:
        self._parts, self._widths = parts, widths

    def forward(self, x: Tensor, update: Update | None = None) -> Tensor:
        output = torch.cat([part.forward(x) for part in self._parts], dim=1)
        return output if update is None else output.addmm_(update.low, update.up.T)

    def backward(self, outer: Tensor) -> Tensor:
        first, *others = map(lambda part, share: part.backward(share), self._parts, outer.split(self._widths, dim=1))
        return sum(others, first)


_RANK_MULTIPLE = 16


class Factors(NamedTuple):
    """A projection's share of an adapter. It adds `x @ down.T @ up.T`."""

    down: Tensor
    """[rank, inputs]"""
    up: Tensor
    """[outputs, rank]"""


class Projection:
    def __init__(self, layers: Mapping[str, Any]) -> None:
        self._widths = {path: shape_of(layer)[0] for path, layer in layers.items()}
        self.factors: Factors | None = None
        self.dropout = 0.0

    def factors_of(self, adapter: Adapter, dtype: torch.dtype) -> Factors | None:
        """Gradients flow back from them to `adapter`."""
        loras = {path: adapter[path] for path in self._widths if path in adapter}
        if not loras:
            return None
        down = torch.cat([lora.down for lora in loras.values()])
        ups = {path: lora.up * lora.scale for path, lora in loras.items()}
        up = torch.block_diag(*(ups.get(path, down.new_zeros(width, 0)) for path, width in self._widths.items()))
        if padding := -len(down) % _RANK_MULTIPLE:
            down, up = pad(down, (0, 0, 0, padding)), pad(up, (0, padding))
        return Factors(down.to(dtype), up.to(dtype))

    def _kept(self, x: Tensor) -> Tensor:
        """Dropout's mask, with its scale. Checkpointing needs it twice, and does not restore the generator of MPS."""
        return dropout(torch.ones(x.shape, device="cpu" if x.is_mps else x.device, dtype=x.dtype), self.dropout).to(x)


@contextmanager
def applying(projections: Sequence[Projection], factors: Iterable[Factors | None], rate: float = 0.0) -> Iterator[None]:
    """`rate` is that of LoRA's dropout."""
    for projection, own in zip(projections, factors, strict=True):
        projection.factors, projection.dropout = own, rate
    try:
        yield
    finally:
        for projection in projections:
            projection.factors = None


class PlainProjection(Projection):
    """On the plain path: LoRA around a layer's own `forward`, whatever that does."""

    def __init__(self, path: str, layer: Any) -> None:
        super().__init__({path: layer})
        self._base, layer.forward = layer.forward, self

    def __call__(self, x: Tensor) -> Tensor:
        if self.factors is None:
            return self._base(x)
        down, up = (factor.to(x.dtype) for factor in self.factors)  # some architectures widen an input
        rows = x.reshape(-1, x.shape[-1])
        low = (rows * self._kept(rows) if self.dropout else rows) @ down.T
        return self._base(rows).addmm_(low, up.T).view(*x.shape[:-1], -1)


class FusedProjection(Projection):
    """On the fast path. A norm or a gate `before` it is run again in the backward pass, so its result is not kept."""

    def __init__(self, layers: Mapping[str, Any], linear: Linear, kernels: Kernels, before: Prologue | None) -> None:
        super().__init__(layers)
        self.linear, self._kernels, self._before = linear, kernels, before

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, inputs] to [tokens, outputs]."""
        down, up = self.factors or (None, None)
        if torch.is_grad_enabled() and (x.requires_grad or (up is not None and up.requires_grad)):
            return _Project.apply(self, x, down, up)
        return self.forward(x, down, up)[0]

    def forward(self, x: Tensor, down: Tensor | None, up: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The result, LoRA's low-rank activations, and dropout's mask."""
        inputs = self._before.forward(x) if self._before else x
        if down is None or up is None:
            return self.linear.forward(inputs), None, None
        kept = self._kept(inputs) if self.dropout else None
        low = self._kernels.linear(inputs if kept is None else inputs * kept, down)
        return self.linear.forward(inputs, Update(low, up)), low, kept

    def backward(self, saved: Sequence[Any], outer: Tensor, needs_input: bool) -> tuple[Tensor | None, ...]:
        """The gradients of `x`, `down` and `up`."""
        (x, down, up, low, kept), matmul = saved, self._kernels.matmul
        to_x, to_down, to_up = self.linear.backward(outer) if needs_input else None, None, None
        if down is not None:
            inputs, to_low = self._before.forward(x) if self._before else x, matmul(outer, up)
            to_down, to_up = matmul(to_low.T, inputs if kept is None else inputs * kept), matmul(low.T, outer).T
            if to_x is not None:
                to_x = matmul(to_low, down, into=to_x) if kept is None else to_x.addcmul_(matmul(to_low, down), kept)
        return self._before.backward(x, to_x) if self._before and to_x is not None else to_x, to_down, to_up


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, projection: FusedProjection, x: Tensor, down: Tensor | None, up: Tensor | None) -> Tensor:
        output, low, kept = projection.forward(x, down, up)
        context.projection = projection
        context.save_for_backward(x, down, up, low, kept)
        return output

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.projection.backward(context.saved_tensors, outer, context.needs_input_grad[1])
