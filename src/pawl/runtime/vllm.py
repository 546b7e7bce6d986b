"""Setting vLLM up for a job: its options, its share of the memory, and whether it can do the job at all."""

import logging
import shlex
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from pawl import threads
from pawl.config.schema import Config, ModelConfig
from pawl.endpoint import Unavailable
from pawl.errors import InputError
from pawl.model import hardware
from pawl.model.lora import BASE, Adapter, fresh_adapter, linear_layers, shape_of
from pawl.runtime.spec import ModelSpec
from pawl.sampling.vllm.client import ClientPool, Unsuitable, VllmClient
from pawl.sampling.vllm.colocate import (
    Colocated,
    LocalVllm,
    Memory,
    Needs,
    answers_at_once,
    auto_share,
    measure_memory,
    require_room,
    state_per_answer,
    vllm_device,
)
from pawl.sampling.vllm.sampler import AdapterFolder, LoraRequest, VllmSampler, best_mode, is_correctable
from pawl.threads import ModelThread
from pawl.types import Row, Sampler, SamplingParams

log = logging.getLogger(__name__)


_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


@asynccontextmanager
async def open_vllm(
    spec: ModelSpec, model_thread: ModelThread, scratch: Path, rank: int, demand: "Demand"
) -> AsyncIterator[Sampler]:
    """It takes its adapters, of at most `rank`, through the folder `scratch`."""
    settings = spec.sampling
    backend: ClientPool | Colocated
    if settings.engine == "vllm-server":
        backend = ClientPool([VllmClient(url, spec.settings.name, settings) for url in settings.urls], settings.retries)
    else:
        vllm = await model_thread(_start_vllm, spec, demand, rank)
        backend = Colocated(vllm, best_mode(spec.encoder.params), model_thread)
    folder = AdapterFolder(scratch, spec.meta_model, spec.base)
    # On a CPU, vLLM 0.32 gives a request without an adapter the one in its last slot, if others in its batch have one.
    for_the_base = await model_thread(blank_adapter, spec, 1) if spec.device.type == "cpu" else BASE
    sampler = VllmSampler(backend, folder, model_thread, spec.dtype, spec.renderer, for_the_base)
    async with aclosing(backend), aclosing(sampler):
        yield sampler


def blank_adapter(spec: ModelSpec, rank: int) -> Adapter:
    """It changes nothing, and covers one layer."""
    path, layer = next(iter(linear_layers(spec.meta_model).items()))
    return fresh_adapter({path: layer}, rank, alpha=1, seed=0)


def _start_vllm(spec: ModelSpec, demand: "Demand", rank: int) -> LocalVllm:
    """It takes turns with the trainer on one thread, so more than two adapters are seldom in use at once."""
    base = spec.base
    options = engine_options(base, spec.encoder.params, rank, staleness=0) | {
        "model": base.name,
        "dtype": hardware.dtype_name(spec.dtype),
        "max_model_len": -1,  # the longest that fits
        "enforce_eager": spec.device.type == "cpu",
    }
    return LocalVllm(options | sizing_options(spec, demand, rank))


def room_for(rank: int) -> int:
    """The least `max_lora_rank` that holds `rank`, or else the highest that vLLM takes."""
    return next((allowed for allowed in _RANKS if allowed >= rank), _RANKS[-1])


def engine_options(model: ModelConfig, params: SamplingParams, rank: int, staleness: int) -> dict[str, Any]:
    if rank > _RANKS[-1]:
        raise InputError(f"vLLM takes no rank above {_RANKS[-1]}. Lower it, or use sampling.engine: builtin.", "lora.r")
    return {
        "revision": model.revision,
        "trust_remote_code": bool(model.init_kwargs.get("trust_remote_code")),
        "enable_lora": True,
        "max_lora_rank": room_for(rank),
        "max_loras": staleness + 2,  # each version that can still be trained on, and one that it is compared with
        "logprobs_mode": f"{best_mode(params)}_logprobs",
        "generation_config": "vllm",
        "structured_outputs_config": {"backend": "guidance"},  # the trainer must allow the very same tokens
    }


def command_line(name: str, options: Mapping[str, Any]) -> str:
    words = ["vllm", "serve", name]
    for option, value in options.items():
        flag = f"--{option.replace('_', '-')}"
        if isinstance(value, Mapping):
            words += [word for key, inner in value.items() for word in (f"{flag}.{key}", inner)]
        elif value is not None and value is not False:
            words += [flag] if value is True else [flag, str(value)]
    return f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 {shlex.join(words)}"


_MOST_ANSWERS = 512
_MOST_EVAL_ANSWERS = 256
_BYTES_PER_ADAPTER_NUMBER = 4 * 4
"""Weight, gradient and AdamW's two moments, in float32."""


@dataclass(frozen=True)
class Demand:
    """What a job asks of its sampler, and of the device beside it."""

    answers: int = _MOST_EVAL_ANSWERS
    """The most that are under way at once."""
    runs_ahead: bool = False
    """Whether episodes may be under way during training."""
    other_weights: int = 0
    """In bytes: of the judges and counterparts that load after the sampler has started."""

    @classmethod
    def of(cls, config: Config, eval_rows: int, others: Iterable[ModelSpec]) -> "Demand":
        train = config.train
        groups = train.max_inflight or (train.max_staleness + 1) * train.prompts_per_step
        in_training = min(groups * config.sampling.num_generations, _MOST_ANSWERS)
        in_evaluation = min(eval_rows * config.gate.samples_per_prompt, _MOST_EVAL_ANSWERS)
        other_weights = sum(other.estimate.weights for other in others if _is_on(other, vllm_device()))
        return cls(max(in_training, in_evaluation), train.max_staleness > 0, other_weights)


def check_room(spec: ModelSpec, demand: Demand, rank: int) -> None:
    """Before the trainer's weights load. Raises InputError if `auto` will find no share that holds the model."""
    if spec.sampling.gpu_memory_utilization == "auto" and _is_on(spec, vllm_device()):
        estimate = spec.estimate
        require_room(_needs(spec, demand, rank, vllm_device()), estimate.memory - estimate.weights)


def sizing_options(spec: ModelSpec, demand: Demand, rank: int) -> dict[str, Any]:
    """Once the trainer's weights have loaded. A number in the settings goes to vLLM as it is."""
    needs = _needs(spec, demand, rank, vllm_device())
    found = measure_memory(vllm_device())
    share = spec.sampling.gpu_memory_utilization
    if share == "auto":
        share = auto_share(needs, found)
    answers = spec.sampling.max_batch_size
    if answers == "auto":
        answers = answers_at_once(demand.answers, needs, found, share)
    log.info("vLLM gets %.2f of the device's memory, and decodes up to %d answers at once.", share, answers)
    return {"gpu_memory_utilization": share, "max_num_seqs": answers}


@dataclass(frozen=True)
class VllmPlan:
    """For `vllm-colocate`."""

    fits: bool
    least_gb: float
    """With the cache of one answer."""
    share: float | None
    """Its `gpu_memory_utilization`."""
    answers_at_once: int
    """At their longest."""


def plan_vllm(spec: ModelSpec, demand: Demand, rank: int, episode_tokens: int) -> VllmPlan:
    """What `sizing_options` would find on the trainer's GPU."""
    estimate, share = spec.estimate, spec.sampling.gpu_memory_utilization
    needs = _needs(spec, demand, rank, spec.device)
    memory = Memory(estimate.memory, estimate.memory - estimate.weights - estimate.libraries)
    try:
        share = auto_share(needs, memory) if share == "auto" else share
    except InputError:
        return VllmPlan(False, needs.least / 1e9, None, 0)
    size = round(share * memory.total)
    if not needs.least <= size <= memory.free - needs.trainer:
        return VllmPlan(False, needs.least / 1e9, share, 0)
    cache = size - needs.least + needs.least_cache
    held = cache // (needs.state_per_answer + episode_tokens * estimate.cache_per_token)
    most = demand.answers if spec.sampling.max_batch_size == "auto" else spec.sampling.max_batch_size
    return VllmPlan(True, needs.least / 1e9, share, max(1, min(held, most)))


def _needs(spec: ModelSpec, demand: Demand, rank: int, device: torch.device) -> Needs:
    """`device` is vLLM's."""
    settings, meta_model, estimate = spec.sampling, spec.meta_model, spec.estimate
    weights = estimate.weights
    if spec.settings.quantize:  # only the trainer's copy is
        weights = spec.dtype.itemsize * sum(parameter.numel() for parameter in meta_model.parameters())

    answers = demand.answers if settings.max_batch_size == "auto" else settings.max_batch_size
    state = state_per_answer(meta_model.config.get_text_config())
    one_turn = (settings.max_prompt_length or 1) + settings.completion_limit

    trainer, is_beside = demand.other_weights, _is_on(spec, device)
    if is_beside:
        adapter_numbers = rank * sum(sum(shape_of(layer)) for layer in linear_layers(meta_model).values())
        trainer += _BYTES_PER_ADAPTER_NUMBER * adapter_numbers
    never_sleeps = device.type == "cpu"
    return Needs(
        weights=weights,
        least_cache=state + one_turn * estimate.cache_per_token,
        most_cache=answers * (state + spec.encoder.context * estimate.cache_per_token),
        state_per_answer=state,
        trainer=trainer,
        overlaps_training=is_beside and (demand.runs_ahead or never_sleeps),
    )


def _is_on(spec: ModelSpec, device: torch.device) -> bool:
    return spec.device.type == device.type and not spec.device.index


async def check_engine(
    config: Config, spec: ModelSpec, scratch: Path, rows: Sequence[Row], rank: int, training: bool = True
) -> None:
    """Raises InputError, with the command that starts a suitable server.

    `scratch` and `rank` are those of `open_vllm`, and `rows` are all that the job will prompt with.
    """
    settings = config.sampling
    if settings.engine == "builtin":
        return
    engine_options(config.model, spec.encoder.params, rank, config.train.max_staleness)
    for place, temperature in (("sampling", settings.temperature), ("gate", config.gate.temperature)):
        if temperature and not 0.01 <= temperature <= 2:
            raise InputError("vLLM samples only at temperatures from 0.01 to 2.", f"{place}.temperature")
    if settings.engine == "vllm-colocate":
        if find_spec("vllm") is None:
            raise InputError("vllm-colocate needs vLLM in this environment: pip install vllm", "sampling.engine")
        return

    adapter_folder = AdapterFolder(scratch, spec.meta_model, spec.base)
    trial = threads.on_passing_thread(lambda: adapter_folder.put(blank_adapter(spec, rank), 0, spec.dtype))
    longest = cache(partial(_longest_episode, config, spec, rows))
    try:
        for url in settings.urls:
            try:
                await _try_out(url, config, spec, trial, longest, training)
            except Unavailable as failure:
                verdict = "does not suit this job" if isinstance(failure, Unsuitable) else "does not answer"
                raise InputError(
                    f"{url} {verdict}: {failure}.\nStart it with:\n  {vllm_command(config, spec, rank, url)}\n"
                    f"or, where there is no vLLM:\n  {serve_command(config, scratch, url)}",
                    "sampling.urls",
                ) from None
    finally:
        adapter_folder.remove(trial)  # no request has named it
        adapter_folder.close()


def vllm_command(config: Config, spec: ModelSpec, rank: int, url: str) -> str:
    """The shell line that starts vLLM at `url` for this job."""
    model, variable = spec.base, config.sampling.api_key_env
    options = _address(url) | engine_options(model, spec.encoder.params, rank, config.train.max_staleness)
    dtype = None if config.model.dtype == "auto" else model.dtype
    line = command_line(model.name, options | {"dtype": dtype, "max_model_len": "auto"})
    return f'VLLM_API_KEY="${variable}" {line}' if variable else line


def serve_command(config: Config, scratch: Path, url: str) -> str:
    """The same for `pawl serve`."""
    model, variable = config.model, config.sampling.api_key_env
    words = ["pawl", "serve", model.name, "--adapters", str(scratch)]
    for option, value in (_address(url) | {"dtype": model.dtype, "revision": model.revision}).items():
        if value not in ("auto", None):
            words += [f"--{option}", str(value)]
    if model.init_kwargs.get("trust_remote_code"):
        words.append("--trust-remote-code")
    line = shlex.join(words)
    return f'PAWL_API_KEY="${variable}" {line}' if variable else line


def _address(url: str) -> dict[str, str | int | None]:
    """Without a host, vLLM would listen on every interface."""
    parts = urlsplit(url)
    return {"host": parts.hostname, "port": parts.port or (8000 if parts.scheme == "https" else 80)}


async def _try_out(
    url: str, config: Config, spec: ModelSpec, trial: LoraRequest, longest: Callable[[], int], training: bool
) -> None:
    server, encoder = VllmClient(url, config.model.name, config.sampling), spec.encoder
    try:
        info = await server.info()
        if training and not is_correctable(info.mode, encoder.params):
            raise Unsuitable(
                "with --logprobs-mode processed_logprobs, its log-probabilities cannot be trained on together with "
                "sampling.repetition_penalty or min_completion_length"
            )
        if info.context < encoder.context and info.context < longest():
            raise Unsuitable(
                f"its context holds {info.context:,} tokens, and an episode can have {longest():,}. Give it more "
                f"(--max-model-len), or set env.max_total_tokens: {info.context}"
            )
        await server.replica(trial)
        await server.unload(trial)
    finally:
        await server.close()


def _longest_episode(config: Config, spec: ModelSpec, rows: Sequence[Row]) -> int:
    """Only where the environment adds nothing can the rows say how long a prompt is."""
    encoder = spec.encoder
    if config.env.max_turns > 1:
        return encoder.context
    longest = max(map(encoder.length, rows), default=0) if config.env.use == "single" else encoder.limit
    return min(longest, encoder.limit) + config.sampling.completion_limit
