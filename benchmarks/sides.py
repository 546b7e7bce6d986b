"""One side of a benchmark on one workload. `measure` runs it in a process of its own."""

import json
import logging
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import limit
from benchmarks.workloads import ALPHA, LEARNING_RATE, RANK, Listener, Workload, never_ties, rows
from pawl.model import hardware

DEVICE = hardware.choose_device("auto")


@dataclass(frozen=True)
class Trial:
    side: str
    workload: Workload
    dtype: str
    steps: int
    """The first is a warm-up."""
    micro_batch: int = 0
    """The peer's."""
    rows: list[dict] | None = None
    """In place of the workload's prose."""


@dataclass(frozen=True)
class Result:
    """Means over the timed steps."""

    seconds: float
    gigabytes: float
    answer_tokens: float
    phases: list[float] = field(default_factory=list)
    """pawl's seconds of sampling, and of training."""
    work: list[dict] = field(default_factory=list)
    estimate: float = 0.0
    """`pawl check`'s, in gigabytes."""

    def least_seconds(self, machine: limit.Machine) -> list[float]:
        return [fmean(phase) for phase in zip(*(limit.least_seconds(step, machine) for step in self.work), strict=True)]


def measure(trial: Trial) -> Result:
    command, root = [sys.executable, "-m", "benchmarks.sides"], Path(__file__).parents[1]
    process = subprocess.run(command, input=json.dumps(asdict(trial)), capture_output=True, text=True, cwd=root)
    if process.returncode:
        sys.exit(f"{trial.side} failed on {trial.workload}:\n{process.stderr[-3000:]}")
    return Result(**json.loads(process.stdout.splitlines()[-1]))


def with_pawl(trial, data, tick):
    """`pawl.train` as a user calls it, logs and all. Returns what only this side has to report."""
    import pawl
    from pawl.config.settings import ModelConfig
    from pawl.learn.learner import Learner
    from pawl.model.loading import load_skeleton

    workload, lines, batches, step = trial.workload, [], [], Learner.step

    class Ticker(logging.Handler):
        def emit(self, record):
            if hasattr(record, "progress"):
                lines.append(line := record.progress.metrics)
                assert line["trained_tokens"] == line["completion_tokens"]
                tick(line["completion_tokens"])

    def noted_step(learner, examples, *arguments):
        batches.append([example.turns for example in examples])
        return step(learner, examples, *arguments)

    logging.basicConfig(level=logging.WARNING, handlers=[Ticker()])
    config = {
        "model": {"name": workload.model, "dtype": trial.dtype},
        "data": {"eval_size": 0},
        "lora": {"r": RANK, "alpha": ALPHA},
        "sampling": {
            "num_generations": workload.group_size,
            "max_completion_length": workload.answer_tokens,
            "min_completion_length": workload.answer_tokens * workload.is_forced,
        },
        "train": {"max_steps": trial.steps, "prompts_per_step": workload.prompts_per_step},
        "gate": {"enabled": False},
    }
    if workload.turns > 1:
        config["env"] = {"use": "benchmarks.workloads:Listener", "max_turns": workload.turns}
    overrides = f"train.learning_rate={LEARNING_RATE}", "train.audit=false", "run.merge=false", "run.save_steps=0"
    with tempfile.TemporaryDirectory() as folder, patch.object(Learner, "step", noted_step):
        pawl.train(config, *overrides, f"run.dir={folder}", rewards=[never_ties], rows=data)
    skeleton = load_skeleton(ModelConfig(name=workload.model))
    return {
        "phases": [fmean(line[key] for line in lines[1:]) for key in ("sample_seconds", "train_seconds")],
        "work": [limit.work(skeleton, getattr(torch, trial.dtype), episodes) for episodes in batches[1:]],
        "estimate": pawl.check(config, *overrides, rewards=[never_ties], rows=data).memory_gb,
    }


def with_trl(trial, data, tick):
    """`GRPOTrainer` at its best: no gradient checkpointing, and the whole batch sampled at once."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    workload, sampled = trial.workload, []

    class Ticker(TrainerCallback):
        def on_step_end(self, *_, **__):
            tick(sampled[-1])

    def reward(completion_ids, **_):
        if workload.turns == 1:
            sampled.append(sum(map(len, completion_ids)))
        return never_ties(completion_ids)

    def rollout(prompts, trainer):
        episodes = _converse(trainer.model, trainer.processing_class, prompts, workload)
        sampled.append(sum(map(sum, episodes["env_mask"])))
        return episodes

    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            model_init_kwargs={"dtype": getattr(torch, trial.dtype)},
            bf16=trial.dtype == "bfloat16",
            fp16=trial.dtype == "float16",
            use_cpu=DEVICE.type == "cpu",
            gradient_checkpointing=False,
            per_device_train_batch_size=trial.micro_batch,
            gradient_accumulation_steps=workload.answers // trial.micro_batch,
            num_generations=workload.group_size,
            max_completion_length=workload.answer_tokens,
            generation_kwargs={"min_new_tokens": workload.answer_tokens * workload.is_forced},
            temperature=1.0,
            beta=0.0,
            learning_rate=LEARNING_RATE,
            max_steps=trial.steps,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        options = {
            "peft_config": _lora(),
            "callbacks": [Ticker()],
            "rollout_func": rollout if workload.turns > 1 else None,
        }
        GRPOTrainer(workload.model, reward, settings, Dataset.from_list(data), **options).train()


def with_plain(trial, data, tick):
    """The same step from `transformers` and PEFT alone, for machines without TRL. Answers run to their full length."""
    from peft import get_peft_model

    workload = trial.workload
    tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(workload.model, dtype=getattr(torch, trial.dtype))
    policy = get_peft_model(base.to(DEVICE), _lora())
    optimizer = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], LEARNING_RATE, fused=True)
    size, length = workload.prompts_per_step, workload.answer_tokens
    for step in range(trial.steps):
        prompts = [row["prompt"] for row in data[step * size : (step + 1) * size] for _ in range(workload.group_size)]
        batch = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        batch = batch.to(DEVICE)
        tokens = policy.generate(**batch, do_sample=True, top_k=0, min_new_tokens=length, max_new_tokens=length)
        masks = torch.nn.functional.pad(batch["attention_mask"], (0, length), value=1)
        rewards = torch.tensor(never_ties(tokens), device=DEVICE).view(size, -1)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)).flatten()
        for ids, mask, advantage in zip(
            *(part.split(trial.micro_batch) for part in (tokens, masks, advantages)), strict=True
        ):
            logits = policy(input_ids=ids, attention_mask=mask, logits_to_keep=length + 1, use_cache=False).logits
            surprise = torch.nn.functional.cross_entropy(
                logits[:, :-1].flatten(0, 1).float(), ids[:, -length:].flatten(), reduction="none"
            )
            ((surprise.view(-1, length) * advantage[:, None]).sum() / (len(tokens) * length)).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick(len(tokens) * length)


def _converse(model, tokenizer, prompts, workload):
    """A `rollout_func` that works as TRL's own loop for tools does: each turn generates from the whole history."""

    def encode(messages):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    openings, length = [encode(prompt) for prompt in prompts], workload.answer_tokens
    said, masks, stub = [[] for _ in prompts], [[] for _ in prompts], [{"role": "assistant", "content": ""}]
    for turn in range(workload.turns):
        histories = {"input_ids": [opening + ids for opening, ids in zip(openings, said, strict=True)]}
        batch = tokenizer.pad(histories, padding_side="left", return_tensors="pt").to(DEVICE)
        lengths = {"min_new_tokens": length, "max_new_tokens": length}
        answers = model.generate(**batch, **lengths, do_sample=True, top_k=0, use_cache=True)[:, -length:].tolist()
        for prompt, opening, ids, mask, answer in zip(prompts, openings, said, masks, answers, strict=True):
            is_last = turn + 1 == workload.turns
            reply = [] if is_last else encode(prompt + stub + Listener().step(None)[0])[len(opening) :]
            ids += answer + reply
            mask += [1] * length + [0] * len(reply)
    return {"prompt_ids": openings, "completion_ids": said, "logprobs": None, "env_mask": masks}


def _lora():
    from peft import LoraConfig

    return LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")


def run(trial: Trial) -> Result:
    ticks = []

    def tick(tokens):
        if DEVICE.type != "cpu":
            torch.accelerator.synchronize()
        ticks.append((time.perf_counter(), tokens, hardware.peak_memory(DEVICE)))

    data = trial.rows or rows(trial.workload, trial.steps, AutoTokenizer.from_pretrained(trial.workload.model))
    extra = {"pawl": with_pawl, "trl": with_trl, "plain": with_plain}[trial.side](trial, data, tick)
    ends, tokens, peaks = zip(*ticks, strict=True)
    return Result(fmean(b - a for a, b in pairwise(ends)), peaks[-1] / 1e9, fmean(tokens[1:]), **extra or {})


if __name__ == "__main__":
    hardware.keep_freed_memory()  # every side gets the allocator settings that pawl gives itself
    given = json.load(sys.stdin)
    print("\n" + json.dumps(asdict(run(Trial(**given | {"workload": Workload(**given["workload"])})))))
