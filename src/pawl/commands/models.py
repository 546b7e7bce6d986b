"""The models that a command names: which weights each stands for, and loading them side by side."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from pawl.commands.pilot import with_sized_answers
from pawl.commands.setup import Job
from pawl.config.schema import ModelConfig
from pawl.evaluation.evaluate import EvalModel
from pawl.model.lora import highest_rank
from pawl.runs.saved_model import find_model
from pawl.runtime.model import open_runtime
from pawl.runtime.spec import ModelSpec
from pawl.threads import on_passing_thread

log = logging.getLogger(__name__)

ModelSource = tuple[ModelSpec, str | Path | None]
"""Weights, and the adapter over them."""


def resolve_model(job: Job, name: str | Path | None) -> ModelSource:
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
    """Load them all at once, by name. Those over the same base share one copy of it."""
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
        yield [EvalModel(runtimes[spec], adapters[name], name) for name, (spec, _) in sources.items()]
