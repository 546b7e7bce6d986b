"""Adapters out to every rank and gradients back, each in one collective. Every rank calls on its model's thread."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pawl.model.lora import Adapter, Lora, tensors

Outline = Mapping[str, tuple[torch.Size, torch.Size, float]]
"""An adapter less its numbers."""


def outline_of(adapter: Adapter) -> Outline:
    return {path: (lora.down.shape, lora.up.shape, lora.alpha) for path, lora in adapter.items()}


def send_adapter(adapter: Adapter, device: torch.device) -> None:
    if adapter:
        dist.broadcast(
            torch.cat([tensor.detach().flatten() for tensor in tensors(adapter)]).to(device, torch.float32), 0
        )


def receive_adapter(outline: Outline, device: torch.device) -> Adapter:
    if not outline:
        return {}
    shapes = [shape for down, up, _ in outline.values() for shape in (down, up)]
    dist.broadcast(flat := torch.empty(sum(shape.numel() for shape in shapes), device=device), 0)
    parts = _parts(flat, shapes)
    return {path: Lora(next(parts), next(parts), alpha) for path, (*_, alpha) in outline.items()}


def sum_gradients(adapter: Adapter) -> None:
    """Leaves the sum over all ranks on rank 0's `adapter`. A rank that had nothing to train adds zeros."""
    own = list(tensors(adapter))
    flat = torch.cat([(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad).flatten() for tensor in own])
    dist.reduce(flat, 0)
    for tensor, gradient in zip(own, _parts(flat, [tensor.shape for tensor in own]), strict=True):
        tensor.grad = gradient


def _parts(flat: Tensor, shapes: Sequence[torch.Size]) -> Iterator[Tensor]:
    parts = flat.split([shape.numel() for shape in shapes])
    return (part.view(shape).clone() for part, shape in zip(parts, shapes, strict=True))
