"""How much of a device's memory vLLM gets beside the trainer, and how many answers it then decodes at once."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch

from pawl.errors import InputError

_WORKSPACE = 2 * 2**30
"""vLLM's activations, logits, graphs and adapter slots. An allowance: vLLM measures them only once it has started."""
_SLACK = 2**30
"""For the trainer's kernels, and what its allocator cannot give back."""
_BESIDE_TRAINING = 0.35
"""The most of the free memory that vLLM takes if it may be awake during training, whose packs are sized to 0.6."""
_FEWEST_ANSWERS = 8


@dataclass(frozen=True)
class Memory:
    """Of the device that vLLM runs on, in bytes."""

    total: int
    free: int
    charged: int = 0
    """In use already, and counted against vLLM's share. On a CPU that is the whole process."""


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    weights: int
    """vLLM's copy."""
    least_cache: int
    """For one answer."""
    most_cache: int
    """For all answers at their longest. More would go unused."""
    state_per_answer: int
    """Of a hybrid model's linear-attention layers."""
    trainer: int
    """What the trainer has yet to allocate, and then keeps while vLLM is awake."""
    overlaps_training: bool

    @property
    def least(self) -> int:
        return self.weights + _WORKSPACE + self.least_cache


def vllm_device() -> torch.device:
    """vLLM takes the first visible GPU, wherever the trainer is."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def measure_memory(device: torch.device) -> Memory:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return Memory(total, free)
    system = psutil.virtual_memory()
    return Memory(system.total, system.available, charged=psutil.Process().memory_info().rss)


def require_room(needs: Needs, free: int) -> None:
    """`free` is what the trainer's weights leave."""
    room = _room(needs, free)
    if needs.least > room:
        raise InputError(
            f"vllm-colocate needs {needs.least / 1e9:.1f} GB, of which {needs.weights / 1e9:.1f} GB is a second copy "
            f"of the weights and {needs.least_cache / 1e9:.1f} GB the cache of one answer. The trainer leaves "
            f"{room / 1e9:.1f} GB. Use sampling.engine: builtin, which shares the trainer's weights, or shrink those "
            "with model.quantize. To try all the same, set a share such as 0.5.",
            "sampling.gpu_memory_utilization",
        )


def auto_share(needs: Needs, memory: Memory) -> float:
    """vLLM's `gpu_memory_utilization`, which is a share of the whole device and must be free when it starts."""
    require_room(needs, memory.free)
    size = min(needs.weights + _WORKSPACE + needs.most_cache, _room(needs, memory.free))
    if needs.overlaps_training:
        size = min(size, int(_BESIDE_TRAINING * memory.free))
    return min(1.0, (memory.charged + max(size, needs.least)) / memory.total)


def answers_at_once(answers: int, needs: Needs, memory: Memory, share: float) -> int:
    """vLLM's `max_num_seqs`. With a hybrid model, it refuses to start if that is more than its cache has blocks."""
    if not needs.state_per_answer:
        return answers
    cache = int(share * memory.total) - memory.charged - needs.weights - _WORKSPACE
    return min(answers, max(_FEWEST_ANSWERS, cache // needs.state_per_answer))


def state_per_answer(config: Any) -> int:
    """In bytes, taken as float32. `config` is a text model's."""
    layers = (getattr(config, "layer_types", None) or []).count("linear_attention")
    if not layers or not hasattr(config, "linear_num_value_heads"):
        return 0
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    recurrent = values * config.linear_key_head_dim
    convolution = (2 * keys + values) * (config.linear_conv_kernel_dim - 1)
    return 4 * layers * (recurrent + convolution)


def _room(needs: Needs, free: int) -> int:
    return max(0, free - needs.trainer - _SLACK)
