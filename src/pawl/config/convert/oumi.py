"""Oumi's training configs. Oumi hands its keys to TRL or to verl, so they are given the names that they get there."""

from pawl.config.convert.mapping import Ledger
from pawl.config.convert.trl import DEFAULTS, carry_model, carry_training, named_reward, put_rewards
from pawl.config.messages import to_fill_in

_VERL_DEFAULTS = {
    **{"train_batch_size": 1024, "lr_scheduler_type": "constant_with_warmup", "weight_decay": 0.01},
    **{"vllm_mode": "colocate", "kl_loss_coef": 0.001, "seed": None},
}
_NAMES = {  # of two with one name, the later wins
    "data": {
        "train_batch_size": "train_batch_size",
        "max_prompt_length": "max_prompt_length",
        "max_response_length": "max_completion_length",
    },
    "actor_rollout_ref.actor": {
        "clip_ratio": "epsilon",
        "clip_ratio_low": "epsilon",
        "clip_ratio_high": "epsilon_high",
        "grad_clip": "max_grad_norm",
        "kl_loss_coef": "kl_loss_coef",
        "optim.lr": "learning_rate",
        "optim.weight_decay": "weight_decay",
        "optim.lr_warmup_steps": "warmup_steps",
        "optim.lr_warmup_steps_ratio": "warmup_ratio",
    },
    "actor_rollout_ref.rollout": {
        "n": "num_generations",
        "temperature": "temperature",
        "top_p": "top_p",
        "top_k": "top_k",
        "gpu_memory_utilization": "vllm_gpu_memory_utilization",
    },
    "actor_rollout_ref.model": {
        "enable_gradient_checkpointing": "gradient_checkpointing",
        "lora_rank": "lora_r",
        "lora_alpha": "lora_alpha",
        "target_modules": "lora_target_modules",
    },
    "algorithm": {"norm_adv_by_std_in_grpo": "scale_rewards"},
    "trainer": {
        "total_epochs": "num_train_epochs",
        "total_training_steps": "max_steps",
        "save_freq": "save_steps",
        "test_freq": "eval_steps",
        "max_actor_ckpt_to_keep": "save_total_limit",
        "experiment_name": "run_name",
    },
}
_LOSSES = {"token-mean": "dapo", "seq-mean-token-mean": "grpo", "seq-mean-token-sum-norm": "dr_grpo"}


def as_verl_reads(ledger: Ledger, block: str) -> None:
    """`block` is where verl's own keys are. They override Oumi's."""
    ledger.defaults |= _VERL_DEFAULTS
    for section, names in _NAMES.items():
        for path, name in names.items():
            ledger.call(name, f"{block}.{section}.{path}")
    actor = f"{block}.actor_rollout_ref.actor"
    if ledger.has(f"{block}.trainer.test_freq"):
        ledger.defaults["eval_strategy"] = "steps"
    if ledger.number(f"{block}.actor_rollout_ref.model.lora_rank"):
        ledger.defaults |= {"use_peft": True, "lora_alpha": 16, "lora_target_modules": "all-linear"}

    beta = ledger.number("kl_loss_coef") if ledger.is_on(f"{actor}.use_kl_loss") else 0
    _settle(ledger, "beta", beta, f"{actor}.use_kl_loss", "kl_loss_coef")
    if not ledger.is_on(f"{block}.algorithm.use_kl_in_reward"):
        ledger.leave("use_kl_in_reward is off, so verl ignores it.", f"{block}.algorithm.kl_ctrl", matters=False)
    if loss := _LOSSES.get(ledger.text(f"{actor}.loss_agg_mode")):
        _settle(ledger, "loss_type", loss, f"{actor}.loss_agg_mode")
    if ledger.text(f"{actor}.optim.warmup_style") == "cosine":
        _settle(ledger, "lr_scheduler_type", "cosine", f"{actor}.optim.warmup_style")
    if ledger.has(f"{actor}.ppo_epochs"):  # not through TRL's name, since verl's steps are batches already
        ledger.put("train.num_iterations", ledger.number(f"{actor}.ppo_epochs"), f"{actor}.ppo_epochs")

    drops, truncation = f"{block}.data.filter_overlong_prompts", f"{block}.data.truncation"
    cut = "error" if ledger.text(truncation) in ("", "error") else "truncate"
    ledger.put("sampling.long_prompts", "drop" if ledger.is_on(drops) else cut, drops, truncation)
    if ledger.text(truncation) in ("right", "middle"):
        ledger.leave("pawl cuts prompts from the left.", truncation)
    ledger.put("model.chat_template", "auto", "training.trainer_type")  # verl takes only conversations


def _settle(ledger: Ledger, name: str, value: object, *paths: str) -> None:
    """For a setting of `train` that verl spells in another way."""
    ledger.defaults[name] = value
    ledger.put(f"train.{name}", value, *paths)


_DEFAULTS = DEFAULTS | {
    **{"max_prompt_length": 512, "max_completion_length": 256, "temperature": 0.9, "repetition_penalty": 1.0},
    **{"vllm_mode": "server", "vllm_gpu_memory_utilization": 0.9, "learning_rate": 5e-5, "eval_steps": 500},
    **{"lora_r": 8, "lora_alpha": 8, "lora_dropout": 0.0},
}
_SAME_NAMES = {
    "model": "model_revision trust_remote_code chat_template_kwargs",
    "peft": "lora_r lora_alpha lora_dropout lora_target_modules",
    "training": (
        "use_peft output_dir run_name max_steps num_train_epochs learning_rate save_steps eval_strategy eval_steps "
        "logging_steps"
    ),
    "training.grpo": (
        "model_init_kwargs max_prompt_length max_completion_length num_generations temperature use_vllm "
        "vllm_gpu_memory_utilization"
    ),
}
_FOR_TRL_ALONE = {
    "training": (
        "per_device_train_batch_size gradient_accumulation_steps seed lr_scheduler_type warmup_ratio warmup_steps "
        "weight_decay max_grad_norm"
    ),
    "training.grpo": "repetition_penalty vllm_mode epsilon log_completions",
}
_OTHER_NAMES = {
    "model_name_or_path": "model.model_name",
    "dtype": "model.torch_dtype_str",
    "gradient_checkpointing": "training.enable_gradient_checkpointing",
}
_BUILT_IN_CODE = {
    *("openai/gsm8k", "hiyouga/geometry3k", "d1shs0ap/countdown", "oumi-ai/berrybench-v0.1.1"),
    *("oumi-ai/oumi-letter-count", "oumi-ai/oumi-letter-count-clean"),
}
"""Hub data sets whose rows Oumi's own classes turn into conversations."""


def from_oumi(ledger: Ledger) -> None:
    trainer = ledger.text("training.trainer_type").upper() or "TRL_GRPO"
    if trainer not in ("TRL_GRPO", "VERL_GRPO"):
        raise ledger.error("training.trainer_type", "must be TRL_GRPO or VERL_GRPO: only GRPO jobs can be converted.")
    is_verl, ledger.defaults = trainer == "VERL_GRPO", dict(_DEFAULTS)
    ledger.leave("pawl is the trainer.", "training.trainer_type", matters=False)
    for name, path in (_paths(_SAME_NAMES) | _OTHER_NAMES).items():
        ledger.call(name, path)
    if is_verl:
        ledger.leave("Oumi does not pass it to verl.", *_paths(_FOR_TRL_ALONE).values(), matters=False)
        as_verl_reads(ledger, "training.verl_config_overrides")
    else:
        passed = {name: f"training.trainer_kwargs.{name}" for name in ledger.mapping("training.trainer_kwargs")}
        for name, path in (_paths(_FOR_TRL_ALONE) | passed).items():
            ledger.call(name, path)
        if ledger.mapping("training").get("max_grad_norm", 1) is None:
            ledger.defaults["max_grad_norm"] = 0
    carry_model(ledger, ("model.model_kwargs", "model_init_kwargs"))
    carry_training(ledger)
    _model(ledger)
    _data(ledger)
    for tracker in ("wandb", "tensorboard"):
        name = f"training.enable_{tracker}"
        if ledger.has(name):
            ledger.put("run.report_to", ledger.written.get("run.report_to", []) + [tracker] * ledger.is_on(name), name)
    ledger.leave("pawl counts this in steps. Set run.save_steps.", "training.save_epoch", matters=False)
    rewards = [
        named_reward(str(name), "as file.py:function") for name in ledger.items("training.reward_functions") if name
    ]
    put_rewards(ledger, rewards, "training.reward_functions")


def _paths(names: dict[str, str]) -> dict[str, str]:
    return {name: f"{section}.{name}" for section, line in names.items() for name in line.split()}


def _model(ledger: Ledger) -> None:
    if ledger.has("model.adapter_model"):
        ledger.put("model.adapter", ledger.text("model.adapter_model"), "model.adapter_model")
    is_own = ledger.text("model.chat_template") == "auto"
    fix = "pawl has no templates by name. Name Oumi's Jinja file in model.chat_template."
    ledger.leave("pawl does this anyway." if is_own else fix, "model.chat_template", matters=not is_own)
    mixed = "training.mixed_precision_dtype"
    if ledger.text(mixed).lower() in ("bf16", "fp16"):
        ledger.put("model.dtype", "bfloat16" if ledger.text(mixed).lower() == "bf16" else "float16", mixed)
    else:
        ledger.leave("It is off.", mixed, matters=False)
    if ledger.is_on("use_peft") and ledger.is_on("peft.q_lora"):
        ledger.put("model.quantize", f"{ledger.number('peft.q_lora_bits') or 4}bit", "peft.q_lora", "peft.q_lora_bits")
    else:
        ledger.leave("It is off.", "peft.q_lora", "peft.q_lora_bits", matters=False)


def _data(ledger: Ledger) -> None:
    train, held_out = "data.train.datasets.0", "data.validation.datasets.0"
    ledger.leave("Oumi does not read it in training.", "data.test", matters=False)
    if len(ledger.items("data.train.datasets")) > 1:
        ledger.leave("pawl reads one source.", "data.train")
        ledger.put("data.train", to_fill_in("the data sets of the mixture, joined into one file"))
    else:
        name = ledger.text(f"{train}.dataset_name")
        lacking = f"Oumi builds the prompts of {name} in code. Give a file of prompts, or a Hub name and data.prompt"
        rows = _source(ledger, train) or to_fill_in(lacking if name else "a file of prompts, or hf://owner/name")
        ledger.put("data.train", rows, f"{train}.dataset_name", f"{train}.dataset_path")
        for part in ("subset", "split"):
            if ledger.has(f"{train}.{part}"):
                ledger.put(f"data.{part}", ledger.text(f"{train}.{part}"), f"{train}.{part}")
        if name in _BUILT_IN_CODE:
            ledger.put("model.chat_template", "auto", f"{train}.dataset_name")
        elif ledger.has(f"{train}.dataset_path") and name:
            ledger.notes.append(f"The file is read as it is, without Oumi's class {name}. See data.prompt.")

    source = _source(ledger, held_out) if len(ledger.items("data.validation.datasets")) == 1 else None
    if source and ledger.text(f"{held_out}.subset") == ledger.text(f"{train}.subset"):
        ledger.put("data.eval", source, *(f"{held_out}.{part}" for part in ("dataset_name", "dataset_path", "subset")))
        ledger.put("data.eval_split", ledger.text(f"{held_out}.split") or "train", f"{held_out}.split")
    else:
        ledger.leave("Name these rows in data.eval. Until then, a part of data.train is held out.", "data.validation")


def _source(ledger: Ledger, entry: str) -> str | None:
    name = ledger.text(f"{entry}.dataset_name")
    is_plain = "/" in name and name not in _BUILT_IN_CODE
    return ledger.text(f"{entry}.dataset_path") or (f"hf://{name}" if is_plain else None)
