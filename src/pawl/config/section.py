"""What every group of settings has in common."""

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict

from pawl.config.credentials import credential_in


class Section(BaseModel):
    """A setting is declared once, as a field whose docstring is its description."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


# Settings are saved with the run, so these refuse a secret, and do not repeat it in their messages.


def _address(url: str) -> str:
    try:
        parts = urlsplit(url := url.strip())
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


Options = Annotated[dict[str, Any], AfterValidator(_no_credentials)]
Url = Annotated[str, AfterValidator(_address)]
Variable = Annotated[str, AfterValidator(_variable)]
