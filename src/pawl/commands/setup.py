"""A job: all that a command can read and check before any weights load, and then loading them."""

import logging
import math
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pawl.config.envs import PayingEnv, ServerEnv
from pawl.config.load import ConfigSource
from pawl.config.rewards import EnvReward, RewardConfig
from pawl.config.schema import Config, ModelConfig
from pawl.data.keys import likenesses
from pawl.data.splits import Splits
from pawl.envs.load import Sources, load_envs
from pawl.errors import InputError
from pawl.evaluation.evaluate import EvalModel, EvalSet, Metric, metrics_for
from pawl.model.lora import highest_rank
from pawl.rewards.functions import describe
from pawl.rewards.runner import Function
from pawl.rewards.scorer import RewardResources, Scorer
from pawl.rollout import Actor, PromptEncoder
from pawl.runs.folder import RunFolder
from pawl.runs.resume import Settings, load_settings
from pawl.runs.saved_model import among, find_model, read_history
from pawl.runtime.frozen import FrozenModels
from pawl.runtime.model import ModelRuntime, open_runtime
from pawl.runtime.spec import ModelSpec
from pawl.runtime.vllm import Demand, check_engine, check_room
from pawl.threads import EventLoop, on_passing_thread
from pawl.training.distributed.rpc import Workers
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
    loop: EventLoop
    written: dict[str, Any] | None
    """See `Settings`."""
    workers: Workers | None = None
    """The other ranks, under a launcher."""

    @asynccontextmanager
    async def load_model(self, rank: int, spec: ModelSpec | None = None) -> AsyncIterator[ModelRuntime]:
        """The job's model, or another in its place, ready for adapters of `rank`, with its judges and environments."""
        rank, shard_base = rank or self.config.lora.r, self.config.train.shard_base
        async with open_runtime(
            spec or self.spec, self._scratch, rank, workers=self.workers, shard_base=shard_base, demand=self._demand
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
    def _demand(self) -> Demand:
        return Demand.of(self.config, max(len(self.confirm.rows), len(self.watch.rows)), self.frozen.local.values())

    async def check_engine(self, rank: int, *, training: bool) -> None:
        await check_engine(self.config, self.spec, self._scratch, self.splits.rows, rank or 1, training)
        if self.config.sampling.engine == "vllm-colocate":
            check_room(self.spec, self._demand, rank)

    def actor(self, runtime: ModelRuntime, slot: str) -> Actor:
        """As in training."""
        config, encoder = self.config, runtime.spec.encoder
        size, seed = config.sampling.num_generations, config.train.seed
        params = replace(encoder.params, top_logprobs=_CENTERING_TOP_LOGPROBS if config.train.score_centering else 0)
        return Actor(runtime.sampler, encoder, self.env_builder, config.env, slot, params, size, seed)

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
) -> Iterator[Job]:
    """The four after `overrides` stand in for `rewards`, `gate.metrics`, `data.train` and `data.eval`."""
    settings = load_settings(source, overrides, resume)
    config, folder = settings.config, RunFolder(settings.config.run_dir)
    reward_specs, reward_functions = _specs(rewards, config.rewards, "rewards")
    metric_specs, metric_functions = _specs(metrics, config.gate.metrics, "gate.metrics")
    files = {"train": rows, "eval": eval_rows}
    config = config.model_copy(
        update={
            "rewards": reward_specs,
            "gate": config.gate.model_copy(update={"metrics": metric_specs}),
            "data": config.data.model_copy(update={key: None for key, given in files.items() if given is not None}),
        }
    )
    reward_specs, metric_specs = _training_rewards(config), _with_env_range(metric_specs, config)
    spec = ModelSpec.of(config.model, config.sampling, config.env.max_total_tokens, folder.template_time)
    frozen = FrozenModels(spec)

    with EventLoop() as loop, ExitStack() as stack:
        stack.callback(lambda: loop.run(frozen.close()))
        own_cache = folder.judge_cache if trains else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shared_cache = config.run_dir.parent / ".judge-cache"
        resources = RewardResources(reward_functions, frozen.open_chat, own_cache, config.constants, shared_cache)
        scorer = stack.enter_context(Scorer(reward_specs, resources))
        scorers = [
            stack.enter_context(Scorer([one], replace(resources, functions=metric_functions))) for one in metric_specs
        ]
        sources = Sources(rows, eval_rows, [one.data for one in metric_specs if one.data])
        env_builder, splits = load_envs(config, sources, frozen.open_chat, loop, folder.has_exact_splits)
        scorer.check([*splits.train, *splits.watch, *splits.confirm])
        splits = _usable(splits, spec.encoder)
        spec = replace(spec, tools=splits.train[0].tools)
        if config.model.chat_template == "none" and not splits.train[0].is_text:
            log.warning(_MESSAGES_WITHOUT_TEMPLATE)
        train = config.train
        steps = train.max_steps or math.ceil(train.num_train_epochs * len(splits.train) / train.prompts_per_step)

        def eval_set(held_out: Sequence[Row], suites: Mapping[str, Sequence[Row]] | None) -> EvalSet:
            training = Metric("reward", scorer, scorer.range, held_out)
            return EvalSet(config, env_builder, training, metrics_for(metric_specs, scorers, held_out, suites), steps)

        evidence = _unseen(splits, config) if trains else splits
        confirm, watched = eval_set(evidence.confirm, evidence.suites), eval_set(splits.watch, None)
        loop.run(frozen.check())
        yield Job(config, spec, frozen, env_builder, splits, steps, scorer, confirm, watched, loop, settings.written)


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
        yield [EvalModel(runtimes[spec], adapters[name], name) for name, (spec, _) in sources.items()]
