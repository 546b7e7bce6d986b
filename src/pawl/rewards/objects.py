"""Rewards passed from Python, described in a form that a run's `config.yaml` can hold."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pawl.config.rewards import BUILT_INS, FunctionReward, RewardConfig
from pawl.errors import InputError, did_you_mean
from pawl.rewards.calls import Function
from pawl.rewards.decorator import layers
from pawl.usercode import FILE_MODULE_PREFIX, load_object

_IN_MEMORY = "<object"


def describe(
    rewards: Sequence[Function | Mapping[str, Any] | str], setting: str = "rewards"
) -> tuple[list[RewardConfig], dict[str, Function]]:
    """A spec for each reward, and the objects among them by their `use`. Paths are relative to the current folder."""
    specs: list[RewardConfig] = []
    functions: dict[str, Function] = {}
    for index, reward in enumerate(rewards):
        entry: dict[str, Any] = dict(reward) if isinstance(reward, Mapping) else {"use": reward}
        if callable(use := entry.get("use")):
            entry["use"] = _import_path(use) or f"{_IN_MEMORY} {index}>:{_name(use)}"
            functions[entry["use"]] = use
        for key in ("use", "to_reward"):
            if isinstance(code := entry.get(key), str) and ".py:" in code:
                file, _, name = code.rpartition(":")
                entry[key] = f"{Path(file).resolve()}:{name}"
        for key in ("schema", "data"):
            if isinstance(path := entry.get(key), str | os.PathLike) and "://" not in str(path):
                entry[key] = str(Path(path).resolve())
        specs.append(_validate(entry, f"{setting}.{index}"))
    return specs, functions


def find_function(use: str, functions: Mapping[str, Function]) -> Function:
    if use.startswith(_IN_MEMORY) and use not in functions:
        raise InputError(
            f'The reward "{use.rpartition(":")[2]}" was passed from Python, and a config cannot hold its code. '
            "Pass it again in rewards=[...], or put it in a file and set `use: file.py:function`."
        )
    function = functions[use] if use in functions else load_object(use)
    if isinstance(function, type):
        raise InputError(f"The reward {use} is a class. Give an instance of it.")
    if not callable(function):
        raise InputError(f"The reward {use} is a {type(function).__name__}, not a function.")
    return function


def _import_path(function: Function) -> str | None:
    """`package.module:name`, if another process would find the function there."""
    module, name = getattr(function, "__module__", None) or "__main__", _name(function)
    if module == "__main__" or module.startswith(FILE_MODULE_PREFIX):
        return None
    return f"{module}:{name}" if getattr(sys.modules.get(module), name, None) is function else None


def _name(function: Function) -> str:
    named = next(
        layer for layer in layers(function) if hasattr(layer, "__name__") or not isinstance(layer, functools.partial)
    )
    return getattr(named, "__name__", type(named).__name__).strip("<>")


def _validate(entry: dict[str, Any], place: str) -> RewardConfig:
    try:
        return TypeAdapter(RewardConfig).validate_python(entry)
    except ValidationError as error:
        problem = error.errors()[0]
    kind, *keys = map(str, problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        known = (field.alias or key for key, field in BUILT_INS.get(kind, FunctionReward).model_fields.items())
        message = f"is not a setting.{did_you_mean(keys[0], known)}"
    raise InputError(message, ".".join([place, *keys[:1]]))
