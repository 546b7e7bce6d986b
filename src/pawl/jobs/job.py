"""Everything about a job that can be read and checked before any weights load."""

import logging
import math
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pawl import threads
from pawl.config.envs import PayingEnv, ServerEnv
from pawl.config.load import ConfigSource
from pawl.config.rewards import EnvReward, RewardConfig
from pawl.config.settings import Config
from pawl.data.keys import likenesses
from pawl.data.splits import Splits
from pawl.envs.env import World
from pawl.episode import Row
from pawl.errors import InputError
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.colocation import Demand, check_room
from pawl.jobs.engine_check import check_engine
from pawl.jobs.exam import Exam, Measure, measures_for
from pawl.jobs.frozen import FrozenModels
from pawl.jobs.stage import Stage, open_stage
from pawl.jobs.worlds import Sources, open_world
from pawl.ranks.calls import Followers
from pawl.rewards.building import Means
from pawl.rewards.calls import Function
from pawl.rewards.objects import describe
from pawl.rewards.scorer import Scorer
from pawl.rollout.player import Player
from pawl.rollout.prompter import Prompter
from pawl.runs.folder import RunFolder
from pawl.runs.history import among, read_history
from pawl.runs.settings import Settings, load_settings

log = logging.getLogger(__name__)

Rewards = Sequence[Function | Mapping[str, Any] | str] | None
Rows = Iterable[Any] | None

_CENTERING_ALTERNATIVES = 8
_MESSAGES_WITHOUT_TEMPLATE = (
    "The prompts are lists of messages, and model.chat_template is none, so they are written as plain lines. "
    "TRL would apply the model's template to them: for that, set model.chat_template: auto."
)


@dataclass(frozen=True)
class Job:
    config: Config
    blueprint: Blueprint
    frozen: FrozenModels
    world: World
    splits: Splits
    total_steps: int
    scorer: Scorer
    confirm: Exam
    watch: Exam
    written: dict[str, Any] | None
    """See `Settings`."""
    followers: Followers | None = None
    """The other ranks, under a launcher."""

    @asynccontextmanager
    async def staged(self, blueprint: Blueprint | None = None, rank: int | None = None) -> AsyncIterator[Stage]:
        """Load the job's model, or another in its place, with judges and environments ready to be called."""
        blueprint, rank, train = blueprint or self.blueprint, rank or self.config.lora.r, self.config.train
        opening = open_stage(
            blueprint, self._scratch, rank, followers=self.followers, shard_base=train.shard_base, demand=self._demand
        )
        async with opening as stage, self.frozen.attached(stage):
            try:
                yield stage
            finally:
                await self.world.close()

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

    def check_engine(self, rank: int, *, training: bool) -> None:
        check_engine(self.config, self.blueprint, self._scratch, self.splits.rows, rank or 1, training)
        if self.config.sampling.engine == "vllm-colocate":
            check_room(self.blueprint, self._demand, rank)

    def player(self, stage: Stage, slot: str) -> Player:
        """As in training."""
        config, prompter = self.config, stage.blueprint.prompter
        size, seed = config.sampling.num_generations, config.train.seed
        decoding = replace(prompter.decoding, alternatives=_CENTERING_ALTERNATIVES * config.train.score_centering)
        return Player(stage.sampler, prompter, self.world, config.env, slot, decoding, size, seed)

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
    blueprint = Blueprint.of(config.model, config.sampling, config.env.max_total_tokens, folder.template_time)
    frozen = FrozenModels(blueprint)

    with ExitStack() as stack:
        own_cache = folder.judge_cache if trains else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shared_cache = config.run_dir.parent / ".judge-cache"
        means = Means(reward_functions, frozen.open_chat, own_cache, config.constants, shared_cache)
        scorer = stack.enter_context(Scorer(reward_specs, means))
        scorers = [
            stack.enter_context(Scorer([spec], replace(means, functions=metric_functions))) for spec in metric_specs
        ]
        sources = Sources(rows, eval_rows, [spec.data for spec in metric_specs if spec.data])
        world, splits = open_world(config, sources, frozen.open_chat)
        scorer.check([*splits.train, *splits.watch, *splits.confirm])
        splits = _usable(splits, blueprint.prompter)
        blueprint = replace(blueprint, tools=splits.train[0].tools)
        if config.model.chat_template == "none" and not splits.train[0].is_text:
            log.warning(_MESSAGES_WITHOUT_TEMPLATE)
        train = config.train
        steps = train.max_steps or math.ceil(train.num_train_epochs * len(splits.train) / train.prompts_per_step)

        def exam(held_out: Sequence[Row], suites: Mapping[str, Sequence[Row]] | None) -> Exam:
            training = Measure("reward", scorer, scorer.range, held_out)
            return Exam(config, world, training, measures_for(metric_specs, scorers, held_out, suites), steps)

        evidence = _unseen(splits, config) if trains else splits
        confirm, watched = exam(evidence.confirm, evidence.suites), exam(splits.watch, None)
        threads.run(frozen.check())
        yield Job(config, blueprint, frozen, world, splits, steps, scorer, confirm, watched, settings.written)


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
    if isinstance(env := config.env, PayingEnv):
        return [s.model_copy(update={"range": s.range or env.range}) if isinstance(s, EnvReward) else s for s in specs]
    if any(isinstance(spec, EnvReward) for spec in specs):
        raise InputError(f"The environment `{env.use}` pays no reward of its own. Remove the entry with `use: env`.")
    return list(specs)


def _usable(splits: Splits, prompter: Prompter) -> Splits:
    """The rows that this model can be prompted with."""
    if markers := prompter.renderer.markers_in(splits.train[0].messages):
        log.warning(
            "The prompt at %s already holds %s, which will be read as plain text. If the prompts are rendered "
            "already, set model.chat_template: none.",
            splits.train[0].place,
            ", ".join(markers),
        )
    usable = set(map(id, prompter.usable(splits.rows)))

    def kept(rows: tuple[Row, ...], what: str) -> tuple[Row, ...]:
        if rows and usable.isdisjoint(map(id, rows)):
            raise InputError(f"Every {what} prompt is over {prompter.limit} tokens. Raise sampling.max_prompt_length.")
        return tuple(row for row in rows if id(row) in usable)

    suites = {source: kept(suite, Path(source).name) for source, suite in splits.suites.items()}
    return Splits(kept(splits.train, "training"), kept(splits.watch, "watch"), kept(splits.confirm, "held-out"), suites)


def _unseen(splits: Splits, config: Config) -> Splits:
    """Less the deciding rows that the starting model was trained on, or that this run is to train on."""
    history = read_history(config.model.adapter, config.model.name)
    if isinstance(config.env, ServerEnv) or RunFolder(config.run_dir).has_exact_splits:
        history.update(key for row in splits.train for key in likenesses(row))
    suite = config.gate.metrics[0].data if config.gate.metrics else None
    rows = splits.suites[suite] if suite else splits.confirm
    if not (seen := among(rows, history)):
        return splits
    cause = f"Training has seen {len(seen):,} of the {len(rows):,} held-out rows, such as {seen[0].place}."
    if len(seen) == len(rows) and config.gate.enabled:
        raise InputError(f"{cause} Set data.eval to rows that the starting model was not trained on.")
    log.warning("%s The gate leaves them out.", cause)
    left_out = set(map(id, seen))
    rows = tuple(row for row in rows if id(row) not in left_out)
    return replace(splits, suites={**splits.suites, suite: rows}) if suite else replace(splits, confirm=rows)


def _specs(
    given: Rewards, configured: list[RewardConfig], setting: str
) -> tuple[list[RewardConfig], dict[str, Function]]:
    if given is None:
        return configured, {}
    return describe([given] if callable(given) or isinstance(given, str | Mapping) else given, setting)
