"""The keys that choose a frozen model, wherever one is needed."""

from typing import Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pawl.config.section import Options, Section, Url, Variable


class ChatSettings(Section):
    url: Url | None = None
    """An OpenAI-compatible server, such as `http://127.0.0.1:8000/v1`."""
    model: str | None = None
    """With `url`, the server's name for it. Alone, a Hub name or a folder to load. Default: the policy's own base."""
    api_key_env: Variable | None = None
    """The environment variable that holds the server's key."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the likeliest token."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw from the likeliest tokens that together hold this much probability."""
    max_tokens: PositiveInt = 512
    """The longest reply."""
    chat_template_kwargs: Options | None = None
    """Variables for its chat template, such as `{enable_thinking: false}`. Default for the base: the policy's."""
    timeout: PositiveFloat | None = 120
    """Seconds for one request to a server."""
    retries: NonNegativeInt = 5
    """Further tries after a failed request."""
    concurrency: PositiveInt | None = 32
    """Requests to a server at once."""
    max_calls: PositiveInt | None = None
    """Stop training, with a checkpoint, rather than make more calls than this in one command."""
    max_spent_tokens: PositiveInt | None = None
    """The same for the tokens of prompts and replies together."""

    @model_validator(mode="after")
    def _names_one_model(self) -> Self:
        if self.url and not self.model:
            raise ValueError("has a `url`, so it needs `model`: the name that the server knows it by.")
        if self.api_key_env and not self.url:
            raise ValueError("has `api_key_env`, which is only for a server. Add its `url`.")
        return self
