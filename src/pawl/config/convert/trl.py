"""TRL's flat recipes, with the keys of older versions and of open-r1."""

import os
import re
from pathlib import Path
from typing import Any

from pawl.config.convert.ledger import Ledger
from pawl.config.convert.model import carry_model
from pawl.config.convert.training import carry_training
from pawl.config.hints import to_fill_in

DEFAULTS: dict[str, Any] = {
    **{"num_generations": 8, "max_completion_length": 512, "temperature": 1.0},
    **{"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "num_train_epochs": 3, "seed": 42},
    **{"learning_rate": 1e-6, "lr_scheduler_type": "linear", "weight_decay": 0.0, "max_grad_norm": 1.0},
    **{"loss_type": "dapo", "scale_rewards": "group", "epsilon": 0.2, "beta": 0.0},
    **{"vllm_mode": "colocate", "vllm_gpu_memory_utilization": 0.3},
    **{"save_strategy": "steps", "save_steps": 500, "eval_strategy": "no", "logging_steps": 10},
    **{"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05},
}
"""Of TRL 1.20. A test holds them to the installed version's."""

_OLD_NAMES = {
    "torch_dtype": "dtype",
    "evaluation_strategy": "eval_strategy",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "dataset_config_name": "dataset_config",
}
_SIGNS_OF_AGE = (*_OLD_NAMES, "max_prompt_length", "warmup_ratio", "overwrite_output_dir", "vllm_device")
_IN_TRL = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_SIMILAR = {"accuracy": "math", "gsm8k": "number", "code": "python_tests", "format": "regex", "length": "length"}
# What Jinja would read as its own, and what pawl would take for a misspelt `{{ column }}`.
_ACTIVE_BRACE = re.compile(r"\{(?=[{%#]|\s*\w+\s*\})")


def from_trl(ledger: Ledger) -> None:
    ledger.defaults = dict(DEFAULTS)
    if any(map(ledger.has, _SIGNS_OF_AGE)):
        ledger.notes.append(
            "The file was written for an older TRL, and the defaults here are those of TRL 1.20. Early versions had "
            "others: beta 0.04, temperature 0.9 and loss_type grpo."
        )
    for old, name in _OLD_NAMES.items():
        ledger.call(name, old)
    ledger.call("gradient_checkpointing", "activation_checkpointing")
    if any(ledger.has(f"vllm_server_{part}") for part in ("base_url", "host", "port")):
        ledger.defaults["vllm_mode"] = "server"  # as it was, when there was no other mode
    carry_model(ledger)
    carry_training(ledger)
    _data(ledger)
    _prompts(ledger)
    _rewards(ledger)


def named_reward(name: str, hint: str = "as file.py:function") -> dict[str, Any]:
    similar = f"; the built-in `{_SIMILAR[name]}` is similar" if name in _SIMILAR else ""
    return {"use": to_fill_in(f"the reward {name}, {hint}{similar}"), "name": name}


def put_rewards(ledger: Ledger, rewards: list[dict[str, Any]], *names: str) -> None:
    rewards = rewards or [{"use": to_fill_in("a built-in reward or file.py:function")}]
    taken = [reward.get("name") for reward in rewards]
    for reward in rewards:
        if taken.count(reward.get("name")) > 1:
            reward.pop("name", None)
    if weights := ledger.items("reward_weights"):
        if len(weights) != len(rewards) and any(map(ledger.has, names)):
            raise ledger.error("reward_weights", f"has {len(weights)} weights for {len(rewards)} rewards.")
        rewards *= len(weights) // len(rewards)  # the functions may be in a script, and only their weights here
        rewards = [reward | {"weight": weight} for reward, weight in zip(rewards, weights, strict=True)]
    ledger.put("rewards", rewards, *names, "reward_weights")


def _data(ledger: Ledger) -> None:
    if len(ledger.items("datasets")) > 1:
        ledger.leave("pawl reads one source.", "datasets")
        return ledger.put("data.train", to_fill_in("the data sets of the mixture, joined into one file"))
    for name, part in (("dataset_name", "path"), ("dataset_config", "name"), ("dataset_train_split", "split")):
        ledger.call(name, f"datasets.0.{part}")
    name, files = ledger.text("dataset_name"), ledger.items("datasets.0.data_files")
    if name in ("json", "csv", "parquet", "text") and len(files) == 1 and isinstance(files[0], str):
        return ledger.put("data.train", files[0], "dataset_name", "datasets.0.data_files")
    if not name or files or ledger.has("datasets.0.data_dir"):
        ledger.leave("pawl reads one file, or a whole split.", "datasets", "dataset_name")
        return ledger.put("data.train", to_fill_in("a file of prompts, or hf://owner/name"))
    source = name if Path(name).suffix in (".jsonl", ".json", ".csv", ".parquet") else f"hf://{name}"
    ledger.put("data.train", source, "dataset_name")
    for setting, name in (("data.subset", "dataset_config"), ("data.split", "dataset_train_split")):
        if ledger.has(name):
            ledger.put(setting, ledger.text(name), name)
    if ledger.text("eval_strategy").lower() in ("no", "false") or not source.startswith("hf://"):
        return ledger.leave("eval_strategy is off, so it is not read.", "dataset_test_split", matters=False)
    ledger.put("data.eval", source, "dataset_name")
    return ledger.put("data.eval_split", ledger.text("dataset_test_split") or "test", "dataset_test_split")


def _prompts(ledger: Ledger) -> None:
    """open-r1's script makes a conversation out of these two."""
    if ledger.has("system_prompt") or ledger.has("dataset_prompt_column"):
        column = re.sub(r"\W", "_", ledger.text("dataset_prompt_column") or "prompt")
        ledger.put("model.chat_template", "auto", "dataset_prompt_column", "system_prompt")
        ledger.put("data.prompt", [{"role": "user", "content": f"{{{{ {column} }}}}"}], "dataset_prompt_column")
    if ledger.has("system_prompt"):
        ledger.put("data.system", _ACTIVE_BRACE.sub("{{ '{' }}", ledger.text("system_prompt")), "system_prompt")
    ledger.leave("Save it as a Jinja file, and name that in model.chat_template.", "chat_template")


def _rewards(ledger: Ledger) -> None:
    rewards = []
    if ledger.has("reward_model_name_or_path"):
        rewards.append(named_reward(ledger.text("reward_model_name_or_path"), "as a function that calls that model"))
    for name in map(str, ledger.items("reward_funcs")):
        module, _, function = name.rpartition(".")
        if name in _IN_TRL:
            rewards.append({"use": f"trl.rewards:{name}"})
        elif re.fullmatch(r"\w+(\.\w+)+", name):  # TRL looks in the current folder first
            file = f"{module.replace('.', '/')}.py"
            rewards.append({"use": f"{file if os.path.isfile(file) else module}:{function}"})  # noqa: PTH113
        else:
            rewards.append(named_reward(name))
    put_rewards(ledger, rewards, "reward_funcs", "reward_model_name_or_path")
