"""LoRA: adapters as plain tensors, laid over a base that never changes."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True, eq=False)
class Lora:
    """One layer's update: `alpha / rank * up @ down`."""

    down: Tensor
    """[rank, inputs]; PEFT's A."""
    up: Tensor
    """[outputs, rank]; PEFT's B."""
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


Adapter = Mapping[str, Lora]
"""By the layer's path in the model."""

BASE: Adapter = {}
"""The model with no adapter."""


def weight_of(layer: Any) -> Tensor:
    """A linear layer's weight as [outputs, inputs]. GPT-2 stores it the other way round."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def shape_of(layer: Any) -> tuple[int, int]:
    """Outputs and inputs. A quantised layer's weight has another shape."""
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


def fresh_adapter(layers: Mapping[str, Any], rank: int, alpha: float, seed: int) -> Adapter:
    """An adapter that changes nothing yet, started as PEFT starts one."""
    generator = torch.Generator().manual_seed(seed)
    adapter = {}
    for path, layer in layers.items():
        outputs, inputs = shape_of(layer)
        down = (torch.rand(rank, inputs, generator=generator) * 2 - 1) / math.sqrt(inputs)
        adapter[path] = Lora(down, torch.zeros(outputs, rank), alpha)
    return adapter


def copy_adapter(adapter: Adapter, device: torch.device, dtype: torch.dtype) -> Adapter:
    def copied(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, dtype, copy=True)

    return {path: Lora(copied(lora.down), copied(lora.up), lora.alpha) for path, lora in adapter.items()}


def highest_rank(*adapters: Adapter) -> int:
    return max((lora.rank for adapter in adapters for lora in adapter.values()), default=0)


def tensors(adapter: Adapter) -> Iterable[Tensor]:
    return (tensor for lora in adapter.values() for tensor in (lora.down, lora.up))


def digest(adapter: Adapter) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors(adapter):
        hashed.update(tensor.detach().cpu().numpy().tobytes())
    return hashed.hexdigest()
