"""The keys of verl that an Oumi config overrides, under TRL's names."""

from pawl.config.convert.ledger import Ledger

_DEFAULTS = {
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
    ledger.defaults |= _DEFAULTS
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
