"""Which layers get LoRA."""

import logging
from typing import Any, Literal

from torch import nn
from transformers.pytorch_utils import Conv1D

from pawl.errors import InputError, did_you_mean

log = logging.getLogger(__name__)

_MIXTURE_PARTS = {"experts", "router", "gate", "shared_expert_gate"}

KNOWN_NAMES = frozenset(
    {
        *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),  # Llama and its relatives
        *("qkv_proj", "gate_up_proj"),  # Phi-3
        *("c_attn", "c_proj", "c_fc"),  # GPT-2
        *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"),  # Qwen3.5
        *("in_proj_qkvz", "in_proj_ba", "in_proj", "x_proj", "dt_proj"),  # Qwen3-Next, Mamba
        *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),  # DeepSeek
        *("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"),  # GPT-NeoX, Falcon, BLOOM
        *("fc1", "fc2", "fc_in", "fc_out", "w1", "w2", "w3"),  # OPT, Phi-2, GPT-J, LFM2
    }
)
"""A config may list these for the sake of another architecture. Any other name that matches nothing is a typo."""


def linear_layers(model: Any) -> dict[str, Any]:
    """The layers that can take LoRA, by path: those of the text decoder, less a mixture's routers and experts."""
    in_decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    return {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer in in_decoder and _MIXTURE_PARTS.isdisjoint(path.split("."))
    }


def matches(path: str, name: str) -> bool:
    """PEFT's rule for a name in `target_modules`."""
    return path == name or path.endswith(f".{name}")


def choose_targets(model: Any, names: Literal["all-linear"] | list[str]) -> dict[str, Any]:
    layers = linear_layers(model)
    if names in ("all-linear", ["all-linear"]):
        return layers
    available = list(dict.fromkeys(path.rpartition(".")[2] for path in layers))
    offer = f"This model has: {', '.join(available)}."
    absent = [name for name in names if not any(matches(path, name) for path in layers)]
    for name in absent:
        if name.rpartition(".")[2] not in KNOWN_NAMES:
            hint = did_you_mean(name, available)
            raise InputError(f'"{name}" is not a layer that pawl can adapt.{hint} {offer}', "lora.target_modules")
    if len(absent) == len(names):
        raise InputError(f"The list matches no layer. {offer}", "lora.target_modules")
    if absent:
        log.warning("lora.target_modules: skipping %s, which this architecture lacks.", ", ".join(absent))
    return {path: layer for path, layer in layers.items() if any(matches(path, name) for name in names)}
