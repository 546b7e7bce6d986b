"""Pydantic's errors as plain sentences, one for each setting."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pawl.config.draft import Draft, Key, dotted
from pawl.config.hints import explain_unknown
from pawl.config.locations import follow
from pawl.errors import InputError, did_you_mean

_EXPECTED = {  # by the first word of the error's type
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "string": "text",
    "path": "a path",
    "list": "a list",
    "tuple": "a list",
    "dict": "a mapping (key: value)",
    "model": "a mapping (key: value)",
}


def by_setting(failure: ValidationError) -> dict[Key, list[ErrorDetails]]:
    """A union fails once for each branch. Keep only the errors of the branch that got furthest."""
    errors = defaultdict(list)
    for error in failure.errors():
        errors[follow(error["loc"])[0]].append(error)
    holders = {key[:length] for key in errors for length in range(len(key))}
    return {key: found for key, found in errors.items() if key not in holders}


def explain(failure: ValidationError, draft: Draft) -> Iterator[InputError]:
    for key, errors in by_setting(failure).items():
        yield InputError(sentence(key, errors), draft.origin(key).place)


def sentence(key: Key, errors: list[ErrorDetails]) -> str:
    name, value = dotted(key), errors[0]["input"]
    for error in errors:
        if error["type"] in ("extra_forbidden", "invalid_key"):
            return explain_unknown(key, follow(error["loc"])[1])
        if error["type"] == "missing":
            return f"{name} is required. Add it."
        if error["type"] == "value_error":
            cause = str(error["ctx"]["error"])  # one in lower case continues the sentence: "must be ..."
            return f"{name} {cause}" if cause[:1].islower() else f"{name}: {cause}"
    expected = [_expected(error) for error in errors]
    if not all(expected):
        return f"{name}: {errors[0]['msg'].rstrip('.')}."
    choices = [word for error in errors for word in re.findall("'(.+?)'", error.get("ctx", {}).get("expected", ""))]
    hint = did_you_mean(value.lower(), choices) if isinstance(value, str) else ""
    return f"{name} must be {' or '.join(dict.fromkeys(expected))}, not {_shown(value)}.{hint}"


def _expected(error: ErrorDetails) -> str:
    kind, _, fault = error["type"].partition("_")
    if kind in _EXPECTED and fault in ("type", "parsing", "from_float", "attributes_type"):
        return _EXPECTED[kind]
    _, _, rule = error["msg"].partition("Input should be ")
    return (
        rule.replace("'", "")
        .replace("greater than or equal to", "at least")
        .replace("less than or equal to", "at most")
    )


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "a mapping"  # its contents may be long, or secret
    return "empty" if value is None else str(value).lower() if isinstance(value, bool) else reprlib.repr(value)
