"""FSDP2 over the frozen base: each rank keeps a slice of every decoder layer, and they gather one layer at a time.

The adapter is not among the model's parameters, so FSDP never sees a gradient. All that it asks is that every rank
runs the same number of forward and backward passes.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from pawl.errors import InputError


def shard(model: Any, device: torch.device) -> None:
    """`model` is in main memory, and only this rank's part goes to `device`. Embeddings and head stay whole."""
    decoder, mesh = model.get_decoder(), init_device_mesh(device.type, (dist.get_world_size(),))
    layers = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise InputError("This model's layers cannot be told apart, so it cannot be sharded.", "train.shard_base")
    for layer in layers:
        fully_shard(layer, mesh=mesh, ignored_params=_small_parameters(layer))
    model.to(device)
    whole = {parameter for parameter in decoder.parameters() if not hasattr(parameter, "device_mesh")}
    fully_shard(decoder, mesh=mesh, ignored_params=whole)  # as the root, which fetches the next layer ahead of time


def _small_parameters(layer: nn.Module) -> set[nn.Parameter]:
    """Norms, biases and convolutions stay whole, so that the fast path can read them once."""
    taps = {module.weight for module in layer.modules() if isinstance(module, nn.Conv1d)}
    return {parameter for parameter in layer.parameters() if parameter.ndim == 1 or parameter in taps}
