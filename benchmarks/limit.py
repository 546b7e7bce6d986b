"""The least time that a step could take on this machine: its matrix arithmetic, and the memory that it must read.

Shared tokens count once. Norms, activations, convolutions, LoRA and the draw count as free.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import prod

import numpy as np
import torch

from pawl.model.lora import linear_layers, shape_of
from pawl.model.trie import build_trie

_QUANTIZED_BYTES = {"4bit": 0.5 + 4 / 64, "8bit": 1}  # 4-bit weights have a float32 scale for every 64


@dataclass(frozen=True)
class Machine:
    flops: float
    bandwidth: float
    """Bytes a second."""

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype) -> "Machine":
        """The best of many tries, with the faster of PyTorch's product and oneDNN's packed one."""
        size, floats = (1024, 2**27) if device.type == "cpu" else (8192, 2**29)
        x = torch.randn(size, size, device=device).to(dtype)
        weight = torch.randn(size, size, device=device).to(dtype)
        seconds = _fastest(lambda: x @ weight.T)
        if device.type == "cpu":
            with suppress(AttributeError, RuntimeError):  # the operators are private, and not in every build or dtype
                packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
                product = torch.ops.mkldnn._linear_pointwise.default
                seconds = min(seconds, _fastest(lambda: product(x, packed, None, "none", [], "")))
        memory = torch.ones(floats, device=device)
        return cls(2 * size**3 / seconds, memory.nbytes / _fastest(memory.sum))


def _fastest(compute: Callable[[], torch.Tensor]) -> float:
    """Over two seconds: a shared machine is often slow for a fraction of one."""
    seconds: list[float] = []
    while sum(seconds) < 2:
        started = time.perf_counter()
        compute().flatten()[0].item()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


@dataclass(frozen=True)
class _Costs:
    """Over all layers."""

    body_flops: int
    """For each token, as are the next two."""
    recurrence_flops: int
    head_flops: int
    pair_flops: int
    """For a query and a key that it attends to."""
    weight_bytes: float
    key_bytes: int
    """A token's keys and values."""
    state_bytes: int
    """A sequence's recurrent state, in float32, and its convolutions' last inputs."""

    @classmethod
    def of(cls, meta_model, dtype: torch.dtype, quantize: str | None) -> "_Costs":
        config = meta_model.config.get_text_config()
        body = sum(prod(shape_of(layer)) for layer in linear_layers(meta_model).values())
        head = meta_model.get_output_embeddings().weight.numel()
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        linear = (getattr(config, "layer_types", None) or []).count("linear_attention")
        full = config.num_hidden_layers - linear
        recurrent = convolution = 0
        if linear:
            keys = config.linear_num_key_heads * config.linear_key_head_dim
            values = config.linear_num_value_heads * config.linear_value_head_dim
            recurrent = linear * values * config.linear_key_head_dim
            convolution = linear * (2 * keys + values) * (config.linear_conv_kernel_dim - 1)
        return cls(
            body_flops=2 * body,
            recurrence_flops=3 * 2 * recurrent,  # the delta rule reads the state by key, adds to it, reads it by query
            head_flops=2 * head,
            pair_flops=4 * full * config.num_attention_heads * width,
            weight_bytes=_QUANTIZED_BYTES.get(quantize, dtype.itemsize) * body + dtype.itemsize * head,
            key_bytes=dtype.itemsize * 2 * full * config.num_key_value_heads * width,
            state_bytes=4 * recurrent + dtype.itemsize * convolution,
        )


def work(meta_model, dtype: torch.dtype, episodes, quantize: str | None = None) -> dict:
    """What a step's episodes, each a tuple of turns, demand. `passes` has each decoding step's FLOPs and bytes."""
    costs = _Costs.of(meta_model, dtype, quantize)
    turns = [(number, turn) for episode in episodes for number, turn in enumerate(episode)]
    _, paths = build_trie([turn.prompt_ids + turn.sampled_ids[:-1] for _, turn in turns])
    slots = 1 + max(int(path.max()) for path in paths)

    pairs, predicts = np.zeros(slots, np.int64), np.zeros(slots, bool)
    contexts = defaultdict(list)  # by turn number and decoding step: what each answer attends to
    for (number, turn), path in zip(turns, paths, strict=True):
        prompt = len(turn.prompt_ids)
        pairs[path] = np.arange(1, len(path) + 1)
        predicts[path[prompt - 1 :]] = True
        for end in range(prompt + 1, len(path) + 1):  # the first token comes with the prompt
            contexts[number, end - prompt].append(path[:end])
    mixing = costs.recurrence_flops + costs.pair_flops * pairs
    flops = costs.body_flops + costs.head_flops * predicts + mixing

    passes = []
    for batch in contexts.values():
        tips = list({int(context[-1]) for context in batch})
        is_read = np.zeros(slots, bool)
        for context in batch:
            is_read[context] = True
        states = 2 * costs.state_bytes * len(tips)  # each is read and written
        passes.append((int(flops[tips].sum()), costs.weight_bytes + costs.key_bytes * int(is_read.sum()) + states))
    # The base is frozen, so a backward pass is one product for each forward one. Attention of either kind needs two.
    return {"forward": int(flops.sum()), "backward": int(flops.sum() + mixing.sum()), "passes": passes}


def least_seconds(work: dict, machine: Machine) -> tuple[float, float]:
    """For sampling, and for training."""
    stalls = sum(max(0, size / machine.bandwidth - flops / machine.flops) for flops, size in work["passes"])
    return work["forward"] / machine.flops + stalls, (work["forward"] + work["backward"]) / machine.flops
