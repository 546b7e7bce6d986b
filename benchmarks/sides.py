"""One side of the benchmark on one workload, in a process of its own. Prints its step times and peak memory as JSON."""

import json
import logging
import sys
import tempfile
import time
from itertools import pairwise

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from benchmarks.workloads import ALPHA, GROUP_SIZE, LEARNING_RATE, RANK, WORKLOADS, never_ties, rows
from pawl.model import hardware

DEVICE = hardware.choose_device("auto")
DTYPE = hardware.choose_dtype("auto", DEVICE)


def with_pawl(model, workload, data, steps, micro_batch, tick):
    """`pawl.train` as a user calls it, logs and all."""
    import pawl

    class Ticker(logging.Handler):
        def emit(self, record):
            if hasattr(record, "progress"):
                assert record.progress.metrics["trained_tokens"] == answers(workload) * workload.answer_tokens
                tick()

    logging.basicConfig(level=logging.WARNING, handlers=[Ticker()])
    lengths = dict.fromkeys(("min_completion_length", "max_completion_length"), workload.answer_tokens)
    config = {
        "model": {"name": model},
        "data": {"eval_size": 0},
        "lora": {"r": RANK, "alpha": ALPHA},
        "sampling": {"num_generations": GROUP_SIZE, **lengths},
        "train": {"max_steps": steps, "prompts_per_step": workload.prompts_per_step, "learning_rate": LEARNING_RATE},
        "gate": {"enabled": False},
    }
    with tempfile.TemporaryDirectory() as folder:
        pawl.train(config | {"run": {"dir": folder, "merge": False, "save_steps": 0}}, rewards=[never_ties], rows=data)


def with_trl(model, workload, data, steps, micro_batch, tick):
    """`GRPOTrainer` at its best: the fastest dtype, no gradient checkpointing, the whole batch sampled at once."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class Ticker(TrainerCallback):
        def on_step_end(self, *_, **__):
            tick()

    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            model_init_kwargs={"dtype": DTYPE},
            bf16=torch.bfloat16 == DTYPE,
            fp16=torch.float16 == DTYPE,
            use_cpu=DEVICE.type == "cpu",
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=answers(workload) // micro_batch,
            num_generations=GROUP_SIZE,
            max_completion_length=workload.answer_tokens,
            generation_kwargs={"min_new_tokens": workload.answer_tokens},
            temperature=1.0,
            beta=0.0,
            learning_rate=LEARNING_RATE,
            max_steps=steps,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        dataset = Dataset.from_list(data)
        GRPOTrainer(model, never_ties, settings, dataset, peft_config=lora_config(), callbacks=[Ticker()]).train()


def with_plain(model, workload, data, steps, micro_batch, tick):
    """The same step from `transformers` and PEFT alone, for machines without TRL."""
    from peft import get_peft_model

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    policy = get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=DTYPE).to(DEVICE), lora_config())
    optimizer = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], LEARNING_RATE, fused=True)
    size, length = workload.prompts_per_step, workload.answer_tokens
    for step in range(steps):
        prompts = [row["prompt"] for row in data[step * size : (step + 1) * size] for _ in range(GROUP_SIZE)]
        batch = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        batch = batch.to(DEVICE)
        tokens = policy.generate(**batch, do_sample=True, top_k=0, min_new_tokens=length, max_new_tokens=length)
        masks = torch.nn.functional.pad(batch["attention_mask"], (0, length), value=1)
        rewards = torch.tensor(never_ties(tokens), device=DEVICE).view(size, GROUP_SIZE)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)).flatten()
        for ids, mask, advantage in zip(
            *(part.split(micro_batch) for part in (tokens, masks, advantages)), strict=True
        ):
            logits = policy(input_ids=ids, attention_mask=mask, logits_to_keep=length + 1, use_cache=False).logits
            surprise = torch.nn.functional.cross_entropy(
                logits[:, :-1].flatten(0, 1).float(), ids[:, -length:].flatten(), reduction="none"
            )
            ((surprise.view(-1, length) * advantage[:, None]).sum() / (len(tokens) * length)).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick()


def lora_config():
    from peft import LoraConfig

    return LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")


def answers(workload) -> int:
    return workload.prompts_per_step * GROUP_SIZE


def main(side: str, model: str, name: str, timed_steps: str, micro_batch: str) -> None:
    hardware.keep_freed_memory()  # every side gets the allocator settings that pawl gives itself
    workload, steps, ends = WORKLOADS[name], int(timed_steps) + 1, []

    def tick():
        if DEVICE.type != "cpu":
            torch.accelerator.synchronize()
        ends.append(time.perf_counter())

    data = rows(workload, steps, AutoTokenizer.from_pretrained(model))
    {"pawl": with_pawl, "trl": with_trl, "plain": with_plain}[side](
        model, workload, data, steps, int(micro_batch), tick
    )
    seconds = [end - start for start, end in pairwise(ends)]  # which leaves out the first step, as a warm-up
    print("\n" + json.dumps({"seconds": seconds, "gigabytes": hardware.peak_memory(DEVICE) / 1e9}))


if __name__ == "__main__":
    main(*sys.argv[1:])
