"""The entries of `rewards` and `gate.metrics`. An entry's `use` decides which other keys it takes."""

import re
from collections.abc import Mapping
from itertools import pairwise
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

from pawl.config.section import ChatSettings, Section
from pawl.errors import did_you_mean
from pawl.types import MAX_SCORE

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

    @property
    def error_score(self) -> float | None:
        return None if self.on_error == "unscored" else self.on_error

    @field_validator("when")
    @classmethod
    def _can_match(cls, when: When) -> When:
        if [] in when.values():
            raise ValueError("has an empty list, which no row can match.")
        return when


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
    """Python code that raises if the answer is wrong, or a list of such tests. For `stdio`, inputs and outputs."""
    format: Literal["python", "stdio"] = "python"
    """`stdio` runs the answer as a program on each input, and compares what it prints."""
    allow_execution: bool = Field(False, validate_default=True)
    """Must be true: this runs code that the model wrote."""
    require_sandbox: bool = False
    """Refuse to start without a working bubblewrap, even where Landlock could contain the code."""
    allow_uncontained: bool = False
    """Where nothing can contain the code, as on macOS, run it with your files, tokens and network in its reach."""
    timeout: PositiveFloat = 10
    """Seconds for one answer's tests. For `stdio`, for each input."""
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


class JudgeReward(ChatSettings, RewardSettings):
    """A language model's opinion of the episode."""

    use: Literal["judge"] = "judge"
    rubric: str | None = Field(None, min_length=1)
    """The question to ask of each answer, in plain words. It is a template over the row."""
    criteria: dict[str, PositiveFloat] | None = Field(None, min_length=1)
    """In place of `rubric`: several questions, each with its weight. Each is a call of its own."""
    reference: str | None = None
    """A column with a good answer, for the judge to compare with."""
    mode: Literal["grade", "rank", "probability"] = "grade"
    """A written grade for each answer; a ranking of the group; or the expected grade, from token probabilities."""
    scale: tuple[int, int] | None = None
    """The judge's worst and best grade, which earn 0 and 1. Default: `[1, 10]`, or `[1, 5]` for `probability`."""
    labels: dict[str, float] | None = Field(None, min_length=2)
    """In place of `scale`: the words that the judge chooses from, each with its reward."""
    to_reward: str | None = None
    """`file.py:function`, which turns a grade or a label into the reward."""
    include_reasoning: bool = False
    """Show the judge the policy's reasoning."""
    max_characters: PositiveInt | None = None
    """The longest prompt to send. Default: whatever the judge accepts."""
    too_long: Literal["error", "truncate"] = "error"
    """`error` gives an episode that does not fit its `on_error`. `truncate` cuts out its middle, and says so."""
    cache: bool = True
    """Keep replies on disk, and never ask the same question twice. A server's are kept for one run."""

    @property
    def questions(self) -> dict[str, float]:
        return self.criteria or {self.rubric or "": 1.0}

    @property
    def reference_column(self) -> str | None:
        return self.reference

    @field_validator("criteria", mode="before")
    @classmethod
    def _equal_weights(cls, criteria: Any) -> Any:
        is_list = isinstance(criteria, list) and all(isinstance(question, str) for question in criteria)
        return dict.fromkeys(criteria, 1.0) if is_list else criteria

    @field_validator("labels", mode="before")
    @classmethod
    def _labels_as_text(cls, labels: Any) -> Any:
        if not isinstance(labels, dict):
            return labels
        names = [(str(name).lower() if isinstance(name, bool) else str(name)).strip() for name in labels]
        if not all(names) or len({name.casefold() for name in names}) < len(names):
            raise ValueError("must not be empty, and must differ by more than case.")
        return dict(zip(names, labels.values(), strict=True))

    @model_validator(mode="after")
    def _is_one_way_of_grading(self) -> Self:
        if (self.rubric is None) == (self.criteria is None):
            raise ValueError("needs either a `rubric` or `criteria`.")
        if self.scale and self.labels:
            raise ValueError("has both `scale` and `labels`. Keep one.")
        if self.scale and not 0 < self.scale[1] - self.scale[0] <= 1000:
            raise ValueError("needs a `scale` of [worst, best], with worst below best by at most 1,000.")
        if self.labels and len(set(self.labels.values())) == 1 and not self.to_reward:
            raise ValueError("gives every label the same reward, so it cannot tell answers apart.")
        if self.mode == "rank" and (self.scale or self.labels or self.to_reward):
            raise ValueError("ranks answers, so it takes no `scale`, `labels` or `to_reward`.")
        if self.mode == "probability" and self.scale and not 0 <= self.scale[0] < self.scale[1] <= 9:
            raise ValueError("reads one token, so its `scale` must lie within [0, 9].")
        starts = sorted(label.casefold().split()[0] for label in self.labels or ())
        if self.mode == "probability" and any(later.startswith(earlier) for earlier, later in pairwise(starts)):
            raise ValueError("reads one token, so its `labels` must differ from their first word on.")
        return self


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


class EnvReward(RewardSettings):
    """The sum of what the environment paid over the episode. List it only to set its weight or to gate on it."""

    use: Literal["env"] = "env"


BUILT_INS: dict[str, type[RewardSettings]] = {
    "exact_match": ExactMatchReward,
    "contains": ContainsReward,
    "regex": RegexReward,
    "number": NumberReward,
    "json": JsonReward,
    "length": LengthReward,
    "math": MathReward,
    "python_tests": PythonTestsReward,
    "judge": JudgeReward,
    "env": EnvReward,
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
    | Annotated[MathReward, Tag("math")]
    | Annotated[PythonTestsReward, Tag("python_tests")]
    | Annotated[JudgeReward, Tag("judge")]
    | Annotated[EnvReward, Tag("env")]
    | Annotated[FunctionReward, Tag("function")],
    Discriminator(_kind),
]
