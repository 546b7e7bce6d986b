"""The limits of the gate's guards, under `gate.guards`. Null switches a guard off."""

from pydantic import Field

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
