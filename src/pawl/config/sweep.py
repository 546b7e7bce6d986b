"""`key=a,b,c`: which settings a sweep varies, and the overrides of each of its arms."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from pawl.config.load import load_config
from pawl.config.raw import parse_yaml
from pawl.config.schema import Config
from pawl.errors import InputError

MOST_ARMS = 64

Axes = dict[str, list[str]]
"""Each setting's values, as an override would spell them."""

_VARIABLE = ("train.*", "lora.*", "rewards", "rewards.*", "sampling.*_generations")
_OF_THE_SAMPLER = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop", "m??_completion_length")


def split_axes(overrides: Sequence[str]) -> tuple[Axes, list[str]]:
    """The overrides that list several values, and the rest. A comma inside brackets or quotes lists nothing."""
    axes, fixed = Axes(), []
    for override in overrides:
        key, _, text = str(override).partition("=")
        values = _values(text)
        if len(values) < 2:
            fixed.append(override)
        elif key.strip() in axes or len(set(values)) < len(values):
            raise InputError("A sweep takes each setting once, and each of its values once.", key)
        else:
            axes[key.strip()] = values
    if not axes:
        raise InputError("There is nothing to sweep. List a setting's values, such as train.target_kl=0.03,0.1,0.3.")
    if (arms := math.prod(map(len, axes.values()))) > MOST_ARMS:
        raise InputError(f"These values make {arms:,} arms, and the limit is {MOST_ARMS}. List fewer.")
    return axes, fixed


def _values(text: str) -> list[str]:
    try:
        listed = parse_yaml(f"[{text}]", lambda _: "", Path.cwd())
    except InputError:
        return [text]
    return [
        json.dumps(value) if isinstance(value, list | dict) else listed.origin((index,)).text or json.dumps(value)
        for index, value in enumerate(listed.values)
    ]


def arm_configs(config: Config, axes: Axes) -> dict[str, Config]:
    """One for each choice of values, by a name that can be a folder's."""
    arms = {}
    for number, values in enumerate(itertools.product(*axes.values()), 1):
        chosen = dict(zip(axes, values, strict=True))
        arms[_name(number, chosen)] = load_config(config, [f"{key}={value}" for key, value in chosen.items()])
    for key in axes:
        if cause := _why_fixed(key, config):
            raise InputError(f"This cannot be swept: {cause} If it is one value, put it in quotes.", key)
    return arms


def _name(number: int, chosen: Mapping[str, str]) -> str:
    words = "-".join(f"{key.rpartition('.')[2]}={value}" for key, value in chosen.items())
    return f"{number}-" + re.sub(r"[^\w=.+-]+", "_", words, flags=re.ASCII)[:60].rstrip("._")


def _why_fixed(key: str, config: Config) -> str | None:
    if any(fnmatchcase(key, f"sampling.{name}") for name in _OF_THE_SAMPLER):
        return None if config.sampling.engine == "builtin" else "vLLM is set up once, for all the arms."
    if key == "train.shard_base" or not any(fnmatchcase(key, pattern) for pattern in _VARIABLE):
        return "the arms share one model, warm start, set of rows and gate. Sweep train, lora, sampling or rewards."
    if key.startswith("lora.") and key != "lora.dropout" and (config.sft or config.model.adapter):
        return "every arm goes on from one adapter, whose shape it keeps."
    return None
