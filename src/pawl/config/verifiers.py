"""The settings of the verifiers: the built-in rewards that check an answer by rule."""

import re
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from pawl.config.scoring import RewardSettings


class VerifierSettings(RewardSettings):
    """What every verifier takes."""

    include_reasoning: bool = False
    """Read the whole message, and not only what follows its reasoning."""

    @property
    def reference_column(self) -> str | None:
        """The column that answers are compared with, if there is one."""
        return getattr(self, "column", None)


class ExactMatchReward(VerifierSettings):
    """1 if the answer, or what it marks as the answer, is the reference."""

    use: Literal["exact_match"] = "exact_match"
    column: str = "answer"
    """The reference. A list means any of them."""
    ignore_case: bool = True
    """Count `Paris` and `paris` as the same."""
    ignore_punctuation: bool = False
    """Also ignore punctuation at either end, as in `"Paris."`."""


class ContainsReward(VerifierSettings):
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


class RegexReward(VerifierSettings):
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


class NumberReward(VerifierSettings):
    """1 if the answer's final number is the reference's."""

    use: Literal["number"] = "number"
    column: str = "answer"
    """A number, or a text that ends in one, such as a worked solution."""
    abs_tolerance: NonNegativeFloat | None = None
    """The numbers may differ by this much. Default: 1e-6, and at most a ten-thousandth of the reference."""
    rel_tolerance: NonNegativeFloat = 0.0
    """Or by this share of the reference."""


class JsonReward(VerifierSettings):
    """0 unless the answer holds a JSON object that fits the schema. Then 1, or a score for its fields."""

    use: Literal["json"] = "json"
    json_schema: dict[str, Any] | str | None = Field(None, alias="schema")
    """A JSON Schema, inline or as a JSON file. A `$ref` must point inside it."""
    column: str | None = None
    """The reference object, or its JSON text. Default: none, or `answer` if `fields` is set."""
    fields: list[str] | None = Field(None, min_length=1)
    """The fields to compare. Default: all that the reference or the answer has."""
    score: Literal["f1", "exact", "recall"] = "f1"
    """`f1` counts missing, wrong and invented fields. `exact` pays all or nothing. `recall` lets invented ones pass."""
    allow_prose: bool = True
    """Take the last object in the answer. If false, the answer must be one object and nothing else."""

    @property
    def reference_column(self) -> str | None:
        return self.column or ("answer" if self.fields else None)


class LengthReward(VerifierSettings):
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


class MathReward(VerifierSettings):
    """1 if the answer's final expression is mathematically equal to the reference."""

    use: Literal["math"] = "math"
    column: str = "answer"
    """An expression in LaTeX or plain text, or a worked solution that ends in one."""
    timeout: PositiveFloat = 5
    """Seconds for one answer."""
    on_error: Literal["unscored"] | float = 0
    """An expression that takes too long to compare is the answer's fault."""


class PythonTestsReward(VerifierSettings):
    """1 if the answer's code passes the row's tests."""

    use: Literal["python_tests"] = "python_tests"
    column: str = "tests"
    """Python code that raises if the answer is wrong, or a list of such tests."""
    allow_execution: bool = Field(False, validate_default=True)
    """Must be true: this runs code that the model wrote."""
    require_sandbox: bool = False
    """Refuse to start without a working bubblewrap, even where Landlock could contain the code."""
    allow_uncontained: bool = False
    """Where nothing can contain the code, as on macOS, run it with your files, tokens and network in its reach."""
    timeout: PositiveFloat = 10
    """Seconds for one answer's tests."""
    on_error: Literal["unscored"] | float = 0
    """Code that takes too long is the answer's fault."""
    max_memory_mb: int = Field(1024, ge=64, le=1 << 30)
    """The address space of each process that the answer runs in."""
    max_processes: NonNegativeInt = 64
    """How many processes an answer and its tests may start, in all."""
    concurrency: PositiveInt | None = None
    """Answers at once. Default: one for each core, and at most 8."""

    @field_validator("allow_execution")
    @classmethod
    def _opted_in(cls, allowed: bool) -> bool:
        if not allowed:
            raise ValueError("must be true, because python_tests runs code that the model wrote on this machine.")
        return allowed
