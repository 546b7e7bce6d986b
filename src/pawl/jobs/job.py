"""Everything about a job that can be read and checked before any weights load."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pawl.config.load import load_config
from pawl.config.rewards import RewardConfig
from pawl.config.settings import Config
from pawl.data.splits import Splits, load_splits
from pawl.episode import Row
from pawl.errors import InputError
from pawl.jobs.exam import Exam, Measure, measures_for
from pawl.jobs.stage import Blueprint
from pawl.rewards.calls import Function
from pawl.rewards.objects import describe
from pawl.rewards.scorer import Scorer
from pawl.rollout.prompter import Prompter

log = logging.getLogger(__name__)

ConfigSource = str | Path | Mapping[str, Any] | Config
Rewards = Sequence[Function | Mapping[str, Any] | str] | None
Rows = Iterable[Any] | None


@dataclass(frozen=True)
class Job:
    config: Config
    blueprint: Blueprint
    splits: Splits
    total_steps: int
    scorer: Scorer
    confirm: Exam
    watch: Exam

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
    if any(spec.data is not None or spec.tolerance is not None for spec in config.rewards):
        raise InputError("`data` and `tolerance` belong to gate.metrics. `number` has abs_tolerance.", "rewards")
    if not config.rewards:
        raise InputError("No reward is set. Add one under `rewards`, such as {use: exact_match, column: answer}.")

    with ExitStack() as stack:
        scorer = stack.enter_context(Scorer(config.rewards, reward_functions))
        scorers = [stack.enter_context(Scorer([spec], metric_functions)) for spec in metric_specs]
        suites, watch = [spec.data for spec in metric_specs if spec.data], config.run.eval_steps > 0
        splits = load_splits(config.data, watch=watch, rows=rows, eval_rows=eval_rows, suites=suites)
        scorer.check([*splits.train, *splits.watch, *splits.confirm])
        blueprint = Blueprint.of(config.model, config.sampling)
        splits = _usable(splits, blueprint.prompter)
        train = config.train
        steps = train.max_steps or math.ceil(train.num_train_epochs * len(splits.train) / train.prompts_per_step)

        def exam(held_out: Sequence[Row], suites: Mapping[str, Sequence[Row]] | None) -> Exam:
            training = Measure("reward", scorer, scorer.range, held_out)
            return Exam(config, training, measures_for(metric_specs, scorers, held_out, suites), steps)

        confirm, watched = exam(splits.confirm, splits.suites), exam(splits.watch, None)
        yield Job(config, blueprint, splits, steps, scorer, confirm, watched)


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
