"""From keys under TRL's names to `sampling`, `train` and `run`. Oumi's and verl's keys are given these names first."""

import math
from typing import get_args

from pawl.config.convert.ledger import Ledger
from pawl.config.settings import LossType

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
    if ledger.has("top_k"):  # older versions turn it off with -1
        ledger.put("sampling.top_k", max(ledger.number("top_k"), 0), "top_k")
    for name in ("min_new_tokens", "min_tokens"):
        _number(ledger, "sampling.min_completion_length", f"generation_kwargs.{name}")
    for setting in ("train.mask_truncated_completions", "train.gradient_checkpointing", "run.log_completions"):
        if ledger.has(name := setting.partition(".")[2]):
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
    if (mode := ledger.text("vllm_mode")) not in ("server", "colocate"):
        raise ledger.error("vllm_mode", "must be server or colocate.")
    ledger.put("sampling.engine", f"vllm-{mode}", "use_vllm", "vllm_mode")
    if mode == "colocate":
        return _number(ledger, "sampling.gpu_memory_utilization", "vllm_gpu_memory_utilization")
    if (host := ledger.text("vllm_server_host")) in ("", "0.0.0.0"):
        host = "127.0.0.1"
    url = ledger.text("vllm_server_base_url") or f"http://{host}:{ledger.number('vllm_server_port') or 8000}"
    ledger.put("sampling.urls", [url], *server)
    return ledger.notes.append("The server must be `vllm serve` with run-time LoRA, and not `trl vllm-serve`.")


def _batch(ledger: Ledger) -> None:
    if ledger.get("train_batch_size") is not None:  # verl counts prompts
        return _number(ledger, "train.prompts_per_step", "train_batch_size")
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_generations")
    for name in names:
        if not isinstance(count := ledger.number(name), int) or count < 1:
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
