"""`pawl check`: all that can be known of a run without loading its weights."""

from dataclasses import asdict, dataclass
from statistics import median_low
from typing import Any

from pawl import threads
from pawl.config.envs import ClassEnv
from pawl.envs.env import EnvFailure
from pawl.episode import Message
from pawl.errors import InputError
from pawl.jobs.engine_check import vllm_command
from pawl.jobs.job import ConfigSource, Job, Rewards, Rows, open_job
from pawl.jobs.train import prepare
from pawl.learn.learner import token_budget
from pawl.model import hardware
from pawl.model.lora import highest_rank, tensors
from pawl.model.policy import is_tested
from pawl.model.sizing import Footprint
from pawl.verdict.power import smallest_detectable_gain

ROWS_COUNTED = 2000
_OPENED_BY_THE_ENVIRONMENT = {"role": "user", "content": "(what the environment opens with)"}


@dataclass(frozen=True)
class Findings:
    config: dict[str, Any]
    train_rows: int
    watch_rows: int
    eval_rows: int
    steps: int
    sft_rows: int
    sft_steps: int
    rewards: list[str]
    metrics: list[str]
    first_prompt: str
    prompt_tokens: dict[str, int]
    """The `min`, `median` and `max` of `counted` training rows, and how many are `over` the `limit`."""
    device: str
    dtype: str
    path: str
    trainable_parameters: int
    memory_gb: float
    """An estimate of the peak, with the longest prompts and answers."""
    device_memory_gb: float
    vllm_commands: list[str]
    """For `vllm-server`: how to start each server."""
    smallest_detectable_gain: float | None
    """On a right-or-wrong metric: the gain that the gate would promote 80% of the time."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def check(
    config: ConfigSource,
    *overrides: str,
    rewards: Rewards = None,
    metrics: Rewards = None,
    rows: Rows = None,
    eval_rows: Rows = None,
) -> Findings:
    """Raises InputError for whatever would stop `train` before its first step, short of the weights themselves."""
    with open_job(config, overrides, rewards, metrics, rows, eval_rows) as job:
        start, opening = prepare(job), threads.run(_first_opening(job))
    blueprint, train = job.blueprint, job.splits.train
    renderer, limit = blueprint.prompter.renderer, blueprint.prompter.limit
    lengths = [blueprint.prompter.length(row) for row in train[:: -(-len(train) // ROWS_COUNTED)]]
    if not any(lengths):  # the environment writes the prompts
        lengths = [len(blueprint.prompter.encode(opening, train[0].tools))]
    parameters = sum(tensor.numel() for tensor in tensors(start.first))
    footprint = Footprint.of(blueprint.skeleton, blueprint.device, blueprint.dtype)
    beside = sum(Footprint.of(other.skeleton, other.device, other.dtype).weights for other in job.frozen.local.values())
    urls = job.config.sampling.urls if job.config.sampling.engine == "vllm-server" else []
    is_fast = is_tested(blueprint.skeleton)
    return Findings(
        config=job.config.model_dump(mode="json", by_alias=True),
        train_rows=len(train),
        watch_rows=len(job.splits.watch),
        eval_rows=len(job.splits.confirm),
        steps=job.total_steps,
        sft_rows=len(start.warm_start.examples) if start.warm_start else 0,
        sft_steps=start.warm_start.total_steps if start.warm_start else 0,
        rewards=job.scorer.names,
        metrics=[measure.name for measure in job.confirm.measures],
        first_prompt=renderer.tokenizer.decode(blueprint.prompter.encode(opening, train[0].tools)),
        prompt_tokens={
            "min": min(lengths),
            "median": median_low(lengths),
            "max": max(lengths),
            "limit": limit,
            "over": sum(length > limit for length in lengths),
            "counted": len(lengths),
        },
        device=hardware.describe(blueprint.device),
        dtype=hardware.dtype_name(blueprint.dtype),
        path="fast" if is_fast else "plain",
        trainable_parameters=parameters,
        memory_gb=(_peak_memory(job, footprint, parameters, min(max(lengths), limit), is_fast) + beside) / 1e9,
        device_memory_gb=footprint.memory / 1e9,
        vllm_commands=[vllm_command(job.config, blueprint, highest_rank(start.first), url) for url in urls],
        smallest_detectable_gain=smallest_detectable_gain(len(job.confirm.measures[0].prompts), job.config.gate.alpha),
    )


async def _first_opening(job: Job) -> tuple[Message, ...]:
    """The user's own class is reset once, so that a slip in it shows now."""
    row = job.splits.train[0]
    if not isinstance(job.config.env, ClassEnv):
        return row.messages + (() if row.has_prompt else (_OPENED_BY_THE_ENVIRONMENT,))
    async with job.world.pose(row, seed=0) as problem:
        env = problem.new_env(0)
        try:
            return await env.reset(row)
        except EnvFailure as failure:
            raise InputError(f"The environment cannot begin an episode: {failure}", row.place) from None
        finally:
            await env.close()


def _peak_memory(job: Job, footprint: Footprint, parameters: int, prompt: int, shares_prefixes: bool) -> int:
    sampling, train = job.config.sampling, job.config.train
    # The environment is taken to say as much as the policy may.
    said = (2 * job.config.env.max_turns - 1) * sampling.max_completion_length
    episode = min(prompt + said, job.blueprint.prompter.context)
    group = sampling.num_generations * episode - (sampling.num_generations - 1) * prompt * shares_prefixes
    batch = train.prompts_per_step * group
    packed = max(episode, min(token_budget(train, footprint, prompt * shares_prefixes), batch))
    checkpointing = train.gradient_checkpointing
    cached = min(batch, job.blueprint.limits(footprint).cache_tokens)
    is_checkpointed = footprint.needs_checkpointing(packed) if checkpointing == "auto" else checkpointing
    return footprint.peak(parameters, cached, packed, is_checkpointed)
