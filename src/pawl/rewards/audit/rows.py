"""Which rows are audited, what type each is, and where their right answers stand."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pawl.config.rewards import FunctionReward
from pawl.config.verifiers import JsonReward, PythonTestsReward
from pawl.data.prompts import PROMPT_COLUMNS
from pawl.data.records import column_value, find_column, plain_name
from pawl.episode import Row
from pawl.rewards.scorer import Scorer

_MOST_TYPES = 8
_MOST_COLUMNS = 3
_USUAL_ANSWERS = ("answer", "solution", "reference", "ground_truth", "label", "target")
_IDENTIFIER = re.compile(r"(.*_)?(id|idx|index|uuid)")


@dataclass(frozen=True)
class RowType:
    name: str | None
    """None if the rows are all of one type."""
    rows: Sequence[Row]


def by_type(rows: Sequence[Row], scorer: Scorer, by: str | None) -> list[RowType]:
    """By task and routing; failing those, by the column `by` or `type`, if it has few values and is not the answer."""
    routing = list(dict.fromkeys(column for grader in scorer.graders for column in grader.spec.when))
    names = [_joined(row.task, *(column_value(row.values, column) for column in routing)) for row in rows]
    if len(set(names)) > _MOST_TYPES:
        names = [_joined(row.task, *(grader.name for grader in scorer.graders_for(row))) for row in rows]
    answers = map(plain_name, _declared_answers(scorer, rows[0]) or _USUAL_ANSWERS)
    if len(set(names)) == 1 and plain_name(column := "type" if by in (None, "none") else str(by)) not in answers:
        values = [_joined(column_value(row.values, column)) for row in rows]
        names = values if len(set(values)) <= _MOST_TYPES else names
    sorted_rows: dict[str, list[Row]] = {}
    for name, row in zip(names, rows, strict=True):
        sorted_rows.setdefault(name, []).append(row)
    if len(sorted_rows) == 1:
        return [RowType(None, rows)]
    return [RowType(name or "other", its_rows) for name, its_rows in sorted(sorted_rows.items())]


def answer_columns(row: Row, scorer: Scorer, in_prompt: Collection[str]) -> list[str]:
    """The columns that may hold a right answer, the likeliest first.

    A function does not say which it compares with, so for one of those, any column outside the prompt is a candidate.
    """
    columns = _declared_answers(scorer, row)
    is_from_a_server = row.task is not None  # which keeps its answers to itself
    if not is_from_a_server and any(isinstance(grader.spec, FunctionReward) for grader in scorer.graders_for(row)):
        routing = (column for grader in scorer.graders for column in grader.spec.when)
        taken = set(map(plain_name, (*PROMPT_COLUMNS, *in_prompt, *routing)))
        columns += filter(None, (find_column(row.values, name) for name in _USUAL_ANSWERS))
        columns += [c for c in row.values if plain_name(c) not in taken and not _IDENTIFIER.fullmatch(plain_name(c))]
    filled = [column for column in dict.fromkeys(columns) if column_value(row.values, column) not in (None, "")]
    return filled[:_MOST_COLUMNS]


def compares_chosen_fields(row: Row, scorer: Scorer) -> bool:
    return any(isinstance(grader.spec, JsonReward) and grader.spec.fields for grader in scorer.graders_for(row))


def _declared_answers(scorer: Scorer, row: Row) -> list[str]:
    specs = (grader.spec for grader in scorer.graders_for(row) if not isinstance(grader.spec, PythonTestsReward))
    names = [name for spec in specs if (name := getattr(spec, "reference_column", None))]
    return [find_column(row.values, name) or name for name in names]


def _joined(*values: object) -> str:
    return ", ".join(str(value) for value in values if value is not None)
