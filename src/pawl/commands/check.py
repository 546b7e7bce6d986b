"""`pawl check`: all that can be known of a run without loading its weights."""

import math
from collections.abc import Hashable
from dataclasses import asdict, dataclass, field
from statistics import median_low
from typing import Any

from pawl.commands.audit import failures_unlogged
from pawl.commands.memory_plan import MemoryPlan, plan_run, plan_warm_start_alone, size_of
from pawl.commands.setup import Job, Rewards, Rows, open_job
from pawl.commands.timing import TimeEstimate, time_run, time_warm_start_alone
from pawl.commands.train import prepare, prepare_sft
from pawl.config.envs import CustomEnv, PayingEnv
from pawl.config.load import ConfigSource, load_config
from pawl.config.schema import Config
from pawl.envs.custom import is_agent
from pawl.errors import InputError
from pawl.evaluation.stats import smallest_detectable_gain
from pawl.evaluation.verdict import look_alpha
from pawl.model import hardware
from pawl.model.architectures import is_tested
from pawl.model.lora import Adapter, highest_rank
from pawl.rollout import Actor, rollout_row
from pawl.runs.resume import Settings
from pawl.runtime.spec import ModelSpec
from pawl.runtime.vllm import vllm_command
from pawl.threads import EventLoop
from pawl.training.sft import WarmStart
from pawl.types import BASE_SLOT, Request, Tokens, Turn

ROWS_COUNTED = 2000
_OPENED_BY_THE_ENVIRONMENT = {"role": "user", "content": "(what the environment opens with)"}


@dataclass(frozen=True)
class CheckResult:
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
    memory: MemoryPlan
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
    time: TimeEstimate | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def check(
    config: ConfigSource,
    *overrides: str,
    gpu: float | None = None,
    time: bool = False,
    rewards: Rewards = None,
    metrics: Rewards = None,
    rows: Rows = None,
    eval_rows: Rows = None,
) -> CheckResult:
    """Raises InputError for whatever would stop `train` before its first step, short of the weights themselves.

    A config with a warm start and neither prompts nor rewards is checked for `sft`, and its `steps` are 0.
    `gpu` plans for a card of that many GB. `time` loads the weights after all, and times two steps on this machine.
    """
    if gpu is not None and not 1 <= gpu <= 10_000:
        raise InputError("--gpu takes the card's memory in GB, such as 24.")
    if gpu and time:
        raise InputError("--time measures this machine, and --gpu plans for another. Give one at a time.")
    settings = load_config(config, overrides)
    if gpu:
        settings = settings.changed(model={"device": "cpu"})
    if rows is None and rewards is None and _is_only_a_warm_start(settings):
        return _check_warm_start(settings, gpu, time)
    with open_job(settings, (), rewards, metrics, rows, eval_rows, trains=True) as job:
        start, first_prompt = prepare(job, engine_is_here=not gpu), job.loop.run(_first_prompt(job))
        timed = job.loop.run(time_run(job, start)) if time else None
    spec, encoder, train = _planned(job.spec, gpu), job.spec.encoder, job.splits.train
    lengths = [encoder.length(row) for row in train[:: math.ceil(len(train) / ROWS_COUNTED)]]
    if not any(lengths) or is_agent(job.config.env):  # the environment writes the prompts
        lengths = [len(first_prompt)]
    beside = [_planned(other, gpu) for other in job.frozen.local.values()]
    memory = plan_run(job, spec, beside, start.first, min(max(lengths), encoder.limit))
    urls = job.config.sampling.urls if job.config.sampling.engine == "vllm-server" else []
    return CheckResult(
        **_about_the_model(job.config, spec, memory, start.first, start.warm_start),
        first_prompt=encoder.renderer.tokenizer.decode(first_prompt),
        prompt_tokens=_counted(lengths, encoder.limit),
        train_rows=len(train),
        watch_rows=len(job.splits.watch),
        eval_rows=len(job.confirm.rows),
        steps=job.total_steps,
        rewards=job.scorer.names,
        metrics=[metric.name for metric in job.confirm.metrics],
        vllm_commands=[vllm_command(job.config, spec, highest_rank(start.first), url) for url in urls],
        smallest_detectable_gain=smallest_detectable_gain(
            len(job.confirm.deciding.prompts), look_alpha(job.config.gate.alpha, 1)
        ),
        time=timed,
    )


def _planned(spec: ModelSpec, gpu: float | None) -> ModelSpec:
    return spec.on_a_card(int(gpu * 1e9)) if gpu else spec


def _is_only_a_warm_start(config: Config) -> bool:
    return config.sft is not None and not (config.data.train or config.rewards or isinstance(config.env, PayingEnv))


def _check_warm_start(config: Config, gpu: float | None, time: bool) -> CheckResult:
    with EventLoop() as loop:
        spec, warm_start, first = prepare_sft(Settings(config, None), loop)
        timed = loop.run(time_warm_start_alone(spec, warm_start, first)) if time else None
    spec, examples = _planned(spec, gpu), warm_start.examples
    return CheckResult(
        **_about_the_model(config, spec, plan_warm_start_alone(spec, warm_start, first), first, warm_start),
        first_prompt=spec.renderer.tokenizer.decode(examples[0].turns[0].prompt_ids),
        prompt_tokens=_counted([len(example.turns[0].prompt_ids) for example in examples], spec.encoder.context),
        time=timed,
    )


def _about_the_model(
    config: Config, spec: ModelSpec, memory: MemoryPlan, first: Adapter, warm_start: WarmStart | None
) -> dict[str, Any]:
    return {
        "config": config.model_dump(mode="json", by_alias=True),
        "device": f"a GPU of {spec.memory / 1e9:g} GB" if spec.memory else hardware.describe(spec.device),
        "dtype": hardware.dtype_name(spec.dtype),
        "path": "fast" if is_tested(spec.meta_model) else "plain",
        "trainable_parameters": size_of(first),
        "memory_gb": memory.peak_gb,
        "device_memory_gb": spec.estimate.memory / 1e9,
        "memory": memory,
        "sft_rows": len(warm_start.examples) if warm_start else 0,
        "sft_steps": warm_start.total_steps if warm_start else 0,
    }


def _counted(lengths: list[int], limit: int) -> dict[str, int]:
    spread = {"min": min(lengths), "median": median_low(lengths), "max": max(lengths)}
    return spread | {"limit": limit, "over": sum(length > limit for length in lengths), "counted": len(lengths)}


async def _first_prompt(job: Job) -> Tokens:
    """The user's own class or agent plays until it asks for a turn, so that a slip in it shows now."""
    row, encoder = job.splits.train[0], job.spec.encoder
    if not isinstance(job.config.env, CustomEnv):
        return encoder.encode(row.messages + (() if row.has_prompt else (_OPENED_BY_THE_ENVIRONMENT,)), row.tools)
    actor = Actor(_NoSampler(), encoder, job.env_builder, job.config.env, BASE_SLOT, encoder.params, 1, seed=0)
    try:
        with failures_unlogged():
            (group,) = await rollout_row([actor], row, 0)
    except _Asked as asked:
        return asked.args[0]
    finally:
        await job.env_builder.close()
    cause = group.episodes[0].notes.get("env/error", "its opening fills the context")
    raise InputError(f"The environment cannot begin an episode: {cause}", row.place)


class _Asked(Exception):
    """With the prompt."""


class _NoSampler:
    replicas = 1

    async def sample(self, request: Request) -> Turn:
        raise _Asked(request.prompt_ids)

    async def update(self, slot: str, adapter: Adapter, version: int = 0) -> None:
        pass

    def forget(self, conversation: Hashable) -> None:
        pass
