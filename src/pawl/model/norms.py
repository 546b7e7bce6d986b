"""RMSNorm in fewer passes over memory than autograd makes of `transformers`' own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN_NORMS = {f"{family}RMSNorm" for family in ("Llama", "Qwen2", "Qwen3", "Qwen3Moe", "Mistral", "Phi3", "Granite")}


def fused_norms(decoder: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """A `forward` for each norm of a frozen decoder that has one here."""
    return {norm: partial(_normalise, norm) for norm in decoder.modules() if type(norm).__name__ in _PLAIN_NORMS}


def _normalise(norm: Any, x: Tensor) -> Tensor:
    if x.requires_grad and not x.is_cuda:  # CUDA has a fused backward pass of its own
        return _Norm.apply(x, norm.weight, norm.variance_epsilon)
    return torch.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        context.save_for_backward(x, weight)
        context.epsilon = epsilon
        return torch.rms_norm(x, x.shape[-1:], weight, epsilon)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        (x, weight), dtype = context.saved_tensors, outer.dtype
        x, gradient = x.float(), (outer * weight).float()
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + context.epsilon
        along_x = torch.linalg.vecdot(gradient, x)[..., None] / (mean_square * x.shape[-1])
        return gradient.addcmul_(x, along_x, value=-1).mul_(mean_square.rsqrt()).to(dtype), None, None
