"""A model made ready to answer: first as a blueprint with no weights, then loaded, with its thread and sampler."""

import gc
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pawl.config.settings import ModelConfig, SamplingConfig
from pawl.envs.single import Single
from pawl.errors import InputError, RunError
from pawl.model import hardware, loading
from pawl.model.adapter_files import load_adapter
from pawl.model.lora import BASE, Adapter
from pawl.model.policy import Policy
from pawl.model.renderer import Renderer
from pawl.model.sizing import Footprint
from pawl.rollout.player import Player
from pawl.rollout.prompter import Prompter
from pawl.runs.saved_model import find_model, needs_float32
from pawl.sampling.builtin import BuiltinSampler
from pawl.sampling.engine import Limits
from pawl.sampling.sampler import Decoding, Sampler
from pawl.threads import Worker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    settings: ModelConfig
    sampling: SamplingConfig
    skeleton: Any
    prompter: Prompter
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, settings: ModelConfig, sampling: SamplingConfig) -> "Blueprint":
        device = hardware.choose_device(settings.device)
        if device.type == "cpu":
            hardware.keep_freed_memory()
        if Path(settings.name).is_dir() and not (Path(settings.name) / "config.json").exists():
            fix = "For a run or an adapter, name its base model here and set model.adapter to the folder."
            raise InputError(f"{settings.name} has no config.json. {fix}", "model.name")
        skeleton = loading.load_skeleton(settings)
        renderer = Renderer(loading.load_tokenizer(settings), settings, loading.declared_eos_ids(settings, skeleton))
        prompter = Prompter(renderer, sampling, loading.context_length(skeleton))
        dtype = "float32" if settings.dtype == "auto" and needs_float32(Path(settings.name)) else settings.dtype
        return cls(settings, sampling, skeleton, prompter, device, hardware.choose_dtype(dtype, device))

    @property
    def base(self) -> ModelConfig:
        """The settings, pinned to the commit that was read."""
        return self.settings.model_copy(update={"revision": loading.resolved_revision(self.settings)})

    def read_adapter(self, name: str | Path | None) -> Adapter:
        if name is None:
            return BASE
        if (folder := find_model(name).adapter) is None:
            raise InputError(f'"{name}" is not an adapter. A full model goes in model.name.', "model.adapter")
        return load_adapter(folder, self.skeleton)

    def limits(self, footprint: Footprint) -> Limits:
        batch, cache = self.sampling.max_batch_size, self.sampling.cache_tokens
        return Limits(
            batch_size=footprint.max_batch_size if batch == "auto" else batch,
            cache_tokens=footprint.cache_tokens if cache == "auto" else cache,
            prefill_tokens=footprint.token_budget,
        )


@dataclass(frozen=True)
class Stage:
    blueprint: Blueprint
    worker: Worker
    policy: Policy
    sampler: Sampler

    def player(self, slot: str, decoding: Decoding, group_size: int, seed: int) -> Player:
        return Player(self.sampler, self.blueprint.prompter, Single, slot, decoding, group_size, seed)

    async def read_adapter(self, name: str | Path | None) -> Adapter:
        return await self.worker(self.blueprint.read_adapter, name)


@asynccontextmanager
async def open_stage(blueprint: Blueprint) -> AsyncIterator[Stage]:
    def load() -> Policy:
        gc.collect()  # an earlier stage's layers refer to each other, so their weights wait for the collector
        return Policy(loading.load_model(blueprint.settings, blueprint.device, blueprint.dtype))

    with Worker() as worker, _explaining_out_of_memory():
        policy = await worker(load)
        log.info(
            "%s: %s on %s, on the %s.",
            blueprint.settings.name,
            hardware.dtype_name(policy.dtype),
            hardware.describe(policy.device),
            "fast path" if policy.shares_prefixes else f"plain path, because {policy.why_plain}",
        )
        sampler = BuiltinSampler(policy, worker, blueprint.limits(policy.footprint), blueprint.prompter.renderer.decode)
        yield Stage(blueprint, worker, policy, sampler)


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        fix = "Lower train.token_budget or sampling.cache_tokens, or set train.gradient_checkpointing: true."
        raise RunError(f"The device ran out of memory. {fix}") from error
