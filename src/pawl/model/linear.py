"""Products with a weight that never changes."""

import os
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pawl.model.kernels.operands import Update
from pawl.model.kernels.plain import Kernels
from pawl.model.lora import shape_of, weight_of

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
