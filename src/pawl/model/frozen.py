"""Products with a weight that never changes. This is the one place with CPU-only kernels.

On x86, oneDNN can lay a weight out once for its kernels. With the few rows of a decoding step that is up to three
times faster than PyTorch's default. Its operators are private to PyTorch, so they are tried before they are used.
"""

import os
import platform
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from pawl.model.hardware import is_intel
from pawl.model.lora import weight_of

# oneDNN keeps a kernel of half a megabyte for each of the last 1,024 shapes, and most shapes never come again.
for _setting in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_setting, "256")


class FrozenLinear:
    """`x @ weight.T + bias`, with `weight` as [outputs, inputs]."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    @classmethod
    def replacing(cls, layers: Sequence[Any]) -> Self:
        """One product whose outputs are those of `layers`, side by side. Their weights become views of its own."""
        weights = [weight_of(layer) for layer in layers]
        if len(layers) == 1:
            return cls(weights[0], layers[0].bias)
        weight, bias = torch.cat(weights), None
        if any(layer.bias is not None for layer in layers):
            bias = torch.cat(
                [w.new_zeros(len(w)) if x.bias is None else x.bias for x, w in zip(layers, weights, strict=True)]
            )
        for layer, part in zip(layers, weight.split([len(part) for part in weights]), strict=True):
            layer.weight.data = part
        return cls(weight, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def transposed(self, gradient: Tensor) -> Tensor:
        """`gradient @ weight`."""
        return gradient @ self.weight


class PackedLinear(FrozenLinear):
    """The same through oneDNN."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._packed = _packed(weight)

    @classmethod
    def replacing(cls, layers: Sequence[Any]) -> Self:
        """Keep only the packed copy. Each layer is left with a weight of the right shape, all NaN, in no memory."""
        packed = super().replacing(layers)
        packed.weight = packed._packed
        for layer in layers:
            layer.weight.data = layer.weight.new_full((), torch.nan).expand(layer.weight.shape)
        return packed

    def plus(self, down: Tensor, up: Tensor, scale: float) -> Callable[[Tensor], Tensor]:
        """This layer plus `scale * x @ down @ up`, in a copy of its weight. No gradient passes through it.

        In 16 bits a sum would round the update away, so there `up` stands beside the weight, for further inputs.
        """
        weight = self._packed.to_dense()
        if weight.dtype == torch.float32:
            return partial(_product, _packed(weight.addmm_(up.T, down.T, alpha=scale)), self.bias)
        wide, low_rank, bias = _packed(torch.cat([weight, scale * up.T], dim=1)), _packed(down.T), self.bias
        return lambda x: _product(wide, bias, torch.cat([x, _product(low_rank, None, x)], dim=-1))

    def __call__(self, x: Tensor) -> Tensor:
        return Product.apply(x, self) if x.requires_grad else self.forward(x)

    def forward(self, x: Tensor) -> Tensor:
        return _product(self._packed, self.bias, x)

    def transposed(self, gradient: Tensor) -> Tensor:
        weight = self.weight.to_dense()  # unpacking costs little beside the product, and nothing if it is not packed
        if is_intel():  # PyTorch's default is Intel's library, which is the faster one only on Intel's processors
            return gradient @ weight
        return _product(weight.T, None, gradient)


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)


def _product(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class Product(torch.autograd.Function):
    """Gives a gradient to any layer that has `forward` and `transposed`."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: Any) -> Tensor:
        context.layer = layer
        return layer.forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.transposed(gradient), None


@cache
def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype == torch.float16 or platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    layer, x = torch.nn.Linear(16, 32, dtype=dtype).requires_grad_(False), torch.ones(4, 16, dtype=dtype)
    for tensor in (layer.weight, layer.bias):  # small whole numbers, so that any right kernel is exact
        tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape) % 3)
    plain, gradient = FrozenLinear(layer.weight.clone(), layer.bias), x.repeat(1, 2)
    try:
        packed = PackedLinear.replacing([layer])
        return packed(x).equal(plain(x)) and packed.transposed(gradient).equal(plain.transposed(gradient))
    except (AttributeError, RuntimeError):
        return False
