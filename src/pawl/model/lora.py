"""LoRA: adapters as plain tensors over a base that never changes, the layers that get them, and PEFT's files."""

import hashlib
import json
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.pytorch_utils import Conv1D

from pawl.config.schema import ModelConfig
from pawl.errors import InputError, did_you_mean

log = logging.getLogger(__name__)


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


CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_PREFIX = "base_model.model."
_KEY = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_[AB]\.weight")
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
"""The values of `init_lora_weights` that leave the base as it is. PiSSA and its kin take their start out of it."""
_OTHER_KINDS = (
    *("use_dora", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
    *("alora_invocation_tokens", "layer_replication", "target_parameters"),
)
_WITH_VISION = "model.language_model."
_OTHER_MODALITY = re.compile(r"\.((vision|audio)_\w+|visual|embed_(vision|audio)|multi_?modal_projector|connector)\.")
"""Text never passes through these parts, so their weights can be left out."""


def save_adapter(adapter: Adapter, folder: Path, model: Any, base: ModelConfig, only_for_vllm: bool = False) -> None:
    """`model` is the base, or its meta model.

    vLLM loads a model such as Qwen3.5 with its vision tower, which puts the layers one level further down, and
    `AutoModelForCausalLM` loads it without. vLLM and PEFT both carry on with the base alone if the names do not
    match, so such an adapter holds each weight under both.
    """
    rank, alpha = Counter((lora.rank, lora.alpha) for lora in adapter.values()).most_common(1)[0][0]
    # Short names are what people expect to read, but PEFT would also find them in a vision tower, say.
    names = sorted({path.rpartition(".")[2] for path in adapter})
    named = {path for path, _ in model.named_modules() if any(matches(path, name) for name in names)}
    in_config, in_file = "model.", ["model."]
    if _is_published_with_vision(model):
        in_config, in_file = "", [_WITH_VISION, *([] if only_for_vllm else in_file)]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": {_moved(path, in_config): lora.rank for path, lora in adapter.items() if lora.rank != rank},
        "alpha_pattern": {_moved(path, in_config): lora.alpha for path, lora in adapter.items() if lora.alpha != alpha},
        "target_modules": names if named == set(adapter) else [_moved(path, in_config) for path in adapter],
        "fan_in_fan_out": any(type(model.get_submodule(path)).__name__ == "Conv1D" for path in adapter),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    weights = {
        f"{_PREFIX}{_moved(path, prefix)}.lora_{letter}.weight": tensor.detach().to("cpu", copy=True).contiguous()
        for prefix in in_file
        for path, lora in adapter.items()
        for letter, tensor in (("A", lora.down), ("B", lora.up))
    }
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    (folder / WEIGHTS_FILE).write_bytes(save(weights, metadata={"format": "pt"}))


def load_adapter(folder: Path, model: Any) -> Adapter:
    """Read a plain LoRA adapter, and check that it fits `model` (which may be a meta model)."""
    if (folder / "adapter_model.bin").exists() and not (folder / WEIGHTS_FILE).exists():
        fix = "Load it with PEFT and save it again, which writes safetensors."
        raise InputError(f"Its weights are a pickle, which pawl does not read. {fix}", str(folder))
    try:
        config = json.loads((folder / CONFIG_FILE).read_text(encoding="utf-8"))
        alphas, weights = _alphas(config), load_file(folder / WEIGHTS_FILE)
    except (OSError, ValueError, RecursionError, SafetensorError) as error:
        cause = f"Cannot read the adapter: {error}. It needs a whole {CONFIG_FILE} and {WEIGHTS_FILE}."
        raise InputError(cause, str(folder)) from error
    weights = {key: weight for key, weight in weights.items() if not _OTHER_MODALITY.search(key)}
    beyond = [key for key in _OTHER_KINDS if config.get(key)] + [key for key in weights if not _KEY.fullmatch(key)]
    start = str(config.get("init_lora_weights")).lower()
    if start not in _PLAIN_STARTS:
        beyond.append(start)
    if beyond:
        raise InputError(f"This is more than plain LoRA ({beyond[0]}). Merge it with PEFT, and use that.", str(folder))

    adapter, layers = {}, linear_layers(model)
    weights = {_in_decoder(key.removeprefix(_PREFIX)): weight for key, weight in weights.items()}
    for path, layer in layers.items():
        down, up = (weights.pop(f"{_in_decoder(path)}.lora_{letter}.weight", None) for letter in "AB")
        if down is None and up is None:
            continue
        outputs, inputs = shape_of(layer)
        rank = down.numel() // inputs if down is not None else 0
        if down is None or up is None or not rank or (up.shape, down.shape) != ((outputs, rank), (rank, inputs)):
            raise _misfit(path, config, folder)
        names = (path, _moved(path, _WITH_VISION), f"language_model.model.{_in_decoder(path)}")
        alpha = next(alpha for pattern, alpha in alphas if any(map(pattern.fullmatch, names)))
        adapter[path] = Lora(down.float(), up.float(), alpha * (math.sqrt(rank) if config.get("use_rslora") else 1))
    if weights or not adapter:
        raise _misfit(next(iter(weights), "no weights"), config, folder)
    return adapter


def _alphas(config: Any) -> list[tuple[re.Pattern[str], float]]:
    """Patterns for layers' paths. The first that matches counts, and the last matches all."""
    try:
        named = [*(config.get("alpha_pattern") or {}).items(), (".*", config["lora_alpha"])]
        alphas = [(re.compile(rf"(.*\.)?({name})"), float(alpha)) for name, alpha in named]
        if all(math.isfinite(alpha) for _, alpha in alphas):
            return alphas
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, re.error):
        pass
    raise ValueError("lora_alpha or alpha_pattern is missing or malformed")


def _is_published_with_vision(model: Any) -> bool:
    """Whether `transformers` finds this architecture's weights under `language_model` in a larger model's files."""
    renamings = get_checkpoint_conversion_mapping(model.config.model_type) or []
    return any(getattr(renaming, "prefix_to_remove", None) == "language_model" for renaming in renamings)


def _in_decoder(path: str) -> str:
    """A decoder's layers have other prefixes with a vision tower beside them, and in each version of `transformers`."""
    return re.sub(r"\A((model|language_model)\.)+", "", path)


def _moved(path: str, prefix: str) -> str:
    return prefix + path.removeprefix("model.") if path.startswith("model.") else path


def _misfit(part: str, config: dict[str, Any], folder: Path) -> InputError:
    base = config.get("base_model_name_or_path")
    cause = f"The adapter does not fit this model's decoder layers ({part})."
    return InputError(f'{cause} It was made for "{base}": check model.name.', str(folder))
