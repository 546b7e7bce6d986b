"""`max_completion_length: auto`: a pilot sample finds how much room the model's answers need."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from pawl.commands.setup import Job
from pawl.envs.custom import is_agent
from pawl.errors import InputError, RunError
from pawl.model.lora import Adapter, highest_rank
from pawl.rollout import rollout_row
from pawl.runtime.served import Runtime
from pawl.seeds import derive_seed, row_index
from pawl.threads import all_of

R = TypeVar("R", bound=Runtime)
log = logging.getLogger(__name__)

_PROMPTS, _MAY_BE_CUT = 16, 2
_MOST_TOKENS = 8192
_MOST_RAW_TOKENS = 1024
"""With no chat template, a model may never end an answer."""


async def with_sized_answers(job: Job, runtime: R, adapters: Sequence[Adapter]) -> tuple[Job, R]:
    """The same two, with a number in place of `auto` that suits all of `adapters`."""
    if job.config.sampling.max_completion_length != "auto":
        return job, runtime
    limit = max([await _pilot(job, runtime, adapter) for adapter in adapters])
    return with_limit(job, limit), _runtime_for(runtime, limit)


async def _pilot(job: Job, runtime: Runtime, adapter: Adapter) -> int:
    """Double the limit while it cuts answers off, and take the least that does about as well as any."""
    limit, cut = job.config.sampling.completion_limit, list(range(_PROMPTS))
    most = _MOST_TOKENS if runtime.spec.renderer.has_template else _MOST_RAW_TOKENS
    await runtime.sampler.update("pilot", adapter)
    counts: dict[int, int] = {}
    while True:
        try:
            cut = await _cut_off(job, _runtime_for(runtime, limit), cut)
        except RunError:
            if not counts or runtime.spec.sampling.engine != "vllm-colocate":
                raise
            limit //= 2  # its context is as long as its memory allows
            break
        counts[limit] = len(cut)
        if len(cut) <= _MAY_BE_CUT or 2 * limit > most or not await _has_room(job, runtime, adapter, 2 * limit):
            break
        log.info("%d of %d pilot answers go past %d tokens. Trying %d.", len(cut), _PROMPTS, limit, 2 * limit)
        limit *= 2
    if len(cut) > _MAY_BE_CUT:
        message = "%d of %d pilot answers do not end within %d tokens. Set sampling.stop or max_completion_length."
        log.warning(message, len(cut), _PROMPTS, limit)
        limit = min(tried for tried, count in counts.items() if count <= len(cut) + _MAY_BE_CUT)
    log.info("sampling.max_completion_length is %d, from a pilot sample.", limit)
    return limit


async def _cut_off(job: Job, runtime: Runtime, draws: Sequence[int]) -> list[int]:
    """Those of `draws` whose episode reaches the limit. They are training rows, and nothing scores them."""
    rows, seed = job.splits.train, derive_seed("pilot")
    actor = replace(job.actor(runtime, "pilot"), group_size=1, seed=seed)
    played = await all_of(rollout_row([actor], rows[row_index(draw, len(rows), seed)], draw) for draw in draws)
    return [group.draw for (group,) in played if group.episodes[0].is_truncated]


async def _has_room(job: Job, runtime: Runtime, adapter: Adapter, limit: int) -> bool:
    """Beside every prompt, for each turn, in the model's context and in that of any server."""
    spec, rows = runtime.spec, job.splits.rows
    turns = 2 if is_agent(job.config.env) else job.config.env.max_turns  # an agent's calls need not share a context
    if limit * turns >= spec.encoder.context:
        return False
    try:
        if _runtime_for(runtime, limit).spec.encoder.too_long(rows) != spec.encoder.too_long(rows):
            return False
        if spec.sampling.engine == "vllm-server":
            await with_limit(job, limit).check_engine(highest_rank(adapter), training=False)
    except InputError:
        return False
    return True


def with_limit(job: Job, limit: int) -> Job:
    config = job.config.changed(sampling={"max_completion_length": limit})
    return replace(job, config=config, spec=job.spec.with_sampling(config.sampling))


def _runtime_for(runtime: R, limit: int) -> R:
    sampling = runtime.spec.sampling.model_copy(update={"max_completion_length": limit})
    return replace(runtime, spec=runtime.spec.with_sampling(sampling))
