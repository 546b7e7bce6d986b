"""`pawl check`: all that can be known of a run without loading its weights."""

from dataclasses import asdict, dataclass, field
from statistics import median_low
from typing import Any

from pawl import threads
from pawl.config.envs import ClassEnv, PayingEnv
from pawl.config.load import ConfigSource, load_config
from pawl.config.settings import Config
from pawl.envs.env import EnvFailure
from pawl.episode import Message
from pawl.errors import InputError
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.engine_check import vllm_command
from pawl.jobs.job import Job, Rewards, Rows, open_job
from pawl.jobs.sft import WarmStart, prepare_alone
from pawl.jobs.train import prepare
from pawl.learn.backprop import is_checkpointed
from pawl.learn.learner import token_budget
from pawl.model import hardware
from pawl.model.architectures import is_tested
from pawl.model.lora import Adapter, highest_rank, tensors
from pawl.model.sizing import Footprint
from pawl.runs.settings import Settings
from pawl.verdict.budget import look_alpha
from pawl.verdict.power import smallest_detectable_gain

ROWS_COUNTED = 2000
_OPENED_BY_THE_ENVIRONMENT = {"role": "user", "content": "(what the environment opens with)"}


@dataclass(frozen=True)
class Findings:
    config: dict[str, Any]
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
    sft_rows: int
    sft_steps: int
    train_rows: int = 0
    watch_rows: int = 0
    eval_rows: int = 0
    steps: int = 0
    rewards: list[str] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)
    vllm_commands: list[str] = field(default_factory=list)
    """For `vllm-server`: how to start each server."""
    smallest_detectable_gain: float | None = None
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
    """Raises InputError for whatever would stop `train` before its first step, short of the weights themselves.

    A config with a warm start and neither prompts nor rewards is checked for `sft`, and its `steps` are 0.
    """
    settings = load_config(config, overrides)
    if rows is None and rewards is None and _is_only_a_warm_start(settings):
        return _check_warm_start(settings)
    with open_job(settings, (), rewards, metrics, rows, eval_rows, trains=True) as job:
        start, opening = prepare(job), threads.run(_first_opening(job))
    blueprint, prompter, train = job.blueprint, job.blueprint.prompter, job.splits.train
    first_prompt = prompter.encode(opening, train[0].tools)
    lengths = [prompter.length(row) for row in train[:: -(-len(train) // ROWS_COUNTED)]]
    if not any(lengths):  # the environment writes the prompts
        lengths = [len(first_prompt)]
    footprint = Footprint.of(blueprint.skeleton, blueprint.device, blueprint.dtype)
    peak = _peak_memory(job, footprint, _size(start.first), min(max(lengths), prompter.limit))
    beside = sum(Footprint.of(other.skeleton, other.device, other.dtype).weights for other in job.frozen.local.values())
    urls = job.config.sampling.urls if job.config.sampling.engine == "vllm-server" else []
    return Findings(
        **_about_the_model(job.config, blueprint, footprint, start.first, start.warm_start),
        first_prompt=prompter.renderer.tokenizer.decode(first_prompt),
        prompt_tokens=_counted(lengths, prompter.limit),
        memory_gb=(peak + beside) / 1e9,
        train_rows=len(train),
        watch_rows=len(job.splits.watch),
        eval_rows=len(job.confirm.rows),
        steps=job.total_steps,
        rewards=job.scorer.names,
        metrics=[measure.name for measure in job.confirm.measures],
        vllm_commands=[vllm_command(job.config, blueprint, highest_rank(start.first), url) for url in urls],
        smallest_detectable_gain=smallest_detectable_gain(
            len(job.confirm.measures[0].prompts), look_alpha(job.config.gate.alpha, 1)
        ),
    )


def _is_only_a_warm_start(config: Config) -> bool:
    return config.sft is not None and not (config.data.train or config.rewards or isinstance(config.env, PayingEnv))


def _check_warm_start(config: Config) -> Findings:
    blueprint, warm_start, first = prepare_alone(Settings(config, None))
    examples, footprint = warm_start.examples, Footprint.of(blueprint.skeleton, blueprint.device, blueprint.dtype)
    longest = max(len(turn.prompt_ids) + len(turn.sampled_ids) for example in examples for turn in example.turns)
    packed = max(longest, min(token_budget(config.train, footprint), warm_start.settings.rows_per_step * longest))
    return Findings(
        **_about_the_model(config, blueprint, footprint, first, warm_start),
        first_prompt=blueprint.prompter.renderer.tokenizer.decode(examples[0].turns[0].prompt_ids),
        prompt_tokens=_counted([len(example.turns[0].prompt_ids) for example in examples], blueprint.prompter.context),
        memory_gb=footprint.peak(_size(first), 0, packed, is_checkpointed(config.train, footprint, packed)) / 1e9,
    )


def _about_the_model(
    config: Config, blueprint: Blueprint, footprint: Footprint, first: Adapter, warm_start: WarmStart | None
) -> dict[str, Any]:
    return {
        "config": config.model_dump(mode="json", by_alias=True),
        "device": hardware.describe(blueprint.device),
        "dtype": hardware.dtype_name(blueprint.dtype),
        "path": "fast" if is_tested(blueprint.skeleton) else "plain",
        "trainable_parameters": _size(first),
        "device_memory_gb": footprint.memory / 1e9,
        "sft_rows": len(warm_start.examples) if warm_start else 0,
        "sft_steps": warm_start.total_steps if warm_start else 0,
    }


def _size(adapter: Adapter) -> int:
    return sum(tensor.numel() for tensor in tensors(adapter))


def _counted(lengths: list[int], limit: int) -> dict[str, int]:
    spread = {"min": min(lengths), "median": median_low(lengths), "max": max(lengths)}
    return spread | {"limit": limit, "over": sum(length > limit for length in lengths), "counted": len(lengths)}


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


def _peak_memory(job: Job, footprint: Footprint, parameters: int, prompt: int) -> int:
    sampling, train, shares_prefixes = job.config.sampling, job.config.train, is_tested(job.blueprint.skeleton)
    # The environment is taken to say as much as the policy may.
    said = (2 * job.config.env.max_turns - 1) * sampling.max_completion_length
    episode = min(prompt + said, job.blueprint.prompter.context)
    group = sampling.num_generations * episode - (sampling.num_generations - 1) * prompt * shares_prefixes
    batch = train.prompts_per_step * group
    packed = max(episode, min(token_budget(train, footprint, prompt * shares_prefixes), batch))
    states = train.prompts_per_step * (sampling.num_generations + 1) * footprint.cache_per_sequence
    capacity = job.blueprint.limits(footprint).cache_tokens * footprint.cache_per_token
    cached = min(batch * footprint.cache_per_token + states, capacity)
    return footprint.peak(parameters, cached, packed, is_checkpointed(train, footprint, packed))
