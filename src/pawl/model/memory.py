"""What a job needs in memory, worked out from the model's shape, and the sizes that `auto` then chooses."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from pawl.model import hardware
from pawl.model.architectures import cache_shape, is_tested
from pawl.model.logprobs import chunk_logits
from pawl.model.lora import linear_layers, shape_of
from pawl.model.quantized import BYTES_PER_WEIGHT, bits_of, quantized_layers

_LIBRARIES = 500 * 2**20
_CPU_KERNELS = 128 * 2**20
BYTES_PER_ADAPTER_NUMBER = 5 * 4
"""Each is held five times: weight, gradient, AdamW's two moments, the sampler's copy."""


@dataclass(frozen=True)
class MemoryEstimate:
    """All in bytes."""

    on_cpu: bool
    memory: int
    weights: int
    cache_per_token: int
    cache_per_sequence: int
    """A hybrid model's recurrent state."""
    activations_per_token: int
    """What the backward pass needs, over all layers."""
    checkpointed_per_token: int
    """The same with gradient checkpointing: each layer's input, and one layer in full."""

    @classmethod
    def of(cls, model: Any, device: torch.device, dtype: torch.dtype, memory: int | None = None) -> "MemoryEstimate":
        """`model` may be a meta model. `memory` is for a device that is not at hand."""
        config, size, memory = model.config.get_text_config(), dtype.itemsize, memory or hardware.total_memory(device)
        layers, width, cache = config.num_hidden_layers, config.hidden_size, cache_shape(config)
        sides = sum(sum(shape_of(layer)) for layer in linear_layers(model).values())
        experts = sum(sum(p.shape[1:]) for name, p in model.named_parameters() if "experts" in name and p.ndim == 3)
        sides += experts * (getattr(config, "num_experts_per_tok", 0) or 0)
        # What is kept goes with the widths of the products' two sides. The fast path computes part of it again.
        activations = int((0.8 if is_tested(model) and not cache.recurrent_layers else 1.25) * size * sides)
        narrow = {layer.weight: math.prod(shape_of(layer)) for layer in quantized_layers(model).values()}
        weights = size * sum(_held_here(p).numel() for p in model.parameters() if p not in narrow)
        if bits := bits_of(model.config):  # the layer that is running is also there in full
            weights += int(BYTES_PER_WEIGHT[bits] * sum(narrow.values())) + size * max(narrow.values(), default=0)
        return cls(
            on_cpu=device.type == "cpu",
            memory=memory,
            weights=weights,
            cache_per_token=cache.bytes_per_token(dtype),
            cache_per_sequence=cache.bytes_per_state,
            activations_per_token=activations,
            checkpointed_per_token=layers * width * size + 2 * activations // layers,
        )

    @property
    def head(self) -> int:
        return 6 * chunk_logits(self.on_cpu)

    @property
    def room(self) -> int:
        """What sampling and training may each use in their turn. The rest is for adapters and fragmentation."""
        return max(0, int(0.6 * (self.memory - self.weights - _LIBRARIES - self.head)))

    @property
    def token_budget(self) -> int:
        """A CPU is at full speed with small packs; a GPU takes what fits, with checkpointing if that is little."""
        smallest, largest = (256, 768) if self.on_cpu else (2048, 16384)
        return max(smallest, min(largest, self.room // self.activations_per_token))

    @property
    def max_batch_size(self) -> int:
        return 64 if self.on_cpu else 512

    @property
    def cache_tokens(self) -> int:
        """Half the room, as the trainer may run while answers are cached. On CUDA the fast path measures instead."""
        return self.room // 2 // max(1, self.cache_per_token)

    def needs_checkpointing(self, tokens: int) -> bool:
        return tokens * self.activations_per_token > self.room

    @property
    def libraries(self) -> int:
        return _LIBRARIES + self.on_cpu * _CPU_KERNELS

    def activations(self, packed_tokens: int, checkpointing: bool) -> int:
        per_token = self.checkpointed_per_token if checkpointing else self.activations_per_token
        return packed_tokens * per_token + self.head

    def peak(self, adapter_size: int, cached_bytes: int, packed_tokens: int, checkpointing: bool) -> int:
        work = max(cached_bytes, self.activations(packed_tokens, checkpointing))
        return self.libraries + self.weights + BYTES_PER_ADAPTER_NUMBER * adapter_size + work


def _held_here(parameter: Any) -> Any:
    return parameter.to_local() if hasattr(parameter, "device_mesh") else parameter
