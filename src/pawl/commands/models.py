"""The models that a command names: which weights each stands for, and loading them side by side."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from pawl.commands.pilot import with_sized_answers
from pawl.commands.setup import Job
from pawl.config.schema import ModelConfig
from pawl.errors import InputError
from pawl.evaluation.evaluate import EvalModel
from pawl.model.lora import BASE, highest_rank
from pawl.runs.folder import RunFolder
from pawl.runs.saved_model import find_model
from pawl.runtime.model import open_runtime
from pawl.runtime.served import ServedModel, exported_from, is_url, open_served
from pawl.runtime.spec import ModelSpec
from pawl.threads import on_passing_thread

log = logging.getLogger(__name__)

LocalModel = tuple[ModelSpec, str | Path | None]
"""Weights, and the adapter over them."""
ModelSource = LocalModel | ServedModel


def resolve_source(job: Job, name: str | Path | None, api_key_env: str | None) -> ModelSource:
    """For a MODEL argument that may be a URL."""
    if is_url(name):
        return ServedModel.at(str(name), api_key_env)
    if api_key_env:
        raise InputError(f"A key is for a model at a URL, and {name or job.config.model.name} is none.")
    return resolve_model(job, name)


def origin_of(job: Job, name: str | Path, api_key_env: str | None) -> str | Path:
    """Where to look for a model's run. A server's is the run that it names, beside the config's, or else that one."""
    if not is_url(name):
        return name
    own, named = job.config.run_dir, job.loop.run(exported_from(ServedModel.at(str(name), api_key_env)))
    beside = (folder for folder in own.parent.glob("*") if folder.name == named and RunFolder(folder).manifest)
    return next(beside, own)


def resolve_model(job: Job, name: str | Path | None) -> LocalModel:
    """The weights and the adapter that a MODEL argument stands for. Dtype, limits and prompts stay the config's."""
    own = job.spec
    if name is None:
        return own, own.settings.adapter
    saved = find_model(name)
    weights = saved.weights
    if saved.adapter and (not weights.name or (Path(weights.name).is_absolute() and not Path(weights.name).exists())):
        log.warning('The base of %s, "%s", is not here, so model.name stands in for it.', name, weights.name)
        return own, saved.adapter
    if _same_weights(weights, own):
        return own, saved.adapter
    settings = own.settings.model_copy(update=weights.model_dump(include={"name", "revision", "quantize", "adapter"}))
    if saved.adapter and weights.name != own.settings.name and settings.init_kwargs.get("trust_remote_code"):
        # The adapter's files chose this base, and the user has not.
        log.warning(
            "trust_remote_code does not extend to %s, the base of %s, unless it is model.name.", weights.name, name
        )
        settings = settings.model_copy(update={"init_kwargs": settings.init_kwargs | {"trust_remote_code": False}})
    sampling = own.sampling.model_copy(update={"engine": "builtin"})  # a server has only the config's base
    return ModelSpec.of(settings, sampling, job.config.env.max_total_tokens, own.renderer.now), saved.adapter


def _same_weights(weights: ModelConfig, spec: ModelSpec) -> bool:
    revisions = (None, spec.settings.revision, spec.base.revision)
    is_held_alike = weights.quantize in (None, spec.base.quantize)
    return weights.name == spec.settings.name and weights.revision in revisions and is_held_alike


@asynccontextmanager
async def load_models(job: Job, sources: Mapping[str, ModelSource]) -> AsyncIterator[list[EvalModel]]:
    """Have them all ready at once, by name."""
    local = {name: source for name, source in sources.items() if not isinstance(source, ServedModel)}
    async with AsyncExitStack() as stack:
        stack.push_async_callback(job.env_builder.close)
        spec = job.spec.with_sampling(job.spec.sampling.model_copy(update={"engine": "builtin"}))
        served = {
            name: await stack.enter_async_context(open_served(source, spec))
            for name, source in sources.items()
            if isinstance(source, ServedModel)
        }
        models = await stack.enter_async_context(_load_local(job, local)) if local else {}
        if job.frozen.needs_weights and not local:
            await stack.enter_async_context(job.load_model(0, spec))
        for name, runtime in served.items():
            models[name] = EvalModel((await with_sized_answers(job, runtime, [BASE]))[1], BASE, name)
        yield [models[name] for name in sources]


@asynccontextmanager
async def _load_local(job: Job, sources: Mapping[str, LocalModel]) -> AsyncIterator[dict[str, EvalModel]]:
    """Those over the same base share one copy of it."""
    adapters = {name: on_passing_thread(partial(spec.read_adapter, path)) for name, (spec, path) in sources.items()}
    rank = highest_rank(*adapters.values())
    first, *others = specs = dict.fromkeys(spec for spec, _ in sources.values())
    if any(spec.sampling.engine != "builtin" for spec in specs):
        await job.check_engine(rank, training=False)
    async with AsyncExitStack() as stack:
        runtimes = {first: await stack.enter_async_context(job.load_model(rank, first))}
        for spec in others:
            runtimes[spec] = await stack.enter_async_context(open_runtime(spec))
        for spec, runtime in runtimes.items():
            own = [adapters[name] for name, (other, _) in sources.items() if other is spec]
            _, runtimes[spec] = await with_sized_answers(job, runtime, own)
        yield {name: EvalModel(runtimes[spec], adapters[name], name) for name, (spec, _) in sources.items()}
