"""Ending a run that has nothing to learn from, and saying why."""

import logging
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from pawl.config.rewards import FunctionReward, JudgeReward
from pawl.config.schema import Config
from pawl.errors import CannotLearn, RunError
from pawl.rewards.scorer import Scorer
from pawl.runs.checkpoint import TrainState
from pawl.text import excerpt, number

log = logging.getLogger(__name__)


_STEPS_JUDGED = 3


class EarlyStopping:
    """Notices that a run is not learning, before it has burnt hours."""

    def __init__(self, config: Config, scorer: Scorer, total_steps: int) -> None:
        self._config, self._settings, self._range, self._total_steps = config, config.train, scorer.range, total_steps
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_STEPS_JUDGED)
        self._silent = {one.name for one in scorer.rewards if not one.spec.when and one.spec.use != "env"}
        self._scorer = scorer
        scorer.last_failure = None  # the audit's junk may have caused one

    def reason_to_finish(self, metrics: Mapping[str, Any], state: TrainState) -> str | None:
        """After each step. Lasting ties end a run well if they come from success, and as a failure otherwise."""
        self._warn_early(metrics, state)
        self._require_enough_scores(metrics, state)
        if not 0 < self._settings.max_tied_steps <= state.idle_steps:
            return None
        if metrics["tied_groups"] == metrics["groups"]:
            reward, bounds = metrics["reward"], self._range
            has_risen = state.idle_steps < state.step and reward > (state.first_reward or 0)
            if has_risen or state.is_later_round or (bounds and math.isclose(reward, bounds[1])):
                return f"Every group has tied for {state.idle_steps} steps, at a reward of {reward:.3f}."
        raise CannotLearn(
            f"The last {state.idle_steps} steps had nothing to learn from. {_why_idle(metrics, self._config)}"
        )

    def require_a_score(self, state: TrainState) -> None:
        if state.has_nothing_to_lose:
            raise RunError(_why_unscored(self._config) + self._last_failure())

    def _require_enough_scores(self, metrics: Mapping[str, Any], state: TrainState) -> None:
        self._recent.append(metrics)
        unscored, episodes = (sum(step[key] for step in self._recent) for key in ("unscored", "episodes"))
        if len(self._recent) == _STEPS_JUDGED and unscored > self._settings.max_unscored * episodes:
            self.require_a_score(state)
            raise RunError(
                f"{unscored} of the last {episodes} episodes could not be scored, and train.max_unscored is "
                f"{self._settings.max_unscored}. Their notes in rollouts.jsonl say why.{self._last_failure()}"
            )

    def _last_failure(self) -> str:
        if self._scorer.last_failure is None:
            return ""
        name, error = self._scorer.last_failure
        source = "the environment" if name == "env" else f'reward "{name}"'
        return f"\nThe last error was from {source}: {excerpt(error, 400)}"

    def _warn_early(self, metrics: Mapping[str, Any], state: TrainState) -> None:
        self._silent = {name for name in self._silent if f"reward/{name}" not in metrics}
        if state.step == min(_STEPS_JUDGED, self._total_steps):
            for name in sorted(self._silent):
                log.warning('reward "%s" has returned None for every answer so far, so it has had no effect.', name)
            if state.idle_steps == state.step and not state.has_nothing_to_lose:
                log.warning("No step so far has had anything to learn from. %s", _why_idle(metrics, self._config))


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
