"""Why a key of TRL, Oumi or verl has no counterpart."""

from fnmatch import fnmatchcase
from typing import Any

from pawl.config.convert.ledger import Ledger, Left
from pawl.config.draft import Key

# Each reason has the names that it is given for, at any depth. The first that fits wins.
_NOT_NEEDED = {
    "pawl chooses its own kernels.": (
        "attn_implementation *liger* compile torch_compile* tf32 use_remove_padding cache_implementation use_cache "
        "use_transformers_* pad_to_multiple_of *empty*cache_steps gradient_checkpointing_kwargs "
        "activation_checkpointing_kwargs"
    ),
    "pawl packs tokens into passes by train.token_budget, which never changes the result.": (
        "*micro_batch_size* *_max_token_len_per_gpu use_dynamic_bsz per_device_eval_batch_size val_batch_size"
    ),
    "Start several processes with torchrun. For a base that does not fit, see train.shard_base.": (
        "fsdp* deepspeed ds3_* ddp_* *_offload n_gpus_per_node nnodes nccl_* accelerator_config local_rank device_map"
    ),
    "This tunes vLLM. Give it to `vllm serve`, and use sampling.engine: vllm-server.": (
        "tensor_model_parallel_size enforce_eager free_cache_engine enable_chunked_prefill max_num_* vllm_device "
        "vllm_dtype vllm_max_model_len* vllm_tensor_* vllm_enable_* vllm_model_impl vllm_group_port"
    ),
    "pawl reads all rows at the start.": "dataloader_* *_num_workers *_num_proc stream *streaming use_torchdata",
    "pawl always shuffles, by train.seed.": "shuffle shuffle_buffer_size data_seed seed",
    "Rewards always get every column.": "remove_unused_columns",
    "pawl logs every step in full, to metrics.jsonl and rollouts.jsonl.": (
        "log_* logging_* dep_log_level disable_tqdm include_*_metrics num_completions_to_print wandb_log_* "
        "telemetry profiler"
    ),
    "pawl never overwrites a run. Go on with one with --resume.": "overwrite_output_dir *resume_from_*",
    "pawl pushes once, at the end, and only what the gate lets through.": "hub_strategy hub_always_push",
    "Secrets and the environment are not written into a config. Set HF_TOKEN and the like yourself.": (
        "hub_token token env"
    ),
    "Set WANDB_PROJECT and its kin in the environment.": "wandb_* project project_name",
    "The gate scores held-out rows before and after training. For more often, see run.eval_steps.": (
        "do_eval do_train eval_on_start val_before_train"
    ),
    "The adapter is always written, and the merged model if the gate promotes it.": "save_final_model peft_save_mode",
    "The sampling lengths set the limit. Oumi ignores this for GRPO too.": "model_max_length",
}
_LACKING = {
    "pawl's optimiser is AdamW, with betas 0.9 and 0.999 and epsilon 1e-8.": "optim* adam_* sgd_*",
    "pawl's schedules take no options, and fall to 0.": "lr_scheduler_kwargs min_lr_ratio",
    "pawl samples afresh for each update, and makes one update of the whole batch.": (
        "generation_batch_size steps_per_generation ppo_mini_batch_size"
    ),
    "pawl's KL reference is the starting model, and its penalty is in the loss (train.beta).": (
        "sync_ref_model ref_model_* use_kl_in_reward kl_* use_bias_correction_kl"
    ),
    "pawl's loss has no entropy terms.": "*entropy*",
    "pawl always weights each token by the trainer's probability over the sampler's, capped at 3.": "vllm_importance_*",
    "pawl trains plain LoRA on the decoder's linear layers.": "use_dora use_rslora lora_* freeze_layers",
    "pawl's 4-bit base is NF4, without nested quantisation.": "bnb_* use_bnb_* llm_int8_*",
    "pawl trains on text only.": "image_key processor_* collator_*",
    "pawl uses the model's own tokenizer.": "tokenizer_*",
    "pawl does not run another tool's data set code.": "dataset_kwargs trust_remote_code",
    "pawl trains on all rows. Cut the data, or set train.max_steps.": "sample_count fraction",
    "Bind these in your own reward function.": "reward_function_kwargs",
    "Write this as an environment, under `env`.": "rollout_function multi_turn max_tool_calling_iterations",
    "pawl's trackers are wandb and tensorboard.": "enable_mlflow",
}
_AS_PAWL_DOES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("optim", "optimizer"), ("adamw", "adamw_torch", "adamw_torch_fused")),
    **dict.fromkeys(("use_dora", "use_rslora", "sync_ref_model", "use_kl_in_reward", "enable_mlflow"), (False,)),
    **dict.fromkeys(("entropy_coef", "entropy_coeff", "use_bnb_nested_quant"), (0,)),
    **dict.fromkeys(("shuffle_dataset", "disable_dropout", "use_bias_correction_kl", "top_entropy_quantile"), (1,)),
    "adam_beta1": (0.9,),
    "adam_beta2": (0.999,),
    "adam_epsilon": (1e-8,),
    "kl_loss_type": ("low_var_kl", "k3"),
    "lora_task_type": ("CAUSAL_LM",),
    "lora_bias": ("none",),
    "bnb_4bit_quant_type": ("nf4",),
    "multi_objective_aggregation": ("sum_then_normalize",),
}


def why_left(ledger: Ledger, key: Key) -> Left:
    if (value := ledger.source.get(key)) in (None, {}, []):
        return Left("It is empty.", matters=False)
    if value in _AS_PAWL_DOES.get(key[-1], ()):
        return Left("pawl does this anyway.", matters=False)
    if meant := ledger.meant(key):
        return Left(f"pawl has no such setting. Did you mean {meant}?")
    for part in reversed(key):
        for reasons in (_NOT_NEEDED, _LACKING):
            for reason, names in reasons.items():
                if any(fnmatchcase(str(part), name) for name in names.split()):
                    return Left(reason, matters=reasons is _LACKING)
    return Left("pawl has no such setting.")
