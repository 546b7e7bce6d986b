"""All of a run's rewards together: checked against the rows, then summed over each episode."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Self

from pawl.config.rewards import BuiltInSettings, Range, RewardConfig
from pawl.episode import Episode, Group, Row
from pawl.errors import InputError
from pawl.rewards.calls import Function, TrainerState
from pawl.rewards.decorator import mark_of
from pawl.rewards.functions import AnswerFunction, GroupFunction, parameters_of
from pawl.rewards.grading import Grader, Grades, together
from pawl.rewards.objects import find_function
from pawl.rewards.ranges import score_range, total_range
from pawl.rewards.routing import applies
from pawl.rewards.runners import Runner
from pawl.rewards.verifiers import Verifier, verifier_function
from pawl.usercode import load_object

logger = logging.getLogger(__name__)


class Scorer:
    """Building one imports the user's files, so build it on the thread that called pawl, where their code will run."""

    def __init__(self, specs: Sequence[RewardConfig], functions: Mapping[str, Function] = {}) -> None:
        self._graders: list[Grader] = []
        self.ranges: dict[str, Range | None] = {}
        taken = _given_names(specs)
        for spec in specs:
            grader, bounds = _build(spec, functions, taken)
            self._graders.append(grader)
            self.ranges[grader.name] = bounds
            taken.add(grader.name)
        self.names = list(self.ranges)
        self.range = total_range(specs, list(self.ranges.values()))

    def check(self, rows: Iterable[Row]) -> None:
        """Raise InputError for a row that could not be scored."""
        routed: dict[Grader, list[Row]] = {grader: [] for grader in self._graders}
        for row in rows:
            if not (graders := self._graders_for(row)):
                raise InputError(self._why_uncovered(row), row.place)
            for grader in graders:
                routed[grader].append(row)
        for grader, its_rows in routed.items():
            if its_rows:
                grader.check(its_rows)
            elif any(routed.values()):
                logger.warning('reward "%s" applies to none of the rows: none has %s.', grader.name, grader.spec.when)

    async def score(self, group: Group, state: TrainerState) -> Group:
        graders = self._graders_for(group.row)
        grades = dict(zip(graders, await together(grader.grade(group, state) for grader in graders), strict=True))
        logged: dict[str, list[float]] = {}
        for name, value in (metric for grade in grades.values() for metric in grade.metrics):
            logged.setdefault(name, []).append(value)
        return replace(
            group,
            episodes=tuple(_scored(episode, index, grades) for index, episode in enumerate(group.episodes)),
            metrics={**group.metrics, **{name: fmean(values) for name, values in logged.items()}},
        )

    def close(self) -> None:
        for grader in self._graders:
            grader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _graders_for(self, row: Row) -> list[Grader]:
        return [grader for grader in self._graders if applies(grader.spec.when, row.values)]

    def _why_uncovered(self, row: Row) -> str:
        if not self._graders:
            return "no reward is set. Add one under `rewards`, such as {use: exact_match}."
        columns = dict.fromkeys(column for grader in self._graders for column in grader.spec.when)
        facts = ", ".join(f"{c} is {row.values[c]!r}" if c in row.values else f"{c} is missing" for c in columns)
        return f"no reward applies to this row, where {facts}. Add a reward for it, or widen a `when`."


def _build(spec: RewardConfig, functions: Mapping[str, Function], taken: set[str]) -> tuple[Grader, Range | None]:
    if isinstance(spec, BuiltInSettings):
        name = spec.name or _unique(spec.use, taken)
        verifier = Verifier(name, spec)
        runner = Runner(spec, verifier.score, partial(verifier_function, name, spec))
        return Grader(name, spec, verifier, runner), score_range(spec, None)
    function = find_function(spec.use, functions)
    mark = mark_of(function)
    name = spec.name or _unique((mark and mark.name) or spec.use.rpartition(":")[2], taken)
    form = (AnswerFunction if mark else GroupFunction)(name, parameters_of(function, name))
    runner = Runner(spec, function, None if spec.use in functions else partial(load_object, spec.use))
    return Grader(name, spec, form, runner), score_range(spec, mark.range if mark else None)


def _given_names(specs: Sequence[RewardConfig]) -> set[str]:
    names = [spec.name for spec in specs if spec.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f'Two rewards are named "{repeated[0]}". Give each its own `name`.')
    return set(names)


def _unique(name: str, taken: set[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)


def _scored(episode: Episode, index: int, grades: Mapping[Grader, Grades]) -> Episode:
    rewards, notes, total = {}, dict(episode.notes), 0.0
    for grader, grade in grades.items():
        for key, note in grade.notes[index].items():
            notes[key if notes.get(key, note) == note else f"{grader.name}/{key}"] = note
        if grade.scores is not None:
            rewards[grader.name] = score = grade.scores[index]
            total += math.nan if score is None else grader.spec.weight * score
    return replace(episode, rewards=rewards, reward=total if rewards and math.isfinite(total) else None, notes=notes)
