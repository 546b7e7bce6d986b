"""A job: all that a command can read and check before any weights load, and then loading them."""

import logging
import math
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from pawl.config.envs import PayingEnv, ServerEnv
from pawl.config.load import ConfigSource
from pawl.config.rewards import EnvReward, RewardConfig
from pawl.config.schema import Config
from pawl.data.keys import likenesses
from pawl.data.records import has_column
from pawl.data.splits import Splits
from pawl.envs.load import Sources, load_envs
from pawl.errors import InputError
from pawl.evaluation.evaluate import EvalSet, Metric, metrics_for
from pawl.rewards.functions import describe
from pawl.rewards.runner import Function
from pawl.rewards.scorer import RewardResources, Scorer
from pawl.rollout import Actor, PromptEncoder
from pawl.runs.folder import RunFolder
from pawl.runs.resume import Settings, load_settings
from pawl.runs.saved_model import among, read_history
from pawl.runtime.frozen import FrozenModels
from pawl.runtime.model import ModelRuntime, open_runtime
from pawl.runtime.served import Runtime
from pawl.runtime.spec import ModelSpec
from pawl.runtime.vllm import Demand, check_engine, check_room
from pawl.threads import EventLoop
from pawl.training.distributed.rpc import Workers
from pawl.training.hooks import GivenHooks, Hooks, with_hooks
from pawl.types import EnvGroupBuilder, Row

log = logging.getLogger(__name__)

Rewards = Sequence[Function | Mapping[str, Any] | str] | None
Rows = Iterable[Any] | None

_CENTERING_TOP_LOGPROBS = 8
_MESSAGES_WITHOUT_TEMPLATE = (
    "The prompts are lists of messages, and model.chat_template is none, so they are written as plain lines. "
    "TRL would apply the model's template to them: for that, set model.chat_template: auto."
)


@dataclass(frozen=True)
class Job:
    config: Config
    spec: ModelSpec
    frozen: FrozenModels
    env_builder: EnvGroupBuilder
    splits: Splits
    total_steps: int
    scorer: Scorer
    confirm: EvalSet
    watch: EvalSet
    metric_scorers: Sequence[Scorer]
    """One for each of `gate.metrics`."""
    loop: EventLoop
    written: dict[str, Any] | None
    """See `Settings`."""
    resources: RewardResources
    hooks: Hooks
    """None are loaded unless the job trains."""
    workers: Workers | None = None
    """The other ranks, under a launcher."""

    @asynccontextmanager
    async def load_model(self, rank: int, spec: ModelSpec | None = None) -> AsyncIterator[ModelRuntime]:
        """The job's model, or another in its place, ready for adapters of `rank`, with its judges and environments."""
        rank, shard_base = rank or self.config.lora.r, self.config.train.shard_base
        async with open_runtime(
            spec or self.spec, self._scratch, rank, workers=self.workers, shard_base=shard_base, demand=self.demand
        ) as runtime:
            try:
                with self.frozen.attached(runtime):
                    yield runtime
            finally:
                await self.env_builder.close()

    @property
    def settings(self) -> Settings:
        return Settings(self.config, self.written)

    @property
    def _scratch(self) -> Path:
        """Where vLLM is handed adapters."""
        return self.config.run_dir.parent / ".adapters"

    @property
    def demand(self) -> Demand:
        return Demand.of(self.config, max(len(self.confirm.rows), len(self.watch.rows)), self.frozen.local.values())

    async def check_engine(self, rank: int, *, training: bool) -> None:
        await check_engine(self.config, self.spec, self._scratch, self.splits.rows, rank or 1, training)
        if self.config.sampling.engine == "vllm-colocate":
            check_room(self.spec, self.demand, rank)

    def actor(self, runtime: Runtime, slot: str) -> Actor:
        """As in training."""
        config, encoder = self.config, runtime.spec.encoder
        size, seed = config.sampling.num_generations, config.train.seed
        params = replace(encoder.params, top_logprobs=_CENTERING_TOP_LOGPROBS if config.train.score_centering else 0)
        return Actor(runtime.sampler, encoder, self.env_builder, config.env, slot, params, size, seed)

    def eval_set_of(self, rows: Sequence[Row], kind: str) -> EvalSet:
        """Rows that are not held out, with those of the gate's metrics that can score them."""
        config, reward = self.config, _reward(self.scorer, rows)
        metrics = metrics_for(config.gate.metrics, self.metric_scorers, rows, None)
        if metrics and metrics[0].scorer is not self.confirm.deciding.scorer:  # the others can only veto
            metrics.insert(0, reward)
        has_types = config.gate.by is None or all(has_column(row.values, config.gate.by) for row in rows)
        return EvalSet(config, self.env_builder, reward, metrics, self.total_steps, has_types, kind=kind)

    def require_held_out_rows(self, alternative: str = "") -> None:
        if not self.confirm.rows:
            fix = f"Add rows, or set data.eval or data.eval_size{alternative}."
            raise InputError(f"No rows are held out, so there is nothing to measure a model on. {fix}")


@contextmanager
def open_job(
    source: ConfigSource,
    overrides: Sequence[str],
    rewards: Rewards,
    metrics: Rewards,
    rows: Rows,
    eval_rows: Rows,
    *,
    trains: bool = False,
    resume: bool = False,
    hooks: GivenHooks | None = None,
) -> Iterator[Job]:
    """The four after `overrides` stand in for `rewards`, `gate.metrics`, `data.train` and `data.eval`."""
    settings = load_settings(source, overrides, resume)
    config, functions = _with_given(settings.config, rewards, metrics, rows, eval_rows)
    config, given_hooks = with_hooks(config, hooks or GivenHooks())
    own_hooks = Hooks.of(config.train, given_hooks) if trains else Hooks()
    folder = RunFolder(config.run_dir)
    if not trains:
        config = _with_the_runs_limit(config, folder)
    reward_specs, metric_specs = _training_rewards(config), _with_env_range(config.gate.metrics, config)
    spec = ModelSpec.of(config.model, config.sampling, config.env.max_total_tokens, folder.template_time)
    frozen = FrozenModels(spec)

    with EventLoop() as loop, ExitStack() as stack:
        stack.callback(lambda: loop.run(frozen.close()))
        own_cache = folder.judge_cache if trains else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shared_cache = config.run_dir.parent / ".judge-cache"
        resources = RewardResources(functions.rewards, frozen.open_chat, own_cache, config.constants, shared_cache)
        scorer = stack.enter_context(Scorer(reward_specs, resources))
        scorers = [
            stack.enter_context(Scorer([one], replace(resources, functions=functions.metrics))) for one in metric_specs
        ]
        sources = Sources(rows, eval_rows, [one.data for one in metric_specs if one.data])
        env_builder, splits = load_envs(config, sources, frozen.open_chat, open_agent, loop, folder.has_exact_splits)
        scorer.check([*splits.train, *splits.watch, *splits.confirm])
        splits = _usable(splits, spec.encoder)
        spec = replace(spec, tools=splits.train[0].tools)
        if config.model.chat_template == "none" and not splits.train[0].is_text:
            log.warning(_MESSAGES_WITHOUT_TEMPLATE)
        steps = _total_steps(config, splits)

        evidence = _unseen(splits, config) if trains else splits
        metrics_of_gate = metrics_for(metric_specs, scorers, evidence.confirm, evidence.suites)
        confirm = EvalSet(config, env_builder, _reward(scorer, evidence.confirm), metrics_of_gate, steps)
        watchable = metrics_for(metric_specs, scorers, splits.watch, None)
        watched = _watch_set(config, env_builder, _reward(scorer, splits.watch), watchable, confirm, steps)
        loop.run(frozen.check())
        yield Job(
            config,
            spec,
            frozen,
            env_builder,
            splits,
            steps,
            scorer,
            confirm,
            watched,
            scorers,
            loop,
            settings.written,
            resources,
            own_hooks,
        )


@contextmanager
def open_variant(job: Job, config: Config) -> Iterator[Job]:
    """The job under other settings for training, over the same weights, rows, environments and metrics."""
    with ExitStack() as stack:
        scorer, spec = job.scorer, job.spec.with_sampling(config.sampling)
        spec.encoder.usable(job.splits.rows)
        if config.rewards != job.config.rewards:
            scorer = stack.enter_context(Scorer(_training_rewards(config), job.resources))
            scorer.check([*job.splits.train, *job.splits.watch, *job.splits.confirm])
        steps = _total_steps(config, job.splits)

        own = [[one for one in rows.metrics if one is not rows.training] for rows in (job.confirm, job.watch)]
        confirm = EvalSet(config, job.env_builder, _reward(scorer, job.confirm.rows), own[0], steps)
        watched = _watch_set(config, job.env_builder, _reward(scorer, job.watch.rows), own[1], confirm, steps)
        variant = replace(job, config=config, spec=spec, total_steps=steps, scorer=scorer, written=None)
        yield replace(variant, confirm=confirm, watch=watched, hooks=Hooks.of(config.train, {}))


def open_agent(agent: Callable[..., Any]) -> EnvGroupBuilder:
    if not all(map(find_spec, ("openai", "httpx2", "starlette", "uvicorn", "llguidance"))):
        raise InputError("An agent needs more packages: pip install 'pawl-rl[agent]'", "env.use")
    from pawl.agents.endpoint import AgentEndpoint

    return AgentEndpoint(agent)


def _reward(scorer: Scorer, rows: Sequence[Row]) -> Metric:
    return Metric("reward", scorer, scorer.range, rows)


def _watch_set(
    config: Config, envs: EnvGroupBuilder, reward: Metric, metrics: Sequence[Metric], confirm: EvalSet, steps: int
) -> EvalSet:
    """If the gate's deciding metric cannot score these rows, the reward decides, and not a metric that only vetoes."""
    is_shared = any(metric.scorer is confirm.deciding.scorer for metric in metrics)
    return EvalSet(config, envs, reward, metrics, steps, has_types=False, reward_decides=not is_shared)


class _Functions(NamedTuple):
    """Those that were passed from Python, by their `use`."""

    rewards: dict[str, Function]
    metrics: dict[str, Function]


def _with_given(
    config: Config, rewards: Rewards, metrics: Rewards, rows: Rows, eval_rows: Rows
) -> tuple[Config, _Functions]:
    reward_specs, reward_functions = _specs(rewards, config.rewards, "rewards")
    metric_specs, metric_functions = _specs(metrics, config.gate.metrics, "gate.metrics")
    files = {"train": rows, "eval": eval_rows}
    sections = {
        "rewards": reward_specs,
        "gate": config.gate.model_copy(update={"metrics": metric_specs}),
        "data": config.data.model_copy(update={key: None for key, given in files.items() if given is not None}),
    }
    return config.model_copy(update=sections), _Functions(reward_functions, metric_functions)


def _with_the_runs_limit(config: Config, folder: RunFolder) -> Config:
    """A model is scored with as much room as the config's run gave it."""
    stored = folder.read_settings().get("sampling", {}) if folder.manifest else {}
    if config.sampling.max_completion_length != "auto" or "max_completion_length" not in stored:
        return config
    return config.changed(sampling={"max_completion_length": stored["max_completion_length"]})


def _total_steps(config: Config, splits: Splits) -> int:
    train = config.train
    return train.max_steps or math.ceil(train.num_train_epochs * len(splits.train) / train.prompts_per_step)


def _training_rewards(config: Config) -> list[RewardConfig]:
    """An environment's own reward counts without being listed."""
    specs = config.rewards
    if any(spec.data is not None or spec.tolerance is not None for spec in specs):
        raise InputError("`data` and `tolerance` belong to gate.metrics. `number` has abs_tolerance.", "rewards")
    if isinstance(config.env, PayingEnv) and not any(isinstance(spec, EnvReward) for spec in specs):
        specs = [EnvReward(), *specs]
    if not specs:
        raise InputError("No reward is set. Add one under `rewards`, such as {use: exact_match, column: answer}.")
    return _with_env_range(specs, config)


def _with_env_range(specs: Sequence[RewardConfig], config: Config) -> list[RewardConfig]:
    env = config.env
    if isinstance(env, PayingEnv):
        return [s.model_copy(update={"range": s.range or env.range}) if isinstance(s, EnvReward) else s for s in specs]
    if any(isinstance(spec, EnvReward) for spec in specs):
        raise InputError(f"The environment `{env.use}` pays no reward of its own. Remove the entry with `use: env`.")
    return list(specs)


def _usable(splits: Splits, encoder: PromptEncoder) -> Splits:
    """The rows that this model can be prompted with."""
    if markers := encoder.renderer.markers_in(splits.train[0].messages):
        log.warning(
            "The prompt at %s already holds %s, which will be read as plain text. If the prompts are rendered "
            "already, set model.chat_template: none.",
            splits.train[0].place,
            ", ".join(markers),
        )
    usable = {row.key for row in encoder.usable(splits.rows)}

    def kept(rows: tuple[Row, ...], what: str) -> tuple[Row, ...]:
        if rows and usable.isdisjoint(row.key for row in rows):
            raise InputError(f"Every {what} prompt is over {encoder.limit} tokens. Raise sampling.max_prompt_length.")
        return tuple(row for row in rows if row.key in usable)

    suites = {source: kept(suite, Path(source).name) for source, suite in splits.suites.items()}
    return Splits(kept(splits.train, "training"), kept(splits.watch, "watch"), kept(splits.confirm, "held-out"), suites)


def _unseen(splits: Splits, config: Config) -> Splits:
    """Less the deciding rows that the starting model was trained on, or that this run is to train on."""
    history = read_history(config.model.adapter, config.model.name)
    if isinstance(config.env, ServerEnv) or RunFolder(config.run_dir).has_exact_splits:
        history.update(key for row in splits.train for key in likenesses(row))
    suite = config.gate.metrics[0].data if config.gate.metrics else None
    rows = splits.suites[suite] if suite else splits.confirm
    seen = among(rows, history)
    if not seen:
        return splits
    cause = f"Training has seen {len(seen):,} of the {len(rows):,} held-out rows, such as {seen[0].place}."
    if len(seen) == len(rows) and config.gate.enabled:
        raise InputError(f"{cause} Set data.eval to rows that the starting model was not trained on.")
    log.warning("%s The gate leaves them out.", cause)
    left_out = {row.key for row in seen}
    rows = tuple(row for row in rows if row.key not in left_out)
    return replace(splits, suites={**splits.suites, suite: rows}) if suite else replace(splits, confirm=rows)


def _specs(
    given: Rewards, configured: list[RewardConfig], setting: str
) -> tuple[list[RewardConfig], dict[str, Function]]:
    if given is None:
        return configured, {}
    return describe([given] if callable(given) or isinstance(given, str | Mapping) else given, setting)
