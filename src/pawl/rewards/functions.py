"""Rewards that are functions: how they are found, which arguments they take, and whether the rows can supply them.

Every argument is a copy, so that a function which changes one corrupts neither a record nor another answer's score.
"""

import inspect
import logging
import math
import os
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic import TypeAdapter, ValidationError

from pawl.config.rewards import BUILT_INS, FunctionReward, Range, RewardConfig, RewardSettings
from pawl.data.records import column_value, find_column, has_column
from pawl.errors import InputError, RunError, WarnOnce, did_you_mean
from pawl.rewards.runner import Call, Failed, Function, Log, Malformed, Returned, Runner
from pawl.text import abridged, json_object
from pawl.threads import all_of
from pawl.types import Episode, Group, RewardContext, Row, Scores, TrainerState
from pawl.usercode import name_for_a_config

log = logging.getLogger(__name__)


class CallableReward(ABC):
    """A reward that is a function: its calls for one group, and what their failures mean."""

    per_answer: ClassVar[bool] = True

    def __init__(self, name: str, spec: RewardSettings, range: Range | None, runner: Runner) -> None:
        self.name, self.spec, self.range, self._run = name, spec, range, runner
        self._warn_once = WarnOnce(log)

    @abstractmethod
    def check(self, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def call(self, row: Row, episodes: Sequence[Episode], state: TrainerState) -> Call: ...

    def close(self) -> None:
        self._run.close()

    async def score(self, group: Group, context: RewardContext) -> Scores:
        values: list[float | None] = []
        notes: list[dict[str, Any]] = []
        metrics: list[tuple[str, float]] = []
        outcomes = await self._outcomes(group, context.state)
        for outcome in outcomes:
            if isinstance(outcome, Failed):
                values.append(self.spec.error_score)
                notes.append({f"{self.name}/error": outcome.reason})
            else:
                values += outcome.scores
                notes += _notes(outcome)
                metrics += outcome.log.metrics
        applies = any(isinstance(one, Failed) or one.applies for one in outcomes)
        return Scores(values, notes, metrics, abstains=() if applies else range(len(values)))

    async def _outcomes(self, group: Group, state: TrainerState) -> list[Returned | Failed]:
        """One for the whole group, or one for each episode."""
        whole = None
        if not self.per_answer and len(group.episodes) > 1:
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
        outcome = await self._run(self.call(row, episodes, state))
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


_TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_ANSWER_ARGUMENTS: dict[str, Callable[[Episode], Any]] = {
    "completion": lambda episode: episode.answer,
    "prompt": lambda episode: episode.opening[-1]["content"],
    "messages": lambda episode: list(episode.messages),
}


@dataclass(frozen=True, slots=True)
class Parameters:
    named: tuple[str, ...]
    required: tuple[str, ...]
    has_kwargs: bool

    def accepts(self, name: str) -> bool:
        return self.has_kwargs or name in self.named

    def columns_of(self, row: Row) -> dict[str, Any]:
        """As written. An argument also finds the column whose name differs only in case and spacing."""
        named = {name: row.values[column] for name in self.named if (column := find_column(row.values, name))}
        return {**row.values, **named}


def parameters_of(function: Function, reward: str) -> Parameters:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # compiled code need not say what it takes
        return Parameters((), (), has_kwargs=True)
    if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
        raise InputError(f'reward "{reward}" has positional-only arguments, but rewards are called by keyword.')
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return Parameters(
        named=tuple(p.name for p in named),
        required=tuple(p.name for p in named if p.default is p.empty),
        has_kwargs=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


class GroupFunction(CallableReward):
    """TRL's form: lists in, a list out."""

    per_answer = False

    def __init__(self, name: str, spec: RewardSettings, function: Function, runner: Runner) -> None:
        super().__init__(name, spec, None, runner)
        self.parameters = parameters_of(function, name)

    def check(self, rows: Sequence[Row]) -> None:
        _refuse_collisions(rows, [name for name in _TRL_ARGUMENTS if self.parameters.accepts(name)], self.name)
        columns = dict.fromkeys(column for row in rows for column in row.values)
        for name in self.parameters.required:
            if not find_column(columns, name) and name not in (*_TRL_ARGUMENTS, "messages"):
                fix = " To score one answer at a time, mark it with @pawl.reward." if name == "completion" else ""
                raise InputError(
                    f'reward "{self.name}" takes the argument "{name}", which no column supplies.'
                    f"{did_you_mean(name, [*columns, *_TRL_ARGUMENTS])} Columns: {', '.join(columns)}.{fix}",
                    rows[0].place,
                )

    def call(self, row: Row, episodes: Sequence[Episode], state: TrainerState) -> Call:
        # A column that this row lacks is passed only to a function that cannot be called without it, as TRL's None.
        columns = {**dict.fromkeys(self.parameters.required), **self.parameters.columns_of(row)}
        apart = list(map(_with_prefill_in_the_prompt, episodes))
        lists = {column: [value] * len(episodes) for column, value in columns.items()} | {
            "prompts": [e.opening[-1]["content"] if row.is_text else list(e.opening) for e in apart],
            "completions": [e.answer if row.is_text else list(e.replies) for e in apart],
        }
        if "messages" in self.parameters.named and not find_column(row.values, "messages"):
            lists["messages"] = [list(episode.messages) for episode in episodes]
        log = Log()
        arguments = {name: list(map(deepcopy, values)) for name, values in lists.items()} | {
            "completion_ids": [[token for turn in e.turns for token in turn.sampled_ids] for e in episodes],
            "trainer_state": state,
            "log_extra": log.log_extra,
            "log_metric": log.log_metric,
        }
        accepted = {name: value for name, value in arguments.items() if self.parameters.accepts(name)}
        return Call(accepted, len(episodes), log)


class AnswerFunction(CallableReward):
    """The form that `@pawl.reward` marks: one answer in, one score out."""

    def __init__(
        self, name: str, spec: RewardSettings, function: Function, runner: Runner, range: Range | None
    ) -> None:
        super().__init__(name, spec, range, runner)
        self.parameters = parameters_of(function, name)
        if not {"completion", "messages"}.intersection(self.parameters.named):
            raise InputError(f'reward "{self.name}" is marked with @pawl.reward, so it must take `completion`.')

    def check(self, rows: Sequence[Row]) -> None:
        # `prompt` and `completion` are usual column names, and nobody who takes those arguments means the columns.
        _refuse_collisions(rows, {"messages"}.intersection(self.parameters.named), self.name)
        fix = " If that is intended, give the argument a default or set `when`."
        needed = [name for name in self.parameters.required if name not in _ANSWER_ARGUMENTS]
        for row in rows:
            for column in needed:
                require_column(row, column, self.name, fix)

    def call(self, row: Row, episodes: Sequence[Episode], state: TrainerState) -> Call:
        (episode,) = episodes
        columns = {
            column: value
            for column, value in self.parameters.columns_of(row).items()
            if self.parameters.accepts(column)
        }
        own = {name: read(episode) for name, read in _ANSWER_ARGUMENTS.items() if name in self.parameters.named}
        return Call(deepcopy(columns | own))


_GROUND_TRUTH = ("reward_model.ground_truth", "ground_truth", "answer")
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def ground_truth_column(row: Row) -> str:
    return next((name for name in _GROUND_TRUTH if column_value(row.values, name) is not None), _GROUND_TRUTH[0])


class VerlFunction(CallableReward):
    """verl's form: `compute_score(data_source, solution_str, ground_truth, extra_info)` gives a score or a dict."""

    def __init__(self, name: str, spec: RewardSettings, function: Function, runner: Runner) -> None:
        super().__init__(name, spec, None, runner)
        self.parameters = parameters_of(function, name)

    def check(self, rows: Sequence[Row]) -> None:
        others = [name for name in self.parameters.required if name not in _VERL_ARGUMENTS]
        for row in rows:
            if "ground_truth" in self.parameters.required:
                require_column(row, ground_truth_column(row), self.name, " ground_truth or answer would do too.")
            for column in others:
                require_column(row, column, self.name)

    def call(self, row: Row, episodes: Sequence[Episode], state: TrainerState) -> Call:
        (episode,) = map(_with_prefill_in_the_prompt, episodes)
        columns = self.parameters.columns_of(row)
        arguments = {name: columns[name] for name in self.parameters.named if name in columns}
        info = column_value(row.values, "extra_info") or {}
        arguments |= {
            "data_source": column_value(row.values, "data_source"),
            "solution_str": episode.answer,
            "ground_truth": column_value(row.values, ground_truth_column(row)),
            "extra_info": (json_object(info) or info) if isinstance(info, str) else info,
        }
        accepted = {name: value for name, value in arguments.items() if self.parameters.accepts(name)}
        return Call(deepcopy(accepted), takes_mapping=True)


def _with_prefill_in_the_prompt(episode: Episode) -> Episode:
    """As TRL and verl have it: a function that was written for them may put the prefill back itself."""
    if not (episode.prefill and episode.replies):
        return episode
    first, *later = episode.replies
    replies = (first | {"content": first["content"].split(episode.prefill, 1)[-1]}, *later)
    return replace(
        episode, opening=(*episode.opening, {"role": "assistant", "content": episode.prefill}), replies=replies
    )


def _refuse_collisions(rows: Sequence[Row], reserved: Collection[str], reward: str) -> None:
    for row in rows:
        for name in reserved:
            if name in row.values:
                raise InputError(
                    f'the column "{name}" has the name of an argument that pawl passes to reward "{reward}". '
                    "Rename the column.",
                    row.place,
                )


def require_column(row: Row, column: str, reward: str, fix: str = "") -> None:
    value = column_value(row.values, column)
    is_blank = isinstance(value, str) and not value.strip()
    if value is None or is_blank or (isinstance(value, float) and math.isnan(value)):
        problem = (
            "empty here." if has_column(row.values, column) else f"missing here.{did_you_mean(column, row.values)}"
        )
        raise InputError(
            f'reward "{reward}" needs the column "{column}", which is {problem} Columns: {", ".join(row.values)}.{fix}',
            row.place,
        )


def check_references(rows: Sequence[Row], column: str, reward: str, parse: Callable[[Any], object]) -> None:
    """`parse` raises ValueError, with the rest of a sentence about the value."""
    for row in rows:
        require_column(row, column, reward)
        try:
            parse(column_value(row.values, column))
        except ValueError as error:
            shown = reprlib.repr(column_value(row.values, column))
            raise InputError(
                f'reward "{reward}" cannot use the column "{column}": {shown} {error}.', row.place
            ) from None


def describe(
    rewards: Sequence[Function | Mapping[str, Any] | str], setting: str = "rewards"
) -> tuple[list[RewardConfig], dict[str, Function]]:
    """A spec for each reward, and the objects among them by their `use`. Paths are relative to the current folder."""
    specs: list[RewardConfig] = []
    functions: dict[str, Function] = {}
    for index, reward in enumerate(rewards):
        entry: dict[str, Any] = dict(reward) if isinstance(reward, Mapping) else {"use": reward}
        use = entry.get("use")
        if callable(use):
            entry["use"] = name_for_a_config(use, index)
            functions[entry["use"]] = use
        for key in ("use", "to_reward"):
            code = entry.get(key)
            if isinstance(code, str) and ".py:" in code:
                file, _, name = code.rpartition(":")
                entry[key] = f"{Path(file).resolve()}:{name}"
        for key in ("schema", "data"):
            path = entry.get(key)
            if isinstance(path, str | os.PathLike) and "://" not in str(path):
                entry[key] = str(Path(path).resolve())
        specs.append(_validate(entry, f"{setting}.{index}"))
    return specs, functions


def _validate(entry: dict[str, Any], place: str) -> RewardConfig:
    try:
        return TypeAdapter(RewardConfig).validate_python(entry)
    except ValidationError as error:
        problem = error.errors()[0]
    kind, *keys = map(str, problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        known = (field.alias or key for key, field in BUILT_INS.get(kind, FunctionReward).model_fields.items())
        message = f"is not a setting.{did_you_mean(keys[0], known)}"
    raise InputError(message, ".".join([place, *keys[:1]]))
