"""One reward applied to one group: the calls, and what their failures mean."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from pawl.config.scoring import Range, RewardSettings
from pawl.episode import Episode, Group, Row
from pawl.errors import RunError
from pawl.rewards.calls import Call, Failed, Malformed, Returned, TrainerState
from pawl.rewards.runners import Runner
from pawl.text import abridged
from pawl.threads import all_of
from pawl.warn_once import WarnOnce

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Occasion:
    """When and why a group is scored."""

    state: TrainerState = TrainerState()  # noqa: RUF009 (it is frozen)
    both_orders: bool = False
    """A judge that compares answers is to see them in both orders, as at the gate."""
    attempt: int = 0
    """Above 0, the same answers are being scored afresh."""


@dataclass(frozen=True, slots=True)
class Scores:
    values: list[float] | None
    """One per episode, not finite where unscored. None if the reward does not apply."""
    notes: list[dict[str, Any]]
    metrics: list[tuple[str, float]]

    def of(self, index: int) -> float | None:
        return None if self.values is None else self.values[index]


class Grader(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def spec(self) -> RewardSettings: ...
    @property
    def range(self) -> Range | None:
        """What it knows of its own scores."""

    def check(self, rows: Sequence[Row]) -> None:
        """Raise InputError for a row that it could not score."""

    async def grade(self, group: Group, occasion: Occasion) -> Scores: ...
    def close(self) -> None: ...


class Form(Protocol):
    """How a kind of reward function is called."""

    per_answer: ClassVar[bool]

    def check(self, rows: Sequence[Row]) -> None: ...
    def call(self, row: Row, episodes: Sequence[Episode], state: TrainerState) -> Call: ...


class FunctionGrader:
    def __init__(self, name: str, spec: RewardSettings, range: Range | None, form: Form, run: Runner) -> None:
        self.name, self.spec, self.range, self._form, self._run = name, spec, range, form, run
        self._warn_once = WarnOnce(log)

    def check(self, rows: Sequence[Row]) -> None:
        self._form.check(rows)

    def close(self) -> None:
        self._run.close()

    async def grade(self, group: Group, occasion: Occasion) -> Scores:
        scores: list[float | None] = []
        notes: list[dict[str, Any]] = []
        metrics: list[tuple[str, float]] = []
        for outcome in await self._outcomes(group, occasion.state):
            if isinstance(outcome, Failed):
                scores.append(math.nan if self.spec.on_error == "unscored" else self.spec.on_error)
                notes.append({f"{self.name}/error": outcome.reason})
            else:
                scores += outcome.scores
                notes += _notes(outcome)
                metrics += outcome.log.metrics
        if all(score is None for score in scores):
            return Scores(None, notes, metrics)
        return Scores([math.nan if score is None else score for score in scores], notes, metrics)

    async def _outcomes(self, group: Group, state: TrainerState) -> list[Returned | Failed]:
        """One for the whole group, or one for each episode."""
        whole = None
        if not self._form.per_answer and len(group.episodes) > 1:
            whole = await self._call(group.row, group.episodes, state)
            if isinstance(whole, Returned):
                return [whole]
        # After a failure, this finds the answers at fault, so that the others keep their scores.
        outcomes = await all_of(self._call(group.row, [episode], state) for episode in group.episodes)
        for episode, outcome in zip(group.episodes, outcomes, strict=True):
            if isinstance(outcome, Failed):
                fate = "is unscored" if self.spec.on_error == "unscored" else f"scores {self.spec.on_error:g}"
                self._explain(group.row, outcome, f"This answer {fate}: {abridged(episode.answer, 400)!r}")
        if isinstance(whole, Failed):
            self._explain(group.row, whole, "Called on one answer at a time, it scored them all")
        return outcomes

    async def _call(self, row: Row, episodes: Sequence[Episode], state: TrainerState) -> Returned | Failed:
        outcome = await self._run(self._form.call(row, episodes, state))
        if isinstance(outcome, Malformed):
            raise RunError(f'{row.place}  reward "{self.name}" {outcome.reason}.')
        return outcome

    def _explain(self, row: Row, failure: Failed, consequence: str) -> None:
        message = '%s  reward "%s" %s. %s. Its later failures are noted in rollouts.jsonl only.'
        self._warn_once(message, row.place, self.name, failure.reason, consequence)


def _notes(outcome: Returned) -> list[dict[str, Any]]:
    """Values that are not one per answer cannot be matched to answers, so each answer gets them all."""
    size, extras = len(outcome.scores), outcome.log.extras
    return [{key: values[i] if len(values) == size else values for key, values in extras.items()} for i in range(size)]
