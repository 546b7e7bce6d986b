"""Reading a model's files, from the Hub or a folder, with errors that a user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file

from pawl.config.settings import ModelConfig
from pawl.errors import InputError
from pawl.model import quantized

_HUB_OPTIONS = ("trust_remote_code", "cache_dir", "local_files_only", "subfolder")
_OWN_SETTINGS = {
    **{"dtype": "dtype", "torch_dtype": "dtype", "device_map": "device", "revision": "revision"},
    **dict.fromkeys(("quantization_config", "load_in_4bit", "load_in_8bit"), "quantize"),
}

transformers.logging.disable_progress_bar()


def load_model(settings: ModelConfig, device: torch.device, dtype: torch.dtype | str) -> Any:
    """The frozen base, with dropout off."""
    with _explained(settings):
        options = _hub_options(settings) | settings.init_kwargs
        if scheme := quantized.scheme_for(load_config(settings), settings.quantize):
            options["quantization_config"] = scheme
        model: Any = AutoModelForCausalLM.from_pretrained(settings.name, dtype=dtype, device_map=device, **options)
    if quantized.bits_of(model.config):
        quantized.cast_the_rest(model, model.config.dtype)
    return model.eval().requires_grad_(False)


def load_skeleton(settings: ModelConfig) -> Any:
    """The model's layers and their shapes, with no weights behind them. Its config says how they will be held."""
    config = load_config(settings)
    scheme = quantized.scheme_for(config, settings.quantize) or getattr(config, "quantization_config", None)
    with _explained(settings), torch.device("meta"):
        trusted = _hub_options(settings)["trust_remote_code"]
        skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=trusted)
    if scheme:
        skeleton.config.quantization_config = scheme
    return skeleton


def load_config(settings: ModelConfig) -> Any:
    with _explained(settings):
        return AutoConfig.from_pretrained(settings.name, **_hub_options(settings) | settings.init_kwargs)


def load_tokenizer(settings: ModelConfig) -> Any:
    with _explained(settings):
        return AutoTokenizer.from_pretrained(settings.name, **_hub_options(settings))


def declared_eos_ids(settings: ModelConfig, skeleton: Any) -> set[int]:
    """Only the end tokens are taken from `generation_config.json`: its sampling defaults never apply."""
    configs = [skeleton.config, skeleton.config.get_text_config()]
    with suppress(OSError):  # the file is optional
        configs.append(GenerationConfig.from_pretrained(settings.name, **_hub_options(settings)))
    declared = [getattr(config, "eos_token_id", None) for config in configs]
    return {token for ids in declared if ids is not None for token in (ids if isinstance(ids, list) else [ids])}


def processor_files(settings: ModelConfig) -> list[Path]:
    """What a model with a vision tower needs beside its tokenizer. Servers ask for them even for text."""
    names = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
    found = []
    for name in names:
        with suppress(OSError):
            found.append(cached_file(settings.name, name, **_hub_options(settings)))
    return [Path(file) for file in found if file]


def context_length(model: Any) -> int | None:
    """The most tokens in one sequence.

    Past its original length, long RoPE re-encodes every earlier position. Cached keys do not follow, so there a
    sampler and a trainer cannot agree.
    """
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None)


def resolved_revision(settings: ModelConfig) -> str | None:
    """The Hub commit whose files were read; None for a folder."""
    if Path(settings.name).is_dir():
        return None
    cached = try_to_load_from_cache(
        settings.name, "config.json", settings.init_kwargs.get("cache_dir"), settings.revision
    )
    return Path(cached).parent.name if isinstance(cached, str) else settings.revision


def _hub_options(settings: ModelConfig) -> dict[str, Any]:
    for key, setting in _OWN_SETTINGS.items():
        if key in settings.init_kwargs:
            raise InputError(f"Set model.{setting} instead.", f"model.init_kwargs.{key}")
    chosen = {key: settings.init_kwargs[key] for key in _HUB_OPTIONS if key in settings.init_kwargs}
    return {"revision": settings.revision, "trust_remote_code": False} | chosen


@contextmanager
def _explained(settings: ModelConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0][:300]
        if "trust_remote_code" in str(error):
            fix = "If you trust its code, set model.init_kwargs.trust_remote_code: true."
        else:
            fix = "Give a causal language model's folder or Hub name; a private or gated one needs HF_TOKEN."
        raise InputError(f'Cannot load "{settings.name}": {cause}\n{fix}', "model.name") from error
