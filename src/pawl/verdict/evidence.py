"""What the gate is given. `before` is always the incumbent's, and `after` the candidate's.

There is one entry per prompt. Repeats of a prompt are not independent evidence, and must be merged first.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pawl.verdict.bounds import Range
from pawl.verdict.paired import Pairs, Scores, pair


@dataclass(frozen=True, slots=True)
class Metric:
    """One way of scoring, applied to both models."""

    name: str
    before: Scores
    after: Scores
    range: Range | None = None
    tolerance: float = 0.0
    """The drop that is acceptable. For the deciding metric, the drop on any one type."""
    types: Sequence[str] | None = None
    """Each row's value in the `gate.by` column. Only the deciding metric's are used."""
    own_rows: bool = False
    """Its rows are not the held-out rows, as with a regression suite."""
    type_slack: float = 0.0
    """The share of its height above the range's floor that a type may lose, if that is more than `tolerance`."""

    def __post_init__(self) -> None:
        if len({len(column) for column in (self.before, self.after, self.types) if column is not None}) > 1:
            raise ValueError(f"The columns of {self.name} differ in length.")

    def pairs(self) -> Pairs:
        return pair(self.before, self.after, self.range)


@dataclass(frozen=True, slots=True)
class Exchange:
    """A held-out prompt and both answers, to show to the user."""

    place: str
    prompt: str
    before: str
    after: str


@dataclass(frozen=True, slots=True)
class Training:
    """The reward that the candidate was trained on, scored on the held-out rows."""

    reward: Metric
    exchanges: Sequence[Exchange]


@dataclass(frozen=True, slots=True)
class Answer:
    """What the guards know of one model's answer to one prompt."""

    text: str
    tokens: int
    truncated: bool = False
    unscored: bool = False
    reference: str | None = None
