"""Kernels with gradients: each is paired with its backward kernel, and keeps as little as that needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from pawl.model.kernels.operands import Norm, PackedBatch, Rotation, Scoring
from pawl.model.kernels.plain import Kernels


class Prologue(Protocol):
    """A cheap function of [tokens, width], for a projection to run on its input."""

    def forward(self, x: Tensor) -> Tensor: ...

    def backward(self, x: Tensor, outer: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Normalise:
    kernels: Kernels
    norm: Norm

    def __call__(self, x: Tensor) -> Tensor:
        return paired(self.forward, lambda x, outer: [self.backward(x, outer)], x)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.norm(x[:, None], self.norm)[:, 0]

    def backward(self, x: Tensor, outer: Tensor) -> Tensor:
        return self.kernels.norm_backward(x[:, None], self.norm, None, outer.contiguous()[:, None])[:, 0]


@dataclass(frozen=True)
class Activate:
    kernels: Kernels
    activation: str
    is_gated: bool
    """Then the first half of the input is activated, and multiplies the second."""

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.gate(*self._halves(x), self.activation)[:, 0]

    def backward(self, x: Tensor, outer: Tensor) -> Tensor:
        return self.kernels.gate_backward(*self._halves(x), self.activation, outer[:, None]).flatten(1)

    def _halves(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        half = x.shape[1] // 2
        return (x[:, None, :half], x[:, None, half:]) if self.is_gated else (x[:, None], None)


def add(kernels: Kernels, x: Tensor, other: Tensor, scale: float) -> Tensor:
    return torch.add(x, other, alpha=scale) if is_trained(x, other) else kernels.add(x, other, scale)


def norm(kernels: Kernels, x: Tensor, weights: Norm | None, rotation: Rotation | None = None) -> Tensor:
    if weights is None and rotation is None:
        return x
    if weights is None and is_trained(x):
        return _Rotate.apply(x, kernels, rotation)
    return paired(
        lambda x: kernels.norm(x, weights, rotation),
        lambda x, outer: [kernels.norm_backward(x, weights, rotation, outer)],
        x,
    )


def gate(kernels: Kernels, gates: Tensor, x: Tensor, activation: str) -> Tensor:
    return paired(
        lambda gates, x: kernels.gate(gates, x, activation),
        lambda gates, x, outer: kernels.gate_backward(gates, x, activation, outer).unbind(1),
        gates,
        x,
    )


def attend(kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, batch: PackedBatch, scoring: Scoring) -> Tensor:
    if not is_trained(q, k, v):
        return kernels.attend(q, k, v, batch, scoring)[0]
    # As a view, `v` would keep the projection's whole output alive.
    return _Attend.apply(q, k, v.contiguous(), kernels, batch, scoring)


def convolve(kernels: Kernels, x: Tensor, weight: Tensor, batch: PackedBatch) -> Tensor:
    return paired(
        lambda x: kernels.convolve(x, weight, batch),
        lambda x, outer: [kernels.convolve_backward(x, weight, batch, outer)],
        x,
    )


def delta_rule(kernels: Kernels, inputs: list[Tensor], batch: PackedBatch) -> Tensor:
    return paired(
        lambda *inputs: kernels.delta_rule(list(inputs), batch),
        lambda *tensors: kernels.delta_rule_backward(list(tensors[:-1]), batch, tensors[-1]),
        *inputs,
    )


def paired(forward: Callable[..., Tensor], backward: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Tensor:
    """`backward` takes the inputs and then the result's gradient, and returns theirs."""
    return _Paired.apply(forward, backward, *inputs) if is_trained(*inputs) else forward(*inputs)


def is_trained(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, forward: Callable[..., Tensor], backward: Any, *inputs: Tensor) -> Tensor:
        context.save_for_backward(*inputs)
        context.run = backward
        return forward(*inputs)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.run(*context.saved_tensors, outer.contiguous())


class _Rotate(torch.autograd.Function):
    """Keeps nothing."""

    @staticmethod
    def forward(context: Any, x: Tensor, kernels: Kernels, rotation: Rotation) -> Tensor:
        context.kernels, context.rotation = kernels, rotation
        return kernels.norm(x, None, rotation)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        outer = outer.contiguous()
        return context.kernels.norm_backward(outer, None, context.rotation, outer), None, None


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, kernels: Kernels, *plan: Any) -> Tensor:
        output, kept = kernels.attend(q, k, v, *plan)
        context.save_for_backward(q, k, v, output, kept)
        context.kernels, context.plan = kernels, plan
        return output

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, kept = context.saved_tensors
        gradients = context.kernels.attend_backward(inputs, output, kept, *context.plan, outer.contiguous())
        return *gradients, None, None, None
