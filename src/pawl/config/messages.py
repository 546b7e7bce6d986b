"""What is wrong with a config, in a sentence for each setting: its line, the cause and what was meant."""

import difflib
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, Tag, ValidationError
from pydantic_core import ErrorDetails

from pawl.config.raw import Key, RawConfig, dotted
from pawl.config.schema import Config
from pawl.errors import InputError, did_you_mean


def follow(location: Key) -> tuple[Key, list[str]]:
    """The key as the user knows it, and the settings of the innermost section on the way to it."""
    key: Key = ()
    kind: Any = Config
    settings: dict[str, Any] = {}
    for part in location:
        branches = list(_branches(kind))
        if len(branches) > 1:
            tagged = (kind for tag, kind in branches if tag == part)
            named = (kind for _, kind in branches if getattr(kind, "__name__", "?") in str(part))
            kind = next(tagged, None) or next(named, Any)
            continue
        kind = branches[0][1]
        if fields := _fields(kind):
            settings, kind = fields, fields.get(str(part), Any)
        else:
            kind = (get_args(kind) or (Any,))[-1]  # the items of a list, or the values of a dict
        key = (*key, part)
    return key, list(settings)


def sections() -> dict[str, list[str]]:
    """The names of the settings in each top-level section that always has the same ones."""
    return {name: list(fields) for name, kind in _fields(Config).items() if (fields := _fields(kind))}


def _fields(kind: Any) -> dict[str, Any]:
    if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel):
        return {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
    return {}


def _branches(kind: Any, tag: str | None = None) -> Iterator[tuple[str | None, Any]]:
    if get_origin(kind) is Annotated:
        inner, *notes = get_args(kind)
        yield from _branches(inner, next((note.tag for note in notes if isinstance(note, Tag)), tag))
    elif get_origin(kind) in (Union, UnionType):
        for member in get_args(kind):
            if member is not NoneType:
                yield from _branches(member, tag)
    else:
        yield tag, kind


FILL_IN = "FILL IN: "
TOOLS = {"oumi": "Oumi", "trl": "TRL"}
_SIGNS_OF_TRL = {
    *("model_name_or_path", "dataset_name", "reward_funcs", "output_dir", "num_generations", "learning_rate"),
    *("per_device_train_batch_size", "max_completion_length", "use_vllm", "use_peft"),
}
OTHER_TOOLS_NAMES = {
    "model_name": "model.name",
    "model_name_or_path": "model.name",
    "model_revision": "model.revision",
    "model_init_kwargs": "model.init_kwargs",
    "trust_remote_code": "model.init_kwargs.trust_remote_code",
    "torch_dtype": "model.dtype",
    "bf16": "model.dtype",
    "fp16": "model.dtype",
    "load_in_4bit": "model.quantize",
    "load_in_8bit": "model.quantize",
    "dataset": "data",
    "dataset_name": "data.train",
    "dataset_config": "data.subset",
    "train_dataset": "data.train",
    "eval_dataset": "data.eval",
    "system_prompt": "data.system",
    "reward_funcs": "rewards",
    "reward_weights": "rewards.0.weight",
    "peft": "lora",
    "rank": "lora.r",
    "lora_r": "lora.r",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "lora_target_modules": "lora.target_modules",
    "group_size": "sampling.num_generations",
    "max_new_tokens": "sampling.max_completion_length",
    "max_tokens": "sampling.max_completion_length",
    "use_vllm": "sampling.engine",
    "per_device_train_batch_size": "train.prompts_per_step",
    "gradient_accumulation_steps": "train.prompts_per_step",
    "generation_batch_size": "train.prompts_per_step",
    "batch_size": "train.prompts_per_step",
    "importance_sampling_level": "train.loss_type",
    "lr": "train.learning_rate",
    "epochs": "train.num_train_epochs",
    "steps": "train.max_steps",
    "kl_coef": "train.beta",
    "output_dir": "run.dir",
    "run_name": "run.name",
    "hub_model_id": "run.push_to_hub",
}


def tool_of(values: Mapping[Any, Any]) -> str | None:
    """The tool that a file was written for. One with pawl's own keys is pawl's, whatever else is wrong with it."""
    model, training = (part if isinstance(part := values.get(name), dict) else {} for name in ("model", "training"))
    if "name" in model or {"rewards", "sampling", "train", "lora"} & values.keys():
        return "pawl"
    if "trainer_type" in training or "grpo" in training or (training and "model_name" in model):
        return "oumi"
    return "trl" if not model and _SIGNS_OF_TRL & values.keys() else None


def to_fill_in(what: str) -> str:
    return FILL_IN + what


def unfilled(value: Any, key: Key = ()) -> Iterator[Key]:
    if isinstance(value, str) and value.startswith(FILL_IN) and key[-1] in ("name", "train", "use"):
        yield key
    elif isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from unfilled(item, (*key, part))


def explain_unknown(key: Key, siblings: list[str]) -> str:
    name, meant = dotted(key), setting_meant(key, siblings)
    if ":" in str(key[-1]):
        return f"{name} is not a setting. Put a space after the colon."
    if key[0] == "env" and siblings == ["use"]:
        return f"{name} is not a setting of the default environment, `single`. Set env.use."
    if meant is None:
        return f"{name} is not a setting. The settings here are {', '.join(siblings)}."
    if meant == name:
        return f"{name} must be nested in a config file: `{meant.replace('.', ': {')}: ...}}`."
    return f"{name} is not a setting. Did you mean {meant}?"


def setting_meant(key: Key, siblings: list[str]) -> str | None:
    """The setting that `key` misspells, misplaces or calls by another tool's name."""
    word = str(key[-1]).lower().replace("-", "_")
    here = {name: dotted((*key[:-1], name)) for name in siblings}
    anywhere = [f"{section}.{name}" for section, names in sections().items() for name in names]
    if word in anywhere:
        return word
    # Among equal names, such as model.name and run.name, the first wins.
    elsewhere = {setting.rpartition(".")[2]: setting for setting in reversed(anywhere)} | OTHER_TOOLS_NAMES
    if key[0] in ("rewards", "env", "sft") or key[:2] == ("gate", "metrics"):
        elsewhere = {}
    for names, cutoff in ((here, 0.9), (elsewhere, 1.0), (here, 0.7), (elsewhere, 0.85)):
        if close := difflib.get_close_matches(word, names, n=1, cutoff=cutoff):
            return names[close[0]]
    return None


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


def explain(failure: ValidationError, raw: RawConfig) -> Iterator[InputError]:
    for key, errors in by_setting(failure).items():
        yield InputError(sentence(key, errors), raw.origin(key).place)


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
