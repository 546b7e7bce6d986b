"""The least time that a step could take on this machine: its matrix arithmetic, and the memory that it must read.

Shared tokens count once. Norms, activations, LoRA and the draw count as free.
"""

import time
from collections import defaultdict
from dataclasses import dataclass
from math import prod

import torch

from pawl.model.frozen import FrozenLinear, PackedLinear, can_pack
from pawl.model.lora import shape_of
from pawl.model.targets import linear_layers
from pawl.model.trie import build_trie


@dataclass(frozen=True)
class Machine:
    flops: float
    bandwidth: float
    """Bytes a second."""

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype) -> "Machine":
        """The best of many tries, with the faster of PyTorch's kernel and the packed one."""
        size = 1024 if device.type == "cpu" else 8192
        x, memory = torch.randn(size, size, device=device).to(dtype), torch.ones(2**27, device=device)
        layers = [kind(x, None) for kind in [FrozenLinear, PackedLinear][: 1 + can_pack(device, dtype)]]
        product = min(_fastest(layer, x) for layer in layers)
        return cls(2 * size**3 / product, memory.nbytes / _fastest(torch.sum, memory))


def _fastest(function, x) -> float:
    seconds = []
    for _ in range(20):
        started = time.perf_counter()
        function(x).flatten()[0].item()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def work(skeleton, dtype: torch.dtype, episodes) -> dict:
    """What a step's episodes, each a tuple of turns, demand. `passes` has each decoding step's FLOPs and bytes."""
    config = skeleton.config
    body = sum(prod(shape_of(layer)) for layer in linear_layers(skeleton).values())
    head = skeleton.get_output_embeddings().weight.numel()
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    per_pair = 4 * config.num_hidden_layers * config.num_attention_heads * width
    per_key = 2 * config.num_hidden_layers * config.num_key_value_heads * width

    turns = [(number, turn) for episode in episodes for number, turn in enumerate(episode)]
    branches, paths = build_trie([turn.prompt_ids + turn.sampled_ids[:-1] for _, turn in turns])
    flops = {int(slot): 2 * body + per_pair * (at + 1) for b in branches for at, slot in enumerate(b.path)}
    attention = sum(flops.values()) - 2 * body * len(flops)
    tips, keys = defaultdict(set), defaultdict(set)
    for (number, turn), path in zip(turns, paths, strict=True):
        for step, end in enumerate(range(len(turn.prompt_ids), len(path) + 1)):
            flops[int(path[end - 1])] = 2 * (body + head) + per_pair * end
            if step:  # the first token comes with the prompt
                tips[number, step].add(int(path[end - 1]))
                keys[number, step].update(path[:end].tolist())
    passes = [
        (sum(flops[slot] for slot in slots), dtype.itemsize * (body + head + per_key * len(keys[when])))
        for when, slots in tips.items()
    ]
    # The base is frozen, so a backward pass is one product for each forward one. Attention needs two.
    return {"forward": sum(flops.values()), "backward": sum(flops.values()) + attention, "passes": passes}


def least_seconds(work: dict, machine: Machine) -> tuple[float, float]:
    """For sampling, and for training."""
    stalls = sum(max(0, size / machine.bandwidth - flops / machine.flops) for flops, size in work["passes"])
    return work["forward"] / machine.flops + stalls, (work["forward"] + work["backward"]) / machine.flops
