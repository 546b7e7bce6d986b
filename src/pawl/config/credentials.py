"""Telling a credential by its name. Settings are saved with the run, so they must not hold one."""

import json
import re
from collections.abc import Callable
from typing import Any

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
