"""`sampling.engine`: which sampler a stage gets."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from pawl.jobs.blueprint import Blueprint
from pawl.jobs.colocation import Demand, sizing_options
from pawl.model import hardware
from pawl.model.lora import BASE, Adapter, fresh_adapter
from pawl.model.policy import Policy
from pawl.model.targets import linear_layers
from pawl.sampling.builtin import BuiltinSampler
from pawl.sampling.sampler import Sampler
from pawl.sampling.vllm.colocated import Colocated, LocalVllm
from pawl.sampling.vllm.fleet import Fleet
from pawl.sampling.vllm.launch import engine_options
from pawl.sampling.vllm.modes import best_mode
from pawl.sampling.vllm.sampler import VllmSampler
from pawl.sampling.vllm.server import Server
from pawl.sampling.vllm.shelf import Shelf
from pawl.threads import Worker


def builtin_sampler(blueprint: Blueprint, policy: Policy, worker: Worker, serving: bool = False) -> BuiltinSampler:
    limits = blueprint.limits(policy.footprint)
    return BuiltinSampler(policy, worker, limits, blueprint.prompter.renderer.decode, serving)


@asynccontextmanager
async def open_sampler(
    blueprint: Blueprint, policy: Policy, worker: Worker, scratch: Path | None, rank: int, demand: Demand
) -> AsyncIterator[Sampler]:
    """vLLM takes its adapters through `scratch`. A stage that has no such folder samples from its own weights."""
    settings = blueprint.sampling
    if settings.engine == "builtin" or scratch is None:
        yield builtin_sampler(blueprint, policy, worker)
        return
    backend: Fleet | Colocated
    if settings.engine == "vllm-server":
        backend = Fleet([Server(url, blueprint.settings.name, settings) for url in settings.urls], settings.retries)
    else:
        vllm = await worker(_start_vllm, blueprint, demand, rank)
        backend = Colocated(vllm, best_mode(blueprint.prompter.decoding), worker)
    shelf, decode = Shelf(scratch, blueprint.skeleton, blueprint.base), blueprint.prompter.renderer.decode
    # On a CPU, vLLM 0.32 gives a request without an adapter the one in its last slot, if others in its batch have one.
    for_the_base = await worker(blank_adapter, blueprint, 1) if blueprint.device.type == "cpu" else BASE
    sampler = VllmSampler(backend, shelf, worker, blueprint.dtype, decode, for_the_base)
    async with aclosing(backend), aclosing(sampler):
        yield sampler


def blank_adapter(blueprint: Blueprint, rank: int) -> Adapter:
    """It changes nothing, and covers one layer."""
    path, layer = next(iter(linear_layers(blueprint.skeleton).items()))
    return fresh_adapter({path: layer}, rank, alpha=1, seed=0)


def _start_vllm(blueprint: Blueprint, demand: Demand, rank: int) -> LocalVllm:
    """It takes turns with the trainer on one thread, so more than two adapters are seldom in use at once."""
    base = blueprint.base
    options = engine_options(base, blueprint.prompter.decoding, rank, staleness=0) | {
        "model": base.name,
        "dtype": hardware.dtype_name(blueprint.dtype),
        "max_model_len": -1,  # the longest that fits
        "enforce_eager": blueprint.device.type == "cpu",
    }
    return LocalVllm(options | sizing_options(blueprint, demand, rank))
