"""Adapters on disk, in PEFT's format."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from pawl.config.settings import ModelConfig
from pawl.errors import InputError
from pawl.model.lora import Adapter, Lora, shape_of
from pawl.model.targets import linear_layers, matches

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
    """`model` is the base, or its skeleton.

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
    """Read a plain LoRA adapter, and check that it fits `model` (which may be a skeleton)."""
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
    if (start := str(config.get("init_lora_weights")).lower()) not in _PLAIN_STARTS:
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
