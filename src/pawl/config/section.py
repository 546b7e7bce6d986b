"""What every group of settings has in common, and the keys that choose a frozen model."""

import json
import re
from collections.abc import Callable
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

_CREDENTIAL = re.compile(
    r"token|(.*[_-])?(api[_-]?key|secret_(access_)?key|client_secret|password|authorization"
    r"|(auth|access|api|bearer|hf|hub)[_-]token)",
    re.IGNORECASE,
)
_DOUBTFUL = re.compile(r"(.*[_-])?(key|secret)", re.IGNORECASE)


def is_credential(name: str) -> bool:
    """Not a tokenizer's `pad_token`, nor a game's `secret` or `answer_key`."""
    return bool(_CREDENTIAL.fullmatch(name))


def may_be_credential(name: str) -> bool:
    """For the arguments of a model, where `key` and `secret` have no other meaning."""
    return is_credential(name) or bool(_DOUBTFUL.fullmatch(name))


def credential_in(options: dict[str, Any], is_suspect: Callable[[str], bool] = is_credential) -> str | None:
    """The first suspect name, at any depth, whose value is text."""
    names = re.findall(r'"([\w.-]+)": "', json.dumps(options, default=str, skipkeys=True))
    return next(filter(is_suspect, names), None)


class Section(BaseModel):
    """A setting is declared once, as a field whose docstring is its description."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


# Settings are saved with the run, so these refuse a secret, and do not repeat it in their messages.


def checked_address(url: str) -> str:
    try:
        url = url.strip()
        parts = urlsplit(url)
        is_address = parts.scheme in ("http", "https", "ws", "wss") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address:
        raise ValueError("must be an address such as http://127.0.0.1:8000.")
    if parts.username or parts.password or re.search("key|token|secret|password", parts.query, re.IGNORECASE):
        raise ValueError("is saved with the run, so it must not hold a password or key. Use api_key_env.")
    return url.rstrip("/")


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}|[a-z]+(_[a-z]+)*", name):
        raise ValueError("must be the name of an environment variable, such as JUDGE_KEY, and not the key itself.")
    return name


def _no_credentials(options: dict[str, Any]) -> dict[str, Any]:
    if name := credential_in(options):
        raise ValueError(f'is saved with the run, so it must not hold "{name}". Take that from the environment.')
    return options


def _code(use: str) -> str:
    if not all(use.rpartition(":")):
        raise ValueError("must name a function, as file.py:function or package.module:function.")
    return use


Code = Annotated[str, AfterValidator(_code)]
Options = Annotated[dict[str, Any], AfterValidator(_no_credentials)]
Url = Annotated[str, AfterValidator(checked_address)]
Variable = Annotated[str, AfterValidator(_variable)]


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
