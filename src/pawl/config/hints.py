"""What to say about a key that is not a setting, another tool's file, and a place still to be filled in."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from pawl.config.draft import Key, dotted
from pawl.config.locations import sections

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
    for part, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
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
