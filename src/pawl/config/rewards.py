"""The settings of one entry in `rewards`. Its `use` decides which other keys it takes."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from pawl.config.section import Section
from pawl.errors import did_you_mean

Scalar = bool | int | float | str | None
When = dict[str, Scalar | list[Scalar]]
Range = tuple[float, float]


class RewardSettings(Section):
    """What every reward takes."""

    use: str
    """A built-in, `file.py:function` or `package.module:function`."""
    name: str | None = Field(None, min_length=1)
    """Its name in logs. Default: from `use`."""
    weight: float = 1.0
    """An episode's reward is the weighted sum of those that apply to its row."""
    when: When = Field({})
    """Apply only to rows with these column values. A list means any of them."""
    range: Range | None = None
    """The lowest and highest score, before weighting. Built-ins know theirs."""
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

    @field_validator("range")
    @classmethod
    def _ascends(cls, bounds: Range | None) -> Range | None:
        if bounds and bounds[0] >= bounds[1]:
            raise ValueError("must be [low, high], with low below high.")
        return bounds

    @field_validator("when")
    @classmethod
    def _can_match(cls, when: When) -> When:
        if [] in when.values():
            raise ValueError("has an empty list, which no row can match.")
        return when


class FunctionReward(RewardSettings):
    """A function with TRL's signature, or one marked with `@pawl.reward`."""

    @model_validator(mode="before")
    @classmethod
    def _blame_only_use(cls, entry: Any) -> Any:
        # The options of a misspelt built-in are not further mistakes.
        if isinstance(entry, Mapping) and ":" not in str(entry.get("use", ":")):
            return {"use": entry["use"]}
        return entry

    @field_validator("use")
    @classmethod
    def _names_a_function(cls, use: str) -> str:
        source, _, name = use.rpartition(":")
        if not (source and name):
            raise ValueError(
                f'"{use}" is not a built-in reward.{did_you_mean(use, BUILT_INS)} The built-ins are '
                f"{', '.join(BUILT_INS)}; write your own as file.py:function or package.module:function."
            )
        return use


class BuiltInSettings(RewardSettings):
    """What every built-in takes."""

    include_reasoning: bool = False
    """Read the whole message, and not only what follows its `<think>` block."""

    @property
    def reference_column(self) -> str | None:
        """The column that answers are compared with, if there is one."""
        return getattr(self, "column", None)


class ExactMatchReward(BuiltInSettings):
    """1 if the answer is the reference, outer whitespace aside."""

    use: Literal["exact_match"] = "exact_match"
    column: str = "answer"
    """The reference. A list means any of them."""
    ignore_case: bool = True
    """Count `Paris` and `paris` as the same."""
    ignore_punctuation: bool = False
    """Also ignore punctuation at either end, as in `"Paris."`."""


class ContainsReward(BuiltInSettings):
    """1 if the reference occurs in the answer."""

    use: Literal["contains"] = "contains"
    column: str = "answer"
    """The reference: a text or a list of texts."""
    text: str | list[str] | None = None
    """A reference for every row, in place of the column."""
    require: Literal["any", "all"] = "any"
    """How many of a list must occur."""
    ignore_case: bool = True
    """Count `Paris` and `paris` as the same."""
    whole_words: bool = False
    """Do not find `cat` in `category`."""

    @property
    def reference_column(self) -> str | None:
        return self.column if self.text is None else None

    @field_validator("text")
    @classmethod
    def _is_not_empty(cls, text: str | list[str] | None) -> str | list[str] | None:
        if text in ("", []) or (isinstance(text, list) and "" in text):
            raise ValueError("is empty, so it cannot tell answers apart.")
        return text


class RegexReward(BuiltInSettings):
    """1 if the pattern matches and, given a reference, its last match captures that."""

    use: Literal["regex"] = "regex"
    pattern: str
    """A Python regular expression, in which `.` also matches a line break."""
    full_match: bool = False
    """The pattern must cover the whole answer, outer whitespace aside."""
    column: str | None = None
    """The reference; a list means any of them. Default: none, or `answer` if `group` is set."""
    group: NonNegativeInt | str | None = None
    """The group to compare, by number or name. Default: the first, or the whole match if there is none."""
    ignore_case: bool = False
    """In the pattern and in the comparison."""

    @property
    def reference_column(self) -> str | None:
        return self.column or (None if self.group is None else "answer")

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}.") from None
        return pattern

    @model_validator(mode="after")
    def _has_the_group(self) -> Self:
        pattern = re.compile(self.pattern)
        if self.group not in (None, *range(pattern.groups + 1), *pattern.groupindex):
            raise ValueError(f"has no group {self.group!r} in its pattern.")
        return self


class NumberReward(BuiltInSettings):
    """1 if the answer's final number is the reference's."""

    use: Literal["number"] = "number"
    column: str = "answer"
    """A number, or a text that ends in one, such as a worked solution."""
    abs_tolerance: NonNegativeFloat = 1e-6
    """The numbers may differ by this much."""
    rel_tolerance: NonNegativeFloat = 0.0
    """Or by this share of the reference."""


class JsonReward(BuiltInSettings):
    """0 unless the answer holds a JSON object that fits the schema. Then 1, or the share of fields that are right."""

    use: Literal["json"] = "json"
    json_schema: dict[str, Any] | str | None = Field(None, alias="schema")
    """A JSON Schema, inline or as a JSON file. A `$ref` must point inside it."""
    column: str | None = None
    """The reference object, or its JSON text. Default: none, or `answer` if `fields` is set."""
    fields: list[str] | None = Field(None, min_length=1)
    """The fields to compare. Default: all that the reference has."""
    allow_prose: bool = True
    """Take the last object in the answer. If false, the answer must be one object and nothing else."""

    @property
    def reference_column(self) -> str | None:
        return self.column or ("answer" if self.fields else None)


class LengthReward(BuiltInSettings):
    """1 within the bounds, `length / min` below them, `max / length` above them, and 0 for an empty answer."""

    use: Literal["length"] = "length"
    min: NonNegativeInt | None = None
    """The shortest length that earns 1."""
    max: PositiveInt | None = None
    """The longest length that earns 1."""
    unit: Literal["words", "characters", "tokens"] = "words"
    """`tokens` counts all that were sampled, reasoning included."""

    @model_validator(mode="after")
    def _has_bounds(self) -> Self:
        if not (self.min or self.max):
            raise ValueError("needs `min`, `max` or both.")
        if self.min and self.max and self.min > self.max:
            raise ValueError("has `min` above `max`.")
        return self


BUILT_INS: dict[str, type[BuiltInSettings]] = {
    "exact_match": ExactMatchReward,
    "contains": ContainsReward,
    "regex": RegexReward,
    "number": NumberReward,
    "json": JsonReward,
    "length": LengthReward,
}


def _kind(entry: Any) -> str:
    use = entry.get("use") if isinstance(entry, Mapping) else getattr(entry, "use", None)
    return use if isinstance(use, str) and use in BUILT_INS else "function"


RewardConfig = Annotated[
    Annotated[ExactMatchReward, Tag("exact_match")]
    | Annotated[ContainsReward, Tag("contains")]
    | Annotated[RegexReward, Tag("regex")]
    | Annotated[NumberReward, Tag("number")]
    | Annotated[JsonReward, Tag("json")]
    | Annotated[LengthReward, Tag("length")]
    | Annotated[FunctionReward, Tag("function")],
    Discriminator(_kind),
]
