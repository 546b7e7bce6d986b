"""All that can be known of a model without its weights."""

import logging
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from pawl.config.settings import ModelConfig, SamplingConfig
from pawl.episode import Tools
from pawl.errors import InputError
from pawl.model import hardware, loading
from pawl.model.adapter_files import load_adapter
from pawl.model.lora import BASE, Adapter
from pawl.model.quantized import bits_of
from pawl.model.renderer import Renderer
from pawl.model.sizing import Footprint
from pawl.rollout.prompter import Prompter
from pawl.runs.saved_model import find_model, saved_template
from pawl.sampling.scheduler import Limits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    settings: ModelConfig
    sampling: SamplingConfig
    skeleton: Any
    prompter: Prompter
    device: torch.device
    dtype: torch.dtype
    tools: Tools = ()
    """What its job's prompts offer it."""
    template: str | None = None
    """Its chat template, if that is not the base's own."""

    @classmethod
    def of(
        cls,
        settings: ModelConfig,
        sampling: SamplingConfig,
        max_total_tokens: int | None = None,
        now: datetime | None = None,
    ) -> "Blueprint":
        device = hardware.choose_device(settings.device)
        if device.type == "cpu":
            hardware.keep_freed_memory()
        if Path(settings.name).is_dir() and not (Path(settings.name) / "config.json").exists():
            fix = "For a run or an adapter, name its base model here and set model.adapter to the folder."
            raise InputError(f"{settings.name} has no config.json. {fix}", "model.name")
        skeleton = loading.load_skeleton(settings)
        if settings.quantize and any("experts" in name and p.ndim == 3 for name, p in skeleton.named_parameters()):
            log.warning("model.quantize saves little here: bitsandbytes leaves a mixture's experts as they are.")
        files = loading.pinned(settings)
        tokenizer = loading.load_tokenizer(files)
        own_template = tokenizer.chat_template
        if settings.adapter and settings.chat_template == "auto":
            settings = _prompted_as_trained(settings, tokenizer)
        embeddings = skeleton.get_input_embeddings().weight.shape[0]
        renderer = Renderer(tokenizer, settings, loading.declared_eos_ids(files, skeleton), embeddings, now)
        template = None if tokenizer.chat_template == own_template else tokenizer.chat_template
        prompter = Prompter(renderer, sampling, loading.context_length(skeleton), max_total_tokens)
        dtype = "float32" if settings.dtype == "auto" and _is_float32_merge(settings, skeleton) else settings.dtype
        return cls(settings, sampling, skeleton, prompter, device, hardware.choose_dtype(dtype, device), (), template)

    @property
    def base(self) -> ModelConfig:
        """The settings, pinned to the commit that was read and to how its weights are held."""
        held = {"dtype": hardware.dtype_name(self.dtype), "quantize": bits_of(self.skeleton.config)}
        return self.settings.model_copy(update={"revision": loading.resolved_revision(self.settings), **held})

    def read_adapter(self, name: str | Path | None) -> Adapter:
        if name is None:
            return BASE
        if (saved := find_model(name)).adapter is None:
            raise InputError(f'"{name}" is not an adapter. A full model goes in model.name.', "model.adapter")
        then, now = saved.weights.quantize, bits_of(self.skeleton.config)
        if saved.note and then != now:
            held = (then or "unquantised", now or "unquantised")
            log.warning("%s was trained over %s weights, and these are %s: see model.quantize.", name, *held)
        return load_adapter(saved.adapter, self.skeleton)

    def limits(self, footprint: Footprint) -> Limits:
        batch, cache = self.sampling.max_batch_size, self.sampling.cache_tokens
        return Limits(
            batch_size=footprint.max_batch_size if batch == "auto" else batch,
            cache_tokens=footprint.cache_tokens if cache == "auto" else cache,
            prefill_tokens=footprint.token_budget,
            is_measured=cache == "auto" and self.device.type == "cuda",
        )


def _prompted_as_trained(settings: ModelConfig, tokenizer: Any) -> ModelConfig:
    """Give `tokenizer` the adapter's chat template. The config's own template variables come before the adapter's."""
    saved = find_model(settings.adapter or "")
    own = tokenizer.chat_template
    template = saved.adapter and saved_template(saved.adapter)
    if template and template != (own.get("default") if isinstance(own, dict) else own):
        tokenizer.chat_template = template
    variables = saved.weights.chat_template_kwargs | settings.chat_template_kwargs
    raw = {"chat_template": "none"} if saved.weights.chat_template == "none" else {}
    return settings.model_copy(update={"chat_template_kwargs": variables, **raw})


def _is_float32_merge(settings: ModelConfig, skeleton: Any) -> bool:
    """pawl merges in float32 where 16 bits would lose the update. Its note is read from the Hub if need be."""
    return skeleton.config.dtype == torch.float32 and bool(find_model(settings.name).note)
