"""From pawl's settings to the keyword arguments of TRL's `GRPOConfig` and PEFT's `LoraConfig`."""

from typing import Any

from pawl.config.convert.mapping import Ledger
from pawl.config.schema import Config

_SAME_NAMES = {
    "model": "chat_template_kwargs",
    "sampling": "num_generations temperature top_p top_k min_p repetition_penalty",
    "train": (
        "num_train_epochs weight_decay max_grad_norm epsilon epsilon_high beta "
        "num_iterations mask_truncated_completions seed"
    ),
    "run": "save_total_limit log_completions report_to",
}
_LORA = {"r": "r", "alpha": "lora_alpha", "dropout": "lora_dropout", "target_modules": "target_modules"}
_ELSEWHERE = {
    "Pass it to GRPOTrainer as `model`.": ("model.name", "model.adapter"),
    "Pass the rows to GRPOTrainer, with the prompts filled in.": ("data",),
    "Pass functions to GRPOTrainer as `reward_funcs`. Only the weights are carried.": ("rewards",),
    "Pass a BitsAndBytesConfig to GRPOTrainer as `quantization_config`.": ("model.quantize",),
    "TRL sends text prompts as they are, and applies the tokenizer's template to messages.": ("model.chat_template",),
    "TRL does not cut prompts. Filter the rows first.": ("sampling.max_prompt_length", "sampling.long_prompts"),
    "Set eval_strategy and eval_steps once GRPOTrainer has an `eval_dataset`.": ("run.eval_steps",),
    "See TRL's load_best_model_at_end and EarlyStoppingCallback.": ("run.keep_best", "run.patience"),
    "TRL's groups are all of one size.": ("sampling.max_generations",),
    "TRL's learning rate is a number.": ("train.target_kl",),
    "Use SFTTrainer first.": ("sft",),
    "TRL has no gate.": ("gate",),
}


def to_trl(ledger: Ledger, config: Config) -> None:
    def put(name: str, value: Any, *settings: str) -> None:
        ledger.put(f"GRPOConfig.{name}", value, *settings)

    model, sampling, train, run = config.model, config.sampling, config.train, config.run
    for reason, settings in _ELSEWHERE.items():
        ledger.leave(reason, *settings)
    put("output_dir", str(run.dir), "run.dir")
    put("run_name", run.name, "run.name")
    loading = model.init_kwargs | {"dtype": model.dtype} | ({"revision": model.revision} if model.revision else {})
    put("model_init_kwargs", loading, "model.init_kwargs", "model.dtype", "model.revision")
    put("bf16", False)  # the base computes in its own type, as in pawl
    put("use_cpu", model.device == "cpu", "model.device")
    put("disable_dropout", not config.lora.dropout)  # it would turn off the adapter's too
    for section, names in _SAME_NAMES.items():
        for name in names.split():
            put(name, getattr(getattr(config, section), name), f"{section}.{name}")
    _fixed_choices(ledger, config)
    put("per_device_train_batch_size", sampling.num_generations, "sampling.num_generations")
    put("gradient_accumulation_steps", train.prompts_per_step, "train.prompts_per_step")
    ledger.notes.append("The batch is for one process. With more, divide gradient_accumulation_steps among them.")
    put("loss_type", "grpo" if train.loss_type == "gspo" else train.loss_type, "train.loss_type")
    put("importance_sampling_level", "sequence" if train.loss_type == "gspo" else "token", "train.loss_type")
    if train.gradient_checkpointing != "auto":
        put("gradient_checkpointing", train.gradient_checkpointing, "train.gradient_checkpointing")

    passes = train.num_iterations  # TRL counts each as a step
    put("max_steps", train.max_steps * passes if train.max_steps else -1, "train.max_steps")
    warmup = train.warmup_steps * passes or min(train.warmup_ratio, 0.999)  # below 1, it is a share
    put("warmup_steps", warmup, "train.warmup_steps", "train.warmup_ratio")
    is_flat = train.lr_scheduler_type == "constant"
    put("lr_scheduler_type", "constant_with_warmup" if is_flat else train.lr_scheduler_type, "train.lr_scheduler_type")
    put("save_strategy", "steps" if run.save_steps else "no", "run.save_steps")
    put("save_steps", run.save_steps * passes, "run.save_steps")
    put("logging_steps", run.logging_steps * passes, "run.logging_steps")
    if config.rewards:
        put("reward_weights", [reward.weight for reward in config.rewards])
        for index in range(len(config.rewards)):
            put("reward_weights", ledger.written["GRPOConfig.reward_weights"], f"rewards.{index}.weight")
    if run.push_to_hub:
        put("push_to_hub", True, "run.push_to_hub")
        put("hub_model_id", run.push_to_hub, "run.push_to_hub")
        put("hub_private_repo", run.hub_private, "run.hub_private")

    put("use_vllm", sampling.engine != "builtin", "sampling.engine")
    if sampling.min_completion_length:
        least = {"min_new_tokens" if sampling.engine == "builtin" else "min_tokens": sampling.min_completion_length}
        put("generation_kwargs", least, "sampling.min_completion_length")
    if sampling.engine != "builtin":
        _vllm(ledger, config)
    for setting, name in _LORA.items():
        ledger.put(f"LoraConfig.{name}", getattr(config.lora, setting), f"lora.{setting}")
    ledger.put("LoraConfig.task_type", "CAUSAL_LM")


def _fixed_choices(ledger: Ledger, config: Config) -> None:
    """For what pawl works out as it runs, and TRL has to be told."""
    sampling, train = config.sampling, config.train
    choices = (
        ("sampling.max_completion_length", sampling.max_completion_length, "auto", sampling.completion_limit),
        ("train.learning_rate", train.learning_rate, "auto", 2e-4),
        ("train.scale_rewards", train.scale_rewards, "mean", "group"),
    )
    for setting, value, pawls_own, stand_in in choices:
        name = setting.partition(".")[2]
        ledger.put(f"GRPOConfig.{name}", stand_in if value == pawls_own else value, setting)
        if value == pawls_own:
            ledger.notes.append(f"TRL has no `{name}: {value}`, so {stand_in} stands in for it.")
    if train.adam_beta1 is not None:
        ledger.put("GRPOConfig.adam_beta1", train.adam_beta1, "train.adam_beta1")


def _vllm(ledger: Ledger, config: Config) -> None:
    sampling = config.sampling
    ledger.put("GRPOConfig.vllm_mode", sampling.engine.removeprefix("vllm-"), "sampling.engine")
    if sampling.engine == "vllm-server":
        ledger.put("GRPOConfig.vllm_server_base_url", sampling.urls[0], "sampling.urls")
        ledger.notes.append("TRL takes one server, started as its documentation says.")
    elif sampling.gpu_memory_utilization == "auto":
        ledger.leave("TRL takes only a number.", "sampling.gpu_memory_utilization", matters=False)
        ledger.notes.append("TRL gives vLLM 0.3 of the GPU. If that is too little, set vllm_gpu_memory_utilization.")
    else:
        share = sampling.gpu_memory_utilization
        ledger.put("GRPOConfig.vllm_gpu_memory_utilization", share, "sampling.gpu_memory_utilization")
    ledger.put("GRPOConfig.vllm_importance_sampling_mode", "token_truncate")
    if sampling.repetition_penalty != 1 or (not sampling.top_k and (sampling.top_p < 1 or sampling.min_p)):
        ledger.put("GRPOConfig.vllm_importance_sampling_correction", False)
        ledger.notes.append("TRL cannot correct for vLLM's rounding with these sampling settings, so that is off.")
