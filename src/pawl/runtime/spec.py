"""All that can be known of a model without its weights."""

import logging
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from pawl.config.schema import ModelConfig, SamplingConfig
from pawl.errors import InputError
from pawl.model import hardware, loading
from pawl.model.lora import BASE, Adapter, load_adapter
from pawl.model.memory import MemoryEstimate
from pawl.model.quantized import bits_of
from pawl.model.renderer import Renderer
from pawl.rollout import PromptEncoder
from pawl.runs.saved_model import find_model, saved_template
from pawl.sampling.scheduler import Limits
from pawl.types import Tools

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ModelSpec:
    settings: ModelConfig
    sampling: SamplingConfig
    meta_model: Any
    encoder: PromptEncoder
    device: torch.device
    dtype: torch.dtype
    tools: Tools = ()
    """What its job's prompts offer it."""
    template: str | None = None
    """Its chat template, if that is not the base's own."""
    memory: int | None = None
    """In bytes, of a device that is only planned for."""

    @classmethod
    def of(
        cls,
        settings: ModelConfig,
        sampling: SamplingConfig,
        max_total_tokens: int | None = None,
        now: datetime | None = None,
    ) -> "ModelSpec":
        device = hardware.choose_device(settings.device)
        if Path(settings.name).is_dir() and not (Path(settings.name) / "config.json").exists():
            fix = "For a run or an adapter, name its base model here and set model.adapter to the folder."
            raise InputError(f"{settings.name} has no config.json. {fix}", "model.name")
        meta_model = loading.load_meta_model(settings)
        if settings.quantize and any("experts" in name and p.ndim == 3 for name, p in meta_model.named_parameters()):
            log.warning("model.quantize saves little here: bitsandbytes leaves a mixture's experts as they are.")
        files = loading.pinned(settings)
        tokenizer = loading.load_tokenizer(files)
        own_template = tokenizer.chat_template
        if settings.adapter and settings.chat_template == "auto":
            settings = _prompted_as_trained(settings, tokenizer)
        embeddings = meta_model.get_input_embeddings().weight.shape[0]
        renderer = Renderer(tokenizer, settings, loading.declared_eos_ids(files, meta_model), embeddings, now)
        template = None if tokenizer.chat_template == own_template else tokenizer.chat_template
        encoder = PromptEncoder(renderer, sampling, loading.context_length(meta_model), max_total_tokens)
        dtype = "float32" if settings.dtype == "auto" and _is_float32_merge(settings, meta_model) else settings.dtype
        return cls(settings, sampling, meta_model, encoder, device, hardware.choose_dtype(dtype, device), (), template)

    def with_sampling(self, sampling: SamplingConfig) -> "ModelSpec":
        return replace(self, sampling=sampling, encoder=self.encoder.with_settings(sampling))

    def on_a_card(self, memory: int) -> "ModelSpec":
        """As it would be on a GPU that has bfloat16. This can be estimated, and not loaded."""
        is_float32 = self.settings.dtype == "auto" and _is_float32_merge(self.settings, self.meta_model)
        name = "float32" if is_float32 else self.settings.dtype.replace("auto", "bfloat16")
        return replace(self, device=torch.device("cuda"), dtype=getattr(torch, name), memory=memory)

    @property
    def base(self) -> ModelConfig:
        """The settings, pinned to the commit that was read and to how its weights are held."""
        held = {"dtype": hardware.dtype_name(self.dtype), "quantize": bits_of(self.meta_model.config)}
        return self.settings.model_copy(update={"revision": loading.resolved_revision(self.settings), **held})

    @property
    def renderer(self) -> Renderer:
        return self.encoder.renderer

    @property
    def estimate(self) -> MemoryEstimate:
        return MemoryEstimate.of(self.meta_model, self.device, self.dtype, self.memory)

    def read_adapter(self, name: str | Path | None) -> Adapter:
        if name is None:
            return BASE
        saved = find_model(name)
        if saved.adapter is None:
            raise InputError(f'"{name}" is not an adapter. A full model goes in model.name.', "model.adapter")
        then, now = saved.weights.quantize, bits_of(self.meta_model.config)
        if saved.note and then != now:
            held = (then or "unquantised", now or "unquantised")
            log.warning("%s was trained over %s weights, and these are %s: see model.quantize.", name, *held)
        return load_adapter(saved.adapter, self.meta_model)

    def limits(self, estimate: MemoryEstimate) -> Limits:
        batch, cache = self.sampling.max_batch_size, self.sampling.cache_tokens
        return Limits(
            batch_size=estimate.max_batch_size if batch == "auto" else batch,
            cache_tokens=estimate.cache_tokens if cache == "auto" else cache,
            prefill_tokens=estimate.token_budget,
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


def _is_float32_merge(settings: ModelConfig, meta_model: Any) -> bool:
    """pawl merges in float32 where 16 bits would lose the update. Its note is read from the Hub if need be."""
    return meta_model.config.dtype == torch.float32 and bool(find_model(settings.name).note)
