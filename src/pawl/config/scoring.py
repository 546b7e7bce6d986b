"""The keys that every entry in `rewards` takes."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from pawl.config.section import Section
from pawl.episode import MAX_SCORE

Scalar = bool | int | float | str | None
When = dict[str, Scalar | list[Scalar]]
Range = tuple[float, float]


def ascending(bounds: Range | None) -> Range | None:
    if bounds and bounds[0] >= bounds[1]:
        raise ValueError("must be [low, high], with low below high.")
    if bounds and max(map(abs, bounds)) > MAX_SCORE:
        raise ValueError(f"must lie within {MAX_SCORE:g} of 0.")
    return bounds


class RewardSettings(Section):
    """What every reward takes."""

    use: str
    """A built-in, `file.py:function` or `package.module:function`."""
    name: str | None = Field(None, min_length=1)
    """Its name in logs. Default: from `use`."""
    weight: float = Field(1.0, ge=-MAX_SCORE, le=MAX_SCORE)
    """An episode's reward is the weighted sum of those that apply to its row."""
    when: When = Field({})
    """Apply only to rows with these column values. A list means any of them."""
    required: bool = False
    """A precondition: an answer that scores 0 or less earns nothing from the rewards after it, which are not called."""
    range: Range | None = None
    """The lowest and highest score, before weighting. Built-ins know theirs. Default: from training rows."""
    on_error: Literal["unscored"] | float = "unscored"
    """The score of an answer on which the reward raises or times out. A number says that the answer is at fault."""
    timeout: PositiveFloat | None = None
    """Seconds for one call. Waiting for a turn does not count."""
    concurrency: PositiveInt | None = None
    """Calls at once. Default: 1, or 32 for an async function."""
    tolerance: NonNegativeFloat | None = None
    """Only in `gate.metrics`: the drop that is acceptable. Default: none."""
    data: str | None = None
    """Only in `gate.metrics`: rows of its own to score, such as a regression suite."""

    _ascends = field_validator("range")(ascending)

    @field_validator("when")
    @classmethod
    def _can_match(cls, when: When) -> When:
        if [] in when.values():
            raise ValueError("has an empty list, which no row can match.")
        return when
