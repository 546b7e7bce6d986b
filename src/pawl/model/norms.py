"""RMSNorm in fewer passes over memory than autograd makes of `transformers`' own."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN_NORMS = {f"{family}RMSNorm" for family in ("Llama", "Qwen2", "Qwen3", "Qwen3Moe", "Mistral", "Phi3", "Granite")}


def fuse_norms(decoder: nn.Module) -> None:
    """For a frozen float32 decoder. The norms keep their class and their weight."""
    for norm in decoder.modules():
        if type(norm).__name__ in _PLAIN_NORMS:
            norm.__dict__["forward"] = partial(_normalise, norm.weight, norm.variance_epsilon)


def _normalise(weight: Any, epsilon: Any, x: Tensor) -> Tensor:
    return _Norm.apply(x, weight, epsilon) if x.requires_grad else torch.rms_norm(x, weight.shape, weight, epsilon)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + epsilon).rsqrt()
        context.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, weight, scale = context.saved_tensors
        gradient = gradient * weight
        along_x = torch.linalg.vecdot(gradient, x)[..., None] * scale.square() / x.shape[-1]
        return gradient.addcmul_(x, along_x, value=-1).mul_(scale), None, None
