"""All of a run's rewards together: checked against the rows, then summed over each episode."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Self

from pawl.config.judge import JudgeReward
from pawl.config.rewards import RewardConfig
from pawl.data.records import column_value, find_column, has_column
from pawl.episode import MAX_SCORE, Episode, Group, Row
from pawl.errors import InputError, did_you_mean
from pawl.rewards.building import Means, build_graders
from pawl.rewards.grading import Grader, Occasion
from pawl.rewards.ranges import score_range, total_range
from pawl.rewards.routing import applies
from pawl.threads import all_of

log = logging.getLogger(__name__)


class Scorer:
    """Building one imports the user's files, so build it on the thread that called pawl, where their code will run."""

    def __init__(self, specs: Sequence[RewardConfig], means: Means) -> None:
        self.graders = build_graders(specs, means)
        self.ranges = {grader.name: score_range(grader.spec, grader.range) for grader in self.graders}
        self.names = list(self.ranges)
        self.range = total_range(specs, list(self.ranges.values()))
        self.compares = any(isinstance(spec, JudgeReward) and spec.mode == "rank" for spec in specs)
        """Whether a score means something only beside the others in its group."""

    def check(self, rows: Iterable[Row]) -> None:
        """Raise InputError for a row that could not be scored."""
        routed: dict[Grader, list[Row]] = {grader: [] for grader in self.graders}
        columns: dict[str, None] = {}
        for row in rows:
            columns |= dict.fromkeys(row.values)
            if not (graders := self.graders_for(row)):
                raise InputError(self._why_uncovered(row), row.place)
            for grader in graders:
                routed[grader].append(row)
        for grader, its_rows in routed.items():
            if its_rows:
                grader.check(its_rows)
            elif any(routed.values()):
                _report_idle(grader, columns)

    async def score(self, group: Group, occasion: Occasion) -> Group:
        graders = self.graders_for(group.row)
        episodes = [replace(episode, rewards={}) for episode in group.episodes]  # they may have been scored before
        logged: dict[str, list[float]] = {}
        for wave in _waves(graders):
            unmet = {
                index: _unmet(episode, graders) for index, episode in enumerate(episodes) if not episode.has_failed
            }
            for index, name in unmet.items():
                for grader in wave if name and episodes[index].rewards[name] is not None else ():
                    episodes[index] = _with(episodes[index], grader.name, 0.0, {"skipped_after": name})
            if not (live := [index for index, name in unmet.items() if name is None]):
                continue
            part = replace(group, episodes=tuple(episodes[index] for index in live))
            for grader, scores in zip(wave, await all_of(grader.grade(part, occasion) for grader in wave), strict=True):
                for position, index in enumerate(live):
                    episodes[index] = _with(episodes[index], grader.name, scores.of(position), scores.notes[position])
                for name, value in scores.metrics:
                    logged.setdefault(name, []).append(value)
        return replace(
            group,
            episodes=tuple(replace(episode, reward=_total(episode, graders)) for episode in episodes),
            metrics={**group.metrics, **{name: fmean(values) for name, values in logged.items()}},
        )

    def graders_for(self, row: Row) -> list[Grader]:
        return [grader for grader in self.graders if applies(grader.spec.when, row.values)]

    def close(self) -> None:
        for grader in self.graders:
            grader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _why_uncovered(self, row: Row) -> str:
        if not self.graders:
            return "no reward is set. Add one under `rewards`, such as {use: exact_match}."
        columns = dict.fromkeys(column for grader in self.graders for column in grader.spec.when)
        facts = ", ".join(
            f"{name} is {repr(column_value(row.values, name)) if has_column(row.values, name) else 'missing'}"
            for name in columns
        )
        return f"no reward applies to this row, where {facts}. Add a reward for it, or widen a `when`."


def _report_idle(grader: Grader, columns: dict[str, None]) -> None:
    """Where another reward covers every row, a slip in `when` would otherwise only switch this one off."""
    for column in grader.spec.when:
        is_known = find_column(columns, column) or find_column(columns, column.partition(".")[0])
        if not is_known and (hint := did_you_mean(column, columns)):
            raise InputError(
                f'The `when` of reward "{grader.name}" names the column "{column}", which no row has.{hint}'
            )
    log.warning('reward "%s" applies to none of the rows: none has %s.', grader.name, grader.spec.when)


def _waves(graders: Sequence[Grader]) -> Iterator[Sequence[Grader]]:
    """Rewards run side by side, except that those after a precondition wait for it."""
    start = 0
    for end, grader in enumerate(graders, 1):
        if grader.spec.required or end == len(graders):
            yield graders[start:end]
            start = end


def _unmet(episode: Episode, graders: Sequence[Grader]) -> str | None:
    """The first precondition that the episode has failed, or could not be scored on."""
    required = (grader.name for grader in graders if grader.spec.required and grader.name in episode.rewards)
    return next((name for name in required if (episode.rewards[name] or 0) <= 0), None)


def _with(episode: Episode, name: str, score: float | None, notes: dict[str, Any]) -> Episode:
    """`score` is None if the reward does not apply, and NaN if it failed."""
    own = {key if episode.notes.get(key, note) == note else f"{name}/{key}": note for key, note in notes.items()}
    scored = {} if score is None else {name: score if abs(score) <= MAX_SCORE else None}
    if score is not None and MAX_SCORE < abs(score) < math.inf:
        own[f"{name}/error"] = f"its score of {score:g} is beyond the limit of {MAX_SCORE:g}"
    return replace(episode, rewards={**episode.rewards, **scored}, notes={**episode.notes, **own})


def _total(episode: Episode, graders: Sequence[Grader]) -> float | None:
    scores = [
        (grader.spec.weight, episode.rewards[grader.name]) for grader in graders if grader.name in episode.rewards
    ]
    total = sum(math.nan if score is None else weight * score for weight, score in scores)
    return total if scores and abs(total) <= MAX_SCORE else None
