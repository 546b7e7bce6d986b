"""The settings of `use: judge`."""

from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from pawl.config.chat import ChatSettings
from pawl.config.scoring import RewardSettings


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
