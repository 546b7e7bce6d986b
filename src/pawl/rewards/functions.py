"""The user's reward functions: which arguments they take, and whether the rows can supply them.

Every argument is a copy, so that a function which changes one corrupts neither a record nor another answer's score.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar

from pawl.data.records import find_column
from pawl.episode import Episode, Row
from pawl.errors import InputError, did_you_mean
from pawl.rewards.calls import Call, Function, Log, TrainerState
from pawl.rewards.columns import require_column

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


@dataclass(frozen=True, slots=True)
class GroupFunction:
    """TRL's form: lists in, a list out."""

    name: str
    parameters: Parameters
    per_answer: ClassVar[bool] = False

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
        lists = {column: [value] * len(episodes) for column, value in columns.items()} | {
            "prompts": [e.opening[-1]["content"] if row.is_text else list(e.opening) for e in episodes],
            "completions": [e.answer if row.is_text else list(e.replies) for e in episodes],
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


@dataclass(frozen=True, slots=True)
class AnswerFunction:
    """The form that `@pawl.reward` marks: one answer in, one score out."""

    name: str
    parameters: Parameters
    per_answer: ClassVar[bool] = True

    def __post_init__(self) -> None:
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


def _refuse_collisions(rows: Sequence[Row], reserved: Collection[str], reward: str) -> None:
    for row in rows:
        for name in reserved:
            if name in row.values:
                raise InputError(
                    f'the column "{name}" has the name of an argument that pawl passes to reward "{reward}". '
                    "Rename the column.",
                    row.place,
                )
