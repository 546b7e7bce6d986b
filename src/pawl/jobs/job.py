"""Everything about a job that can be read and checked before any weights load."""

import logging
import math
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pawl import threads
from pawl.config.envs import PayingEnv
from pawl.config.load import load_config
from pawl.config.rewards import EnvReward, RewardConfig
from pawl.config.settings import Config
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

log = logging.getLogger(__name__)

ConfigSource = str | Path | Mapping[str, Any] | Config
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
    source: ConfigSource, overrides: Sequence[str], rewards: Rewards, metrics: Rewards, rows: Rows, eval_rows: Rows
) -> Iterator[Job]:
    """The last four stand in for `rewards`, `gate.metrics`, `data.train` and `data.eval`."""
    config = load_config(source, overrides)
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
    blueprint = Blueprint.of(config.model, config.sampling, config.env.max_total_tokens)
    frozen = FrozenModels(blueprint)
    means = Means(reward_functions, frozen.open_chat, config.run_dir.parent / ".judge-cache", config.constants)

    with ExitStack() as stack:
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

        confirm, watched = exam(splits.confirm, splits.suites), exam(splits.watch, None)
        threads.run(frozen.check())
        yield Job(config, blueprint, frozen, world, splits, steps, scorer, confirm, watched)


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
    return Splits(
        prompter.usable(splits.train, "training"),
        prompter.usable(splits.watch, "watch"),
        prompter.usable(splits.confirm, "held-out"),
        {source: prompter.usable(suite, Path(source).name) for source, suite in splits.suites.items()},
    )


def _specs(
    given: Rewards, configured: list[RewardConfig], setting: str
) -> tuple[list[RewardConfig], dict[str, Function]]:
    if given is None:
        return configured, {}
    return describe([given] if callable(given) or isinstance(given, str | Mapping) else given, setting)
