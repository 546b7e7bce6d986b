"""Noticing that a run is not learning, before it has burnt hours."""

import logging
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from pawl.config.judge import JudgeReward
from pawl.config.rewards import FunctionReward
from pawl.config.settings import Config
from pawl.errors import RunError
from pawl.jobs.job import Job
from pawl.jobs.progress import number
from pawl.runs.checkpoints import Position

log = logging.getLogger(__name__)

_STEPS_JUDGED = 3


class Vitals:
    def __init__(self, job: Job) -> None:
        self._job, self._settings = job, job.config.train
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_STEPS_JUDGED)
        self._silent = {g.name for g in job.scorer.graders if not g.spec.when and g.spec.use != "env"}

    def reason_to_finish(self, metrics: Mapping[str, Any], position: Position) -> str | None:
        """After each step. Lasting ties end a run well if they come from success, and as a failure otherwise."""
        self._warn_early(metrics, position)
        self._require_enough_scores(metrics, position)
        if not 0 < self._settings.max_tied_steps <= position.idle_steps:
            return None
        if metrics["tied_groups"] == metrics["groups"]:
            reward, bounds = metrics["reward"], self._job.scorer.range
            has_risen = position.idle_steps < position.step and reward > (position.first_reward or 0)
            if has_risen or position.is_later_round or (bounds and math.isclose(reward, bounds[1])):
                return f"Every group has tied for {position.idle_steps} steps, at a reward of {reward:.3f}."
        raise RunError(
            f"The last {position.idle_steps} steps had nothing to learn from. {_why_idle(metrics, self._job.config)}"
        )

    def require_a_score(self, position: Position) -> None:
        if position.has_nothing_to_lose:
            raise RunError(_why_unscored(self._job.config))

    def _require_enough_scores(self, metrics: Mapping[str, Any], position: Position) -> None:
        self._recent.append(metrics)
        unscored, episodes = (sum(step[key] for step in self._recent) for key in ("unscored", "episodes"))
        if len(self._recent) == _STEPS_JUDGED and unscored > self._settings.max_unscored * episodes:
            self.require_a_score(position)
            raise RunError(
                f"{unscored} of the last {episodes} episodes could not be scored, and train.max_unscored is "
                f"{self._settings.max_unscored}. Their notes in rollouts.jsonl say why."
            )

    def _warn_early(self, metrics: Mapping[str, Any], position: Position) -> None:
        self._silent = {name for name in self._silent if f"reward/{name}" not in metrics}
        if position.step == min(_STEPS_JUDGED, self._job.total_steps):
            for name in sorted(self._silent):
                log.warning('reward "%s" has returned None for every answer so far, so it has had no effect.', name)
            if position.idle_steps == position.step and not position.has_nothing_to_lose:
                log.warning("No step so far has had anything to learn from. %s", _why_idle(metrics, self._job.config))


def _why_unscored(config: Config) -> str:
    advice = ["No answer was scored. The warnings above, and the notes in rollouts.jsonl, say why."]
    if any(isinstance(spec, JudgeReward) and spec.mode != "probability" for spec in config.rewards):
        advice.append("For a judge that is too small to keep to the format, set mode: probability.")
    if any(isinstance(spec, FunctionReward) for spec in config.rewards):
        advice.append(
            "If a function raised, timed out or returned None, fix it or set its on_error. "
            "Completions are strings if the prompt is text, and message lists if it is messages."
        )
    return " ".join(advice)


def _why_idle(metrics: Mapping[str, Any], config: Config) -> str:
    if metrics["grad_norm"] is None:
        return "The gradient is not finite. Try model.dtype: float32, or a lower train.learning_rate."
    if metrics["reward"] is None:
        return _why_unscored(config)
    if metrics["tied_groups"] < metrics["groups"] and metrics["truncated_completions"]:
        return "The answers that differ are all truncated and masked. Raise sampling.max_completion_length."
    return (
        f"Within each group every answer earned the same (mean reward {number(metrics['reward'])}), and GRPO learns "
        "from the differences. Read some answers in rollouts.jsonl. Then try examples in the prompt, partial credit, "
        "easier or harder rows, or a higher sampling.temperature, num_generations or max_completion_length."
    )
