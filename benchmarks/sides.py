"""One side of a benchmark on one workload. `measure` runs it in a process of its own."""

import json
import logging
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from statistics import fmean
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from benchmarks import limit
from benchmarks.child import run_python
from benchmarks.evaluation import evaluate_plainly, evaluate_with_pawl
from benchmarks.lengths import answer_lengths, ending_in_generate, ending_in_pawl, ending_in_vllm
from benchmarks.workloads import ALPHA, LEARNING_RATE, RANK, Listener, Workload, never_ties, rows
from pawl.model import hardware

DEVICE = hardware.choose_device("auto")
_RESULT_MARK = "\nresult: "  # libraries print too, also while the process exits


@dataclass(frozen=True)
class Trial:
    side: str
    """`pawl`, `plain`, `trl`, or `trl-vllm` for TRL with a colocated vLLM."""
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
    kernels: str | None = None
    """Those that pawl ran, as its `run.json` has them."""

    def least_seconds(self, machine: limit.Machine) -> list[float]:
        return [fmean(phase) for phase in zip(*(limit.least_seconds(step, machine) for step in self.work), strict=True)]

    def shares_of(self, machine: limit.Machine) -> list[float]:
        """How near each phase came to the limit. An evaluation has only the first."""
        return [least / taken for least, taken in zip(self.least_seconds(machine), self.phases, strict=False)]


def measure(trial: Trial, seconds: float | None = None) -> Result:
    """Raises `child.Failed`, also if it takes over `seconds`."""
    output = run_python(["-m", "benchmarks.sides"], json.dumps(asdict(trial)), seconds)
    return Result(**json.loads(output.rpartition(_RESULT_MARK)[2].splitlines()[0]))


def with_pawl(trial, data, tick):
    """`pawl.train` as a user calls it, logs and all. Returns what only this side has to report."""
    import pawl
    from pawl.config.schema import ModelConfig
    from pawl.model.loading import load_meta_model
    from pawl.training.step import Learner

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
        "model": {"name": workload.model, "dtype": trial.dtype, "quantize": workload.quantize},
        "data": {"eval_size": 0},
        "lora": {"r": RANK, "alpha": ALPHA},
        "sampling": {
            "num_generations": workload.group_size,
            "max_generations": workload.group_size,  # every side samples as many answers
            "max_completion_length": workload.length_limit or workload.answer_tokens,
            "min_completion_length": workload.shortest_answer or workload.answer_tokens * workload.is_forced,
        },
        "train": {"max_steps": trial.steps, "prompts_per_step": workload.prompts_per_step},
        "gate": {"enabled": False},
    }
    if workload.turns > 1:
        config["env"] = {"use": "benchmarks.workloads:Listener", "max_turns": workload.turns}
    overrides = f"train.learning_rate={LEARNING_RATE}", "train.audit=false", "run.merge=false", "run.save_steps=0"
    with tempfile.TemporaryDirectory() as folder, patch.object(Learner, "step", noted_step), ending_in_pawl(workload):
        trained = pawl.train(config, *overrides, f"run.dir={folder}", rewards=[never_ties], rows=data)
        manifest = json.loads((trained.run_dir / "run.json").read_text())
    meta_model = load_meta_model(ModelConfig(name=workload.model))
    return {
        "phases": [fmean(line[key] for line in lines[1:]) for key in ("sample_seconds", "train_seconds")],
        "work": [
            limit.work(meta_model, getattr(torch, trial.dtype), episodes, workload.quantize) for episodes in batches[1:]
        ],
        "estimate": pawl.check(config, *overrides, rewards=[never_ties], rows=data).memory_gb,
        "kernels": manifest.get("hardware", {}).get("kernels"),
    }


def with_trl(trial, data, tick):
    """`GRPOTrainer` at its best: no gradient checkpointing, and the whole batch sampled at once."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    workload, sampled = trial.workload, []
    sampling = {"generation_kwargs": {"min_new_tokens": workload.answer_tokens * workload.is_forced}}
    if trial.side == "trl-vllm":
        sampling = {
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_gpu_memory_utilization": 0.5,
            "vllm_enable_sleep_mode": DEVICE.type == "cuda",
            "vllm_max_model_length": workload.prompt_tokens + workload.answer_tokens,
        }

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
            model_init_kwargs=_loading_options(trial),
            bf16=trial.dtype == "bfloat16",
            fp16=trial.dtype == "float16",
            use_cpu=DEVICE.type == "cpu",
            gradient_checkpointing=False,
            per_device_train_batch_size=trial.micro_batch,
            gradient_accumulation_steps=workload.answers // trial.micro_batch,
            num_generations=workload.group_size,
            max_completion_length=workload.answer_tokens,
            temperature=1.0,
            beta=0.0,
            learning_rate=LEARNING_RATE,
            max_steps=trial.steps,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **sampling,
        )
        options = {
            "peft_config": _lora(),
            "callbacks": [Ticker()],
            "rollout_func": rollout if workload.turns > 1 else None,
        }
        trainer = GRPOTrainer(workload.model, reward, settings, Dataset.from_list(data), **options)
        if trial.side == "trl-vllm":
            vllm = trainer.vllm_generation.llm
            vllm.generate = ending_in_vllm(vllm.generate, workload)
        elif workload.shortest_answer:
            end_token = trainer.processing_class.eos_token_id
            trainer.model.generate = ending_in_generate(trainer.model.generate, workload, end_token)
        trainer.train()


def with_plain(trial, data, tick):
    """The same step from `transformers` and PEFT alone, for machines without TRL. The model ends no answer itself."""
    from peft import get_peft_model

    workload, size = trial.workload, trial.workload.prompts_per_step
    tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(workload.model, device_map=DEVICE, **_loading_options(trial))
    policy = get_peft_model(base, _lora())
    optimizer = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], LEARNING_RATE, fused=True)
    for step in range(trial.steps):
        prompts = [row["prompt"] for row in data[step * size : (step + 1) * size] for _ in range(workload.group_size)]
        batch = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        batch = batch.to(DEVICE)
        lengths = answer_lengths(workload, step)
        longest = max(lengths)  # `generate` computes every row until the last has ended
        tokens = policy.generate(**batch, do_sample=True, top_k=0, min_new_tokens=longest, max_new_tokens=longest)
        masks = torch.nn.functional.pad(batch["attention_mask"], (0, longest), value=1)

        rewards = torch.tensor(never_ties(tokens), device=DEVICE).view(size, -1)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)).flatten()
        is_answer = torch.arange(longest, device=DEVICE) < torch.tensor(lengths, device=DEVICE)[:, None]
        weights = is_answer * advantages[:, None] / sum(lengths)
        for first in range(0, len(tokens), trial.micro_batch):
            part = slice(first, first + trial.micro_batch)
            length = max(lengths[part])
            end = batch["input_ids"].shape[1] + length
            (_surprise(policy, tokens[part, :end], masks[part, :end], length) * weights[part, :length]).sum().backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick(int(is_answer.sum()))


def _surprise(policy, ids, mask, length):
    """Of the last `length` tokens in each row."""
    logits = policy(input_ids=ids, attention_mask=mask, logits_to_keep=length + 1, use_cache=False).logits
    flat = logits[:, :-1].flatten(0, 1).float()
    return torch.nn.functional.cross_entropy(flat, ids[:, -length:].flatten(), reduction="none").view(-1, length)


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


def _loading_options(trial) -> dict:
    dtype, bits = getattr(torch, trial.dtype), trial.workload.quantize
    if not bits:
        return {"dtype": dtype}
    scheme = BitsAndBytesConfig(
        load_in_4bit=bits == "4bit",
        load_in_8bit=bits == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
    )
    return {"dtype": dtype, "quantization_config": scheme}


def _lora():
    from peft import LoraConfig

    return LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")


def run(trial: Trial) -> Result:
    workload = trial.workload
    if workload.memory_cap and DEVICE.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, workload.memory_cap / torch.cuda.mem_get_info()[1]))
    if trial.side != "pawl" and DEVICE.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, and so for each token decoded
    data = trial.rows or rows(workload, trial.steps, AutoTokenizer.from_pretrained(workload.model))
    result = _evaluate(trial, data) if workload.is_evaluation else _train(trial, data)
    wanted = sum(answer_lengths(workload, step=1))
    if workload.shortest_answer and result.answer_tokens != wanted:
        raise RuntimeError(f"{trial.side} sampled {result.answer_tokens:,.0f} tokens, and was to sample {wanted:,}.")
    return result


def _evaluate(trial: Trial, data: list[dict]) -> Result:
    data = data[: trial.workload.answers]
    if trial.side == "pawl":
        found = evaluate_with_pawl(trial.workload, trial.dtype, data)
    else:
        found = evaluate_plainly(trial.workload, trial.dtype, data, trial.micro_batch, DEVICE)
    return Result(gigabytes=hardware.peak_memory(DEVICE) / 1e9, **found)


def _train(trial: Trial, data: list[dict]) -> Result:
    ticks = []

    def tick(tokens):
        if DEVICE.type != "cpu":
            torch.accelerator.synchronize()
        ticks.append((time.perf_counter(), tokens, hardware.peak_memory(DEVICE)))

    side = {"pawl": with_pawl, "trl": with_trl, "trl-vllm": with_trl, "plain": with_plain}[trial.side]
    extra = side(trial, data, tick)
    ends, tokens, peaks = zip(*ticks, strict=True)
    return Result(fmean(b - a for a, b in pairwise(ends)), peaks[-1] / 1e9, fmean(tokens[1:]), **extra or {})


if __name__ == "__main__":
    hardware.keep_freed_memory()  # every side gets the allocator settings that pawl gives itself
    given = json.load(sys.stdin)
    result = run(Trial(**given | {"workload": Workload(**given["workload"])}))
    print(_RESULT_MARK + json.dumps(asdict(result)), flush=True)
