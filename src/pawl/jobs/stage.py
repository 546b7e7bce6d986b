"""A model loaded and ready to answer, with its thread and its sampler."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch

from pawl.errors import InputError, RunError
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.colocation import Demand
from pawl.jobs.engines import builtin_sampler, open_sampler
from pawl.learn.backprop import Backprop, LocalBackprop
from pawl.model import hardware, loading
from pawl.model.lora import BASE, Adapter
from pawl.model.policy import Policy
from pawl.ranks.calls import Followers
from pawl.ranks.leader import SpreadBackprop, SpreadSampler
from pawl.sampling.sampler import BASE_SLOT, Sampler
from pawl.threads import Worker, all_of

log = logging.getLogger(__name__)

_MODELS: WeakSet[torch.nn.Module] = WeakSet()


@dataclass(frozen=True)
class Stage:
    blueprint: Blueprint
    worker: Worker
    policy: Policy
    sampler: Sampler
    backprop: Backprop

    async def read_adapter(self, name: str | Path | None) -> Adapter:
        return await self.worker(self.blueprint.read_adapter, name)

    def as_exported(self) -> "Stage":
        """For the gate. vLLM has the 16-bit base, and what is handed over is the quantised one plus the adapter."""
        if self.blueprint.sampling.engine == "builtin" or not self.policy.is_quantized:
            return self
        return replace(self, sampler=builtin_sampler(self.blueprint, self.policy, self.worker))

    async def sampler_for(self, other: Blueprint) -> Sampler:
        """Load a second model on the same thread."""
        sampler = builtin_sampler(other, await self.worker(load_policy, other), self.worker)
        await sampler.update(BASE_SLOT, BASE)
        return sampler


@asynccontextmanager
async def open_stage(
    blueprint: Blueprint,
    scratch: Path | None = None,
    rank: int = 16,
    *,
    followers: Followers | None = None,
    shard_base: bool = False,
    demand: Demand | None = None,
) -> AsyncIterator[Stage]:
    """Load the model here and on any `followers`, whole or, with `shard_base`, split between them.

    For engines other than the built-in, `scratch` is a folder to hand adapters over in, and `rank` their highest.
    A colocated vLLM is sized to `demand`.
    """
    is_sharded = shard_base and followers is not None
    with Worker() as worker, followers.naming_the_lost() if followers else nullcontext(), explaining_out_of_memory():
        elsewhere = _load_on(followers, blueprint, is_sharded) if followers else []
        policy, *_ = await all_of([worker(load_policy, blueprint, is_sharded), *elsewhere])
        async with open_sampler(blueprint, policy, worker, scratch, rank, demand or Demand()) as sampler:
            if followers and blueprint.sampling.engine == "builtin":
                sampler = SpreadSampler(sampler, followers, worker, policy.device)
            await sampler.update(BASE_SLOT, BASE)
            backprop = SpreadBackprop(policy, followers, is_sharded) if followers else LocalBackprop(policy)
            yield Stage(blueprint, worker, policy, sampler, backprop)


def _load_on(followers: Followers, blueprint: Blueprint, is_sharded: bool) -> list[asyncio.Future[Any]]:
    if is_sharded and blueprint.base.quantize:
        raise InputError("A quantised base cannot be sharded. Choose one or the other.", "train.shard_base")
    model = blueprint.settings.model_copy(update=blueprint.base.model_dump(include={"revision", "dtype"}))
    model = model.model_copy(update={"adapter": None})  # they are sent its weights, and may not have its folder
    return list(map(asyncio.wrap_future, followers.call_all("load", model, blueprint.sampling, is_sharded)))


def load_policy(blueprint: Blueprint, is_sharded: bool = False) -> Policy:
    if _MODELS:  # an earlier stage's layers refer to each other, so their weights wait for the collector
        gc.collect()
    device = blueprint.device
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # each thread has its own, and NCCL and FSDP go by it
    files = loading.pinned(blueprint.settings)
    model = loading.load_model(files, torch.device("cpu") if is_sharded else device, blueprint.dtype)
    if is_sharded:
        from pawl.ranks.sharding import shard  # FSDP takes a second to import

        shard(model, device)
    policy = Policy(model)
    _MODELS.add(policy.decoder)
    log.info(
        "%s: %s on %s, on the %s.",
        blueprint.settings.name,
        " over ".join(filter(None, [hardware.dtype_name(policy.dtype), blueprint.base.quantize])),
        hardware.describe(policy.device),
        f"fast path, with {policy.kernels.name} kernels" if policy.fast else f"plain path, because {policy.why_plain}",
    )
    return policy


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not hardware.is_out_of_memory(error):
            raise
        fix = "Lower train.token_budget or sampling.cache_tokens, or set train.gradient_checkpointing: true."
        raise RunError(f"The device ran out of memory. {fix}") from error
