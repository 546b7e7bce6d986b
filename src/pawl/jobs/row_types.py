"""`gate.by`: the type of each held-out row, so that a gain on one type cannot hide the loss of another."""

from collections.abc import Sequence
from dataclasses import dataclass

from pawl.config.settings import Config
from pawl.data.records import column_value, has_column, missing_column
from pawl.episode import Row

MOST_TYPES = 20
_LONGEST_LABEL = 60


@dataclass(frozen=True)
class Types:
    names: Sequence[str]
    """One for each row."""
    are_labels: bool = False
    """They are the references, and the user did not ask for them."""


def types_of(rows: Sequence[Row], config: Config) -> Types | None:
    """By default the columns that route the rewards, or else the task, or else a reference with few values."""
    if (by := config.gate.by) == "none":
        return None
    if by is not None:
        for row in rows:
            if not has_column(row.values, by):
                raise missing_column("gate.by", by, row.values, row.place)
        return Types([str(column_value(row.values, by)) for row in rows])
    routing = dict.fromkeys(column for spec in (*config.rewards, *config.gate.metrics) for column in spec.when)
    routes = [", ".join(str(column_value(row.values, column)) for column in routing) for row in rows]
    if 1 < len(set(routes)) <= MOST_TYPES:
        return Types(routes)
    if len(set(tasks := [str(row.task) for row in rows])) > 1:
        return Types(tasks)
    labels = [" ".join((reference_of(row, config) or "").casefold().split()) for row in rows]
    is_few = 1 < len(set(labels)) <= min(MOST_TYPES, len(rows) // 4)
    return Types(labels, are_labels=True) if is_few and all(0 < len(x) <= _LONGEST_LABEL for x in labels) else None


def reference_of(row: Row, config: Config) -> str | None:
    """A function does not say which column it compares with, so the usual names are tried last."""
    declared = (getattr(spec, "reference_column", None) for spec in (*config.gate.metrics, *config.rewards))
    values = (column_value(row.values, column) for column in (*filter(None, declared), "answer", "label"))
    return next((str(value) for value in values if value is not None), None)
