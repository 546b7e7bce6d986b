"""The gate's settings, and its guards'."""

# Pydantic copies mutable defaults.
# ruff: noqa: RUF012
from pydantic import Field, NonNegativeFloat, PositiveInt

from pawl.config.rewards import RewardConfig
from pawl.config.section import Section


class GuardsConfig(Section):
    empty: float | None = Field(0.05, ge=0, le=1)
    """The largest rise in the share of answers that are blank."""
    truncated: float | None = Field(0.1, ge=0, le=1)
    """The largest rise in the share of answers that reach the length limit."""
    repetitive: float | None = Field(0.1, ge=0, le=1)
    """The largest rise in the share of answers that mostly repeat themselves."""
    unscored: float | None = Field(0.05, ge=0, le=1)
    """The largest rise in the share of answers that could not be scored."""
    length: float | None = Field(3.0, ge=1)
    """How many times longer the mean answer may become. Growth of up to 16 tokens is always allowed."""
    same_answer: float | None = Field(0.95, gt=0, le=1)
    """Veto when one answer is given to this share of the prompts, those with uncommon references included."""
    general_ability: float | None = Field(0.5, ge=0)
    """The largest fall in the log-likelihood of ordinary text, in nats per token."""


class GateConfig(Section):
    enabled: bool = True
    """If false, `pawl train` merges its result without looking at the held-out rows."""
    metrics: list[RewardConfig] = []
    """In the form of `rewards`. The first decides and the rest can veto. Default: the total training reward."""
    by: str | None = None
    """A column, for each value of which the deciding metric is checked; or `none`. Default: route, task or label."""
    alpha: float = Field(0.05, ge=1e-5, le=0.5)
    """The most often that a model that is no better may be promoted."""
    min_gain: NonNegativeFloat = 0.0
    """The gain that has to be proven, in the deciding metric's units."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the likeliest token. Gate at the temperature that you will serve at."""
    samples: PositiveInt | None = None
    """Answers averaged for each prompt at a temperature above 0. Default: 4."""
    guards: GuardsConfig = GuardsConfig()
    """Vetoes that need no labels."""

    @property
    def samples_per_prompt(self) -> int:
        return (self.samples or 4) if self.temperature else 1
