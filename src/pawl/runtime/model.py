"""A model loaded and ready to answer, with its thread and its sampler, in this process or on every rank."""

import asyncio
import gc
import logging
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

import torch
import torch.distributed as dist

from pawl import threads
from pawl.config.schema import ModelConfig, SamplingConfig
from pawl.errors import InputError, RunError
from pawl.model import hardware, loading
from pawl.model.lora import BASE, Adapter
from pawl.model.policy import Policy
from pawl.runtime.spec import ModelSpec
from pawl.runtime.vllm import Demand, open_vllm
from pawl.sampling.engine import BuiltinSampler
from pawl.threads import ModelThread, all_of
from pawl.training.distributed import is_launched, is_worker
from pawl.training.distributed.parallel import DataParallelBackprop, DataParallelSampler, Worker, shard
from pawl.training.distributed.rpc import Workers, answer_calls, explain, joined
from pawl.training.step import Backprop, LocalBackprop
from pawl.types import BASE_SLOT, Sampler

T = TypeVar("T")
log = logging.getLogger(__name__)


_MODELS: WeakSet[torch.nn.Module] = WeakSet()


@dataclass(frozen=True)
class ModelRuntime:
    spec: ModelSpec
    model_thread: ModelThread
    policy: Policy
    sampler: Sampler
    backprop: Backprop

    async def read_adapter(self, name: str | Path | None) -> Adapter:
        return await self.model_thread(self.spec.read_adapter, name)

    def as_exported(self) -> "ModelRuntime":
        """For the gate. vLLM has the 16-bit base, and what is handed over is the quantised one plus the adapter."""
        if self.spec.sampling.engine == "builtin" or not self.policy.is_quantized:
            return self
        return replace(self, sampler=builtin_sampler(self.spec, self.policy, self.model_thread))

    async def sampler_for(self, other: ModelSpec) -> Sampler:
        """Load a second model on the same thread."""
        sampler = builtin_sampler(other, await self.model_thread(load_policy, other), self.model_thread)
        await sampler.update(BASE_SLOT, BASE)
        return sampler


@asynccontextmanager
async def open_runtime(
    spec: ModelSpec,
    scratch: Path | None = None,
    rank: int = 16,
    *,
    workers: Workers | None = None,
    shard_base: bool = False,
    demand: Demand | None = None,
) -> AsyncIterator[ModelRuntime]:
    """Load the model here and on any `workers`, whole or, with `shard_base`, split between them.

    For engines other than the built-in, `scratch` is a folder to hand adapters over in, and `rank` their highest.
    A colocated vLLM is sized to `demand`.
    """
    is_sharded = shard_base and workers is not None
    with (
        ModelThread() as model_thread,
        workers.naming_the_lost() if workers else nullcontext(),
        explaining_out_of_memory(),
    ):
        elsewhere = _load_on(workers, spec, is_sharded) if workers else []
        policy, *_ = await all_of([model_thread(load_policy, spec, is_sharded), *elsewhere])
        opening: AbstractAsyncContextManager[Sampler]
        if spec.sampling.engine == "builtin" or scratch is None:
            opening = nullcontext(builtin_sampler(spec, policy, model_thread))
        else:
            opening = open_vllm(spec, model_thread, scratch, rank, demand or Demand())
        async with opening as sampler:
            if workers and spec.sampling.engine == "builtin":
                sampler = DataParallelSampler(sampler, workers, model_thread, policy.device)
            await sampler.update(BASE_SLOT, BASE)
            backprop = DataParallelBackprop(policy, workers, is_sharded) if workers else LocalBackprop(policy)
            yield ModelRuntime(spec, model_thread, policy, sampler, backprop)


def _load_on(workers: Workers, spec: ModelSpec, is_sharded: bool) -> list[asyncio.Future[Any]]:
    if is_sharded and spec.base.quantize:
        raise InputError("A quantised base cannot be sharded. Choose one or the other.", "train.shard_base")
    model = spec.settings.model_copy(update=spec.base.model_dump(include={"revision", "dtype"}))
    model = model.model_copy(update={"adapter": None})  # they are sent its weights, and may not have its folder
    return list(map(asyncio.wrap_future, workers.call_all("load", model, spec.sampling, is_sharded)))


def load_policy(spec: ModelSpec, is_sharded: bool = False) -> Policy:
    if _MODELS:  # an earlier model's layers refer to each other, so their weights wait for the collector
        gc.collect()
    device = spec.device
    if device.type == "cpu":
        hardware.keep_freed_memory()
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # each thread has its own, and NCCL and FSDP go by it
    files = loading.pinned(spec.settings)
    model = loading.load_model(files, torch.device("cpu") if is_sharded else device, spec.dtype)
    if is_sharded:
        shard(model, device)
    policy = Policy(model)
    _MODELS.add(policy.decoder)
    log.info(
        "%s: %s on %s, on the %s.",
        spec.settings.name,
        " over ".join(filter(None, [hardware.dtype_name(policy.dtype), spec.base.quantize])),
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


def builtin_sampler(
    spec: ModelSpec, policy: Policy, model_thread: ModelThread, serving: bool = False
) -> BuiltinSampler:
    limits = spec.limits(policy.estimate)
    return BuiltinSampler(policy, model_thread, limits, spec.renderer.decode, serving, spec.renderer.grammars)


def on_first_rank(job: Callable[[Workers | None], T]) -> T:
    """Every rank returns the job's result. Without a launcher, this is the only one."""
    if not is_launched():
        return job(None)
    with joined() as group:
        if is_worker():
            with _deaf_to_signals():
                return threads.run(_serve_as_worker(group))
        workers = Workers(group, dist.get_world_size())
        log.info("Running on %d ranks.", workers.size)
        try:
            result = job(workers)
        except BaseException as error:
            workers.dismiss(failure=explain(error))
            raise
        workers.dismiss(result)
        return result


@contextmanager
def _deaf_to_signals() -> Iterator[None]:
    """A launcher signals every rank, and rank 0 needs the others until it has ended its step and saved it."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        yield


async def _serve_as_worker(group: Any) -> Any:
    async def load(model: ModelConfig, sampling: SamplingConfig, is_sharded: bool) -> tuple[Policy, Sampler]:
        spec = await model_thread(ModelSpec.of, model, sampling)
        policy = await model_thread(load_policy, spec, is_sharded)
        return policy, builtin_sampler(spec, policy, model_thread)

    with ModelThread() as model_thread, explaining_out_of_memory():
        return await answer_calls(group, Worker(model_thread, load))
