"""Reading a model's files, from the Hub or a folder, with errors that a user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file
from transformers.utils.import_utils import is_peft_available
from transformers.utils.peft_utils import find_adapter_config_file

from pawl.config.schema import ModelConfig
from pawl.errors import InputError
from pawl.model import quantized

NOTE_FILE = "pawl.json"
"""In every model or adapter that pawl wrote."""

_UNREADABLE = (OSError, ValueError, TypeError, KeyError, SafetensorError, StrictDataclassError, UnpicklingError)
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
        if scheme := quantized.scheme_for(config := load_config(settings), settings.quantize):
            options["quantization_config"] = scheme
        if getattr(config.get_text_config(), "attn_logit_softcapping", None):
            options.setdefault("attn_implementation", "eager")  # in transformers 5.17 the default drops the cap
        _refuse_an_adapter(settings)
        if (Path(settings.name) / NOTE_FILE).exists():
            options["use_safetensors"] = True  # pawl writes no pickle, so one that is here is not its own
        options |= {"dtype": dtype, "device_map": device, "output_loading_info": True, "ignore_mismatched_sizes": True}
        loaded: Any = AutoModelForCausalLM.from_pretrained(settings.name, **options)
        model, report = loaded
        _require_every_weight(model, report)
    if quantized.bits_of(model.config):
        quantized.cast_the_rest(model, model.config.dtype)
    return model.eval().requires_grad_(False)


def load_meta_model(settings: ModelConfig) -> Any:
    """The model's layers and their shapes, with no weights behind them. Its config says how they will be held."""
    config = load_config(settings)
    scheme = quantized.scheme_for(config, settings.quantize) or getattr(config, "quantization_config", None)
    with _explained(settings), torch.device("meta"):
        trusted = _hub_options(settings)["trust_remote_code"]
        meta_model = AutoModelForCausalLM.from_config(config, trust_remote_code=trusted)
    if scheme:
        meta_model.config.quantization_config = scheme
    return meta_model


def load_config(settings: ModelConfig) -> Any:
    with _explained(settings):
        return AutoConfig.from_pretrained(settings.name, **_hub_options(settings) | settings.init_kwargs)


def load_tokenizer(settings: ModelConfig) -> Any:
    """Never Mistral's own, which has no chat template. `transformers` prefers it wherever vLLM has installed it."""
    with _explained(settings):
        return AutoTokenizer.from_pretrained(settings.name, mistral_format=False, **_hub_options(settings))


def declared_eos_ids(settings: ModelConfig, meta_model: Any) -> set[int]:
    """Only the end tokens are taken from `generation_config.json`: its sampling defaults never apply."""
    configs = [meta_model.config, meta_model.config.get_text_config()]
    with _explained(settings), suppress(OSError):  # the file is optional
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
    options = _hub_options(settings)
    file = Path(options.get("subfolder", ""), "config.json")
    cached = try_to_load_from_cache(settings.name, file.as_posix(), options.get("cache_dir"), settings.revision)
    return Path(cached).parts[-1 - len(file.parts)] if isinstance(cached, str) else settings.revision


def _refuse_an_adapter(settings: ModelConfig) -> None:
    """Where PEFT is installed, `transformers` would have it load one into the base, even from a pickle."""
    where = {key: value for key, value in _hub_options(settings).items() if key != "trust_remote_code"}
    if is_peft_available() and find_adapter_config_file(settings.name, **where):
        fix = "Name its base model here, and set model.adapter to it."
        raise InputError(f'"{settings.name}" holds an adapter. {fix}', "model.name")


def _require_every_weight(model: Any, report: dict[str, Any]) -> None:
    """`transformers` fills the gaps with random numbers, and only warns."""
    unloaded = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if lacking := sorted(unloaded & dict(model.named_parameters()).keys()):
        raise ValueError(f"its files have no weights that fit {lacking[0]} ({len(lacking)} such in all).")


def pinned(settings: ModelConfig) -> ModelConfig:
    """For the files after the config: they come from the same commit, and cached ones need no word from the Hub."""
    return settings.model_copy(update={"revision": resolved_revision(settings)})


def _hub_options(settings: ModelConfig) -> dict[str, Any]:
    for key, setting in _OWN_SETTINGS.items():
        if key in settings.init_kwargs:
            raise InputError(f"Set model.{setting} instead.", f"model.init_kwargs.{key}")
    chosen = {key: settings.init_kwargs[key] for key in _HUB_OPTIONS if key in settings.init_kwargs}
    if not isinstance(chosen.get("trust_remote_code", False), bool):  # "false" would count as true, and null would ask
        raise InputError("This must be true or false, without quotes.", "model.init_kwargs.trust_remote_code")
    return {"revision": settings.revision, "trust_remote_code": False} | chosen


@contextmanager
def _explained(settings: ModelConfig) -> Iterator[None]:
    try:
        yield
    except (*_UNREADABLE, ImportError) as error:
        cause = str(error).strip().partition("\n")[0][:300]
        if "trust_remote_code" in str(error):
            fix = "If you trust its code, set model.init_kwargs.trust_remote_code: true."
        else:
            fix = "Give a causal language model's folder or Hub name; a private or gated one needs HF_TOKEN."
        raise InputError(f'Cannot load "{settings.name}": {cause}\n{fix}', "model.name") from error
