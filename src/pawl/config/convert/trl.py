"""From keys under TRL's names to pawl's: its flat recipes, and the keys of its older versions and of open-r1."""

import math
import os
import re
from pathlib import Path
from typing import Any, get_args

from pawl.config.convert.mapping import Ledger
from pawl.config.messages import to_fill_in
from pawl.config.schema import LossType
from pawl.config.section import may_be_credential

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


_DTYPES = {
    **dict.fromkeys(("float32", "f32", "fp32", "float"), "float32"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "f16", "fp16", "half"), "float16"),
}
_OWN_NAMES = {"torch_dtype": "dtype", "dtype": "dtype", "revision": "model_revision"}
_OWN_NAMES |= {name: name for name in ("trust_remote_code", "load_in_4bit", "load_in_8bit")}
_NOT_PASSED_ON = re.compile("attn_implementation|device_map|use_cache|disable_dropout|quantization_config")


def carry_model(ledger: Ledger, kwargs: tuple[str, ...] = ("model_init_kwargs",)) -> None:
    """`kwargs` name the mappings that the source hands to `from_pretrained`."""
    name = ledger.text("model_name_or_path") or to_fill_in("a Hub name or a model folder")
    ledger.put("model.name", name, "model_name_or_path")
    passed = {}
    for holder in kwargs:
        for option, value in ledger.mapping(holder).items():
            if option in _OWN_NAMES:
                ledger.call(_OWN_NAMES[option], f"{holder}.{option}")
            elif may_be_credential(str(option)):
                ledger.leave("Secrets are not written into a config. Set HF_TOKEN.", f"{holder}.{option}")
            elif not _NOT_PASSED_ON.fullmatch(str(option)):
                passed[option] = value
                ledger.put("model.init_kwargs", passed, f"{holder}.{option}")
    if ledger.has("trust_remote_code"):
        trust = {"trust_remote_code": ledger.is_on("trust_remote_code")}
        ledger.put("model.init_kwargs", passed | trust, "trust_remote_code")
    if ledger.has("model_revision"):
        ledger.put("model.revision", ledger.text("model_revision"), "model_revision")
    if ledger.has("chat_template_kwargs"):
        ledger.put("model.chat_template_kwargs", ledger.mapping("chat_template_kwargs"), "chat_template_kwargs")
    for bits in ("4bit", "8bit"):
        name = f"load_in_{bits}"
        if ledger.is_on(name):
            ledger.put("model.quantize", bits, name)
        else:
            ledger.leave("It is off.", name, matters=False)
    _dtype(ledger)
    _lora(ledger)


def _dtype(ledger: Ledger) -> None:
    """There the weights have one type and the arithmetic may have another. Here the frozen base has one for both."""
    names = ("dtype", "bf16", "fp16")
    written = ledger.text("dtype").removeprefix("torch.")
    stored = _DTYPES.get(written)
    mixed = "bfloat16" if ledger.is_on("bf16") else "float16" if ledger.is_on("fp16") else None
    if any(map(ledger.has, names)):
        unmixed = "float32" if ledger.has("bf16") and not written else "auto"
        ledger.put("model.dtype", mixed or stored or unmixed, *names)
    if not stored and written not in ("", "auto"):
        ledger.leave("pawl computes in float32, bfloat16 or float16.", "dtype")


def _lora(ledger: Ledger) -> None:
    names = ("lora_r", "lora_alpha", "lora_dropout")
    if not ledger.is_on("use_peft"):
        ledger.leave("pawl always trains a LoRA adapter.", "use_peft")
        ledger.leave("use_peft is off.", *names, "lora_target_modules", matters=False)
        ledger.notes.append(
            "The source trains every weight, and pawl trains a LoRA adapter, with its default `lora`. "
            "An adapter usually wants a learning rate about ten times as high."
        )
        return
    ledger.put("lora.r", ledger.number("lora_r"), "use_peft")
    for name in names:
        ledger.put(name.replace("_", ".", 1), ledger.number(name), name)
    targets = ledger.items("lora_target_modules")
    if targets == ["all-linear"]:
        ledger.put("lora.target_modules", "all-linear", "lora_target_modules")
    elif not targets:
        ledger.put("lora.target_modules", ["q_proj", "v_proj"])
        ledger.notes.append(
            "lora.target_modules is PEFT's default for Llama, Qwen and their kin. Most choose all-linear."
        )
    elif all(isinstance(target, str) and re.fullmatch(r"[\w.]+", target) for target in targets):
        ledger.put("lora.target_modules", targets, "lora_target_modules")
    else:
        ledger.leave("pawl takes layer names, and no patterns. All linear layers stand in.", "lora_target_modules")


_NUMBERS = {
    "sampling": ("num_generations", "max_prompt_length", "max_completion_length", "temperature", "top_p", "min_p"),
    "train": ("learning_rate", "weight_decay", "max_grad_norm", "epsilon", "epsilon_high", "beta", "num_iterations"),
}
_SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}


def carry_training(ledger: Ledger) -> None:
    for section, names in _NUMBERS.items():
        for name in names:
            _number(ledger, f"{section}.{name}", name)
    _number(ledger, "sampling.repetition_penalty", "repetition_penalty")
    _number(ledger, "train.seed", "seed")
    _number(ledger, "train.adam_beta1", "adam_beta1")
    if ledger.has("top_k"):  # older versions turn it off with -1
        ledger.put("sampling.top_k", max(ledger.number("top_k"), 0), "top_k")
    for name in ("min_new_tokens", "min_tokens"):
        _number(ledger, "sampling.min_completion_length", f"generation_kwargs.{name}")
    for setting in ("train.mask_truncated_completions", "train.gradient_checkpointing", "run.log_completions"):
        name = setting.partition(".")[2]
        if ledger.has(name):
            ledger.put(setting, ledger.is_on(name), name)
    for carry in (_engine, _batch, _length, _schedule, _loss, _intervals, _destinations):
        carry(ledger)


def _number(ledger: Ledger, setting: str, name: str) -> None:
    if ledger.get(name) is not None:
        ledger.put(setting, ledger.number(name), name)


def _steps(ledger: Ledger, name: str) -> int:
    """TRL counts each pass over a batch as a step. Below 1, a count is a share of the run."""
    count = ledger.number(name)
    count *= max(ledger.number("max_steps"), 0) if 0 < count < 1 else 1
    return max(math.ceil(count / max(ledger.number("num_iterations"), 1)), 0)


def _engine(ledger: Ledger) -> None:
    server = ("vllm_server_base_url", "vllm_server_host", "vllm_server_port")
    unused = ("vllm_mode", "vllm_gpu_memory_utilization", "vllm_server_timeout", *server)
    ledger.leave("The chosen engine does not use it.", *unused, matters=False)
    if not ledger.is_on("use_vllm"):
        return ledger.put("sampling.engine", "builtin", "use_vllm")
    mode = ledger.text("vllm_mode")
    if mode not in ("server", "colocate"):
        raise ledger.error("vllm_mode", "must be server or colocate.")
    ledger.put("sampling.engine", f"vllm-{mode}", "use_vllm", "vllm_mode")
    if mode == "colocate":
        return _number(ledger, "sampling.gpu_memory_utilization", "vllm_gpu_memory_utilization")
    host = ledger.text("vllm_server_host")
    if host in ("", "0.0.0.0"):
        host = "127.0.0.1"
    url = ledger.text("vllm_server_base_url") or f"http://{host}:{ledger.number('vllm_server_port') or 8000}"
    ledger.put("sampling.urls", [url], *server)
    return ledger.notes.append("The server must be `vllm serve` with run-time LoRA, and not `trl vllm-serve`.")


def _batch(ledger: Ledger) -> None:
    if ledger.get("train_batch_size") is not None:  # verl counts prompts
        return _number(ledger, "train.prompts_per_step", "train_batch_size")
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_generations")
    for name in names:
        count = ledger.number(name)
        if not isinstance(count, int) or count < 1:
            raise ledger.error(name, "must be a whole number above 0.")
    size, accumulation, group = (int(ledger.number(name)) for name in names)
    processes = group // math.gcd(size * accumulation, group)
    ledger.put("train.prompts_per_step", size * accumulation * processes // group, *names[:2])
    run = "one process" if processes == 1 else f"{processes} processes, the fewest that make whole groups"
    return ledger.notes.append(
        f"train.prompts_per_step is {size} x {accumulation} answers for each process, in groups of {group}, on {run}. "
        "If you ran more, raise it in proportion."
    )


def _length(ledger: Ledger) -> None:
    if ledger.number("max_steps") > 0:
        ledger.put("train.max_steps", _steps(ledger, "max_steps"), "max_steps")
        ledger.leave("max_steps overrides it.", "num_train_epochs", matters=False)
    else:
        ledger.put("train.num_train_epochs", ledger.number("num_train_epochs"), "num_train_epochs", "max_steps")
    if ledger.number("num_iterations") > 1 and not ledger.has("train_batch_size"):
        ledger.notes.append(
            "Counts of steps are divided by num_iterations: a step here is a batch, with all its passes."
        )


def _schedule(ledger: Ledger) -> None:
    kind = ledger.text("lr_scheduler_type").lower()
    nearest = _SCHEDULES.get(kind, "cosine" if "cosine" in kind else "linear")
    ledger.put("train.lr_scheduler_type", nearest, "lr_scheduler_type")
    if kind not in _SCHEDULES:
        ledger.leave(f"pawl has no such schedule. The nearest, {nearest}, stands in for it.", "lr_scheduler_type")
    warmups = ("warmup_steps", "warmup_ratio")
    if kind == "constant":
        ledger.leave("The `constant` schedule has no warm-up there.", *warmups, matters=False)
    elif ledger.number("warmup_steps") >= 1:
        ledger.put("train.warmup_steps", _steps(ledger, "warmup_steps"), *warmups)
    elif any(map(ledger.has, warmups)):
        ledger.put("train.warmup_ratio", max(0, *map(ledger.number, warmups)), *warmups)


def _loss(ledger: Ledger) -> None:
    kind, level = ledger.text("loss_type"), ledger.text("importance_sampling_level")
    nearest = "gspo" if level == "sequence" else kind if kind in get_args(LossType) else "dapo"
    ledger.put("train.loss_type", nearest, "loss_type", "importance_sampling_level")
    if level == "sequence" and kind != "grpo":
        ledger.notes.append(f"gspo gives each answer the same weight, as loss_type grpo does, and {kind} does not.")
    elif level != "sequence" and kind != nearest:
        ledger.leave("pawl has no such loss. dapo stands in for it.", "loss_type")
    if level not in ("", "token", "sequence"):
        ledger.leave("pawl's ratios are per token or per answer.", "importance_sampling_level")
    scale = ledger.text("scale_rewards")
    if scale not in ("group", "batch", "none"):
        scale = "group" if ledger.is_on("scale_rewards") else "none"
    ledger.put("train.scale_rewards", scale, "scale_rewards")


def _intervals(ledger: Ledger) -> None:
    for setting, strategy in (("save_steps", "save_strategy"), ("eval_steps", "eval_strategy")):
        kind = ledger.text(strategy).lower()
        name = "logging_steps" if setting == "eval_steps" and ledger.get(setting) is None else setting
        if kind in ("no", "false") or (kind == "steps" and ledger.number(name) <= 0):
            if ledger.has(strategy) or ledger.has(setting):
                ledger.put(f"run.{setting}", 0, strategy, setting)
        elif kind == "steps" and _steps(ledger, name):
            ledger.put(f"run.{setting}", _steps(ledger, name), strategy, name)
        else:
            ledger.leave(f"pawl counts this in steps. Set run.{setting}.", strategy, setting, matters=False)
    if ledger.has("logging_steps") and _steps(ledger, "logging_steps"):
        ledger.put("run.logging_steps", _steps(ledger, "logging_steps"), "logging_steps")
    if ledger.has("save_total_limit"):
        ledger.put("run.save_total_limit", ledger.number("save_total_limit") or None, "save_total_limit")


def _destinations(ledger: Ledger) -> None:
    for setting, name in (("run.name", "run_name"), ("run.dir", "output_dir")):
        if ledger.text(name):
            ledger.put(setting, ledger.text(name), name)
    if ledger.has("report_to"):
        named = [str(tracker) for tracker in ledger.items("report_to")]
        ledger.put("run.report_to", [name for name in named if name in ("wandb", "tensorboard")], "report_to")
        if set(named) - {"wandb", "tensorboard", "none"}:
            ledger.leave("pawl's trackers are wandb and tensorboard. Any other is left out.", "report_to")
    hub = ("push_to_hub", "hub_model_id", "hub_private_repo")
    if not ledger.is_on("push_to_hub"):
        ledger.leave("Nothing is pushed.", *hub, matters=False)
    elif "/" not in ledger.text("hub_model_id"):
        ledger.leave("pawl needs the repository's owner too. Set run.push_to_hub to owner/name.", *hub)
    else:
        ledger.put("run.push_to_hub", ledger.text("hub_model_id"), *hub[:2])
        if ledger.has("hub_private_repo"):
            ledger.put("run.hub_private", ledger.is_on("hub_private_repo"), "hub_private_repo")
