"""One entry in `rewards`. Its `use` decides which other keys it takes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag, field_validator, model_validator

from pawl.config import verifiers
from pawl.config.judge import JudgeReward
from pawl.config.scoring import RewardSettings
from pawl.errors import did_you_mean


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
    "exact_match": verifiers.ExactMatchReward,
    "contains": verifiers.ContainsReward,
    "regex": verifiers.RegexReward,
    "number": verifiers.NumberReward,
    "json": verifiers.JsonReward,
    "length": verifiers.LengthReward,
    "math": verifiers.MathReward,
    "python_tests": verifiers.PythonTestsReward,
    "judge": JudgeReward,
    "env": EnvReward,
}


def _kind(entry: Any) -> str:
    use = entry.get("use") if isinstance(entry, Mapping) else getattr(entry, "use", None)
    return use if isinstance(use, str) and use in BUILT_INS else "function"


RewardConfig = Annotated[
    Annotated[verifiers.ExactMatchReward, Tag("exact_match")]
    | Annotated[verifiers.ContainsReward, Tag("contains")]
    | Annotated[verifiers.RegexReward, Tag("regex")]
    | Annotated[verifiers.NumberReward, Tag("number")]
    | Annotated[verifiers.JsonReward, Tag("json")]
    | Annotated[verifiers.LengthReward, Tag("length")]
    | Annotated[verifiers.MathReward, Tag("math")]
    | Annotated[verifiers.PythonTestsReward, Tag("python_tests")]
    | Annotated[JudgeReward, Tag("judge")]
    | Annotated[EnvReward, Tag("env")]
    | Annotated[FunctionReward, Tag("function")],
    Discriminator(_kind),
]
