"""An evaluation, timed from its first request to its last answer: greedy, with no adapter and no warm-up."""

import time
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pawl
from benchmarks import limit
from benchmarks.lengths import answer_lengths, ending_in_pawl
from benchmarks.workloads import Workload, never_ties
from pawl.config.schema import ModelConfig
from pawl.model.loading import load_meta_model
from pawl.sampling.engine import BuiltinSampler


def evaluate_with_pawl(workload: Workload, dtype: str, data: list[dict]) -> dict:
    """`pawl.eval` as a user calls it."""
    sample, moments, turns = BuiltinSampler.sample, [], []

    async def timed_sample(sampler, request):
        moments.append(time.perf_counter())
        turn = await sample(sampler, request)
        moments.append(time.perf_counter())
        turns.append(turn)
        return turn

    config = {
        "model": {"name": workload.model, "dtype": dtype},
        "sampling": {"max_completion_length": workload.length_limit or workload.answer_tokens},
    }
    unused = [{"prompt": [{"role": "user", "content": "Hello"}]}]  # a job has to have training rows
    with patch.object(BuiltinSampler, "sample", timed_sample), ending_in_pawl(workload, first_step=1):
        pawl.eval(config, rewards=[never_ties], rows=unused, eval_rows=data)
    seconds = moments[-1] - moments[0]
    meta_model = load_meta_model(ModelConfig(name=workload.model))
    return {
        "seconds": seconds,
        "answer_tokens": sum(len(turn.sampled_ids) for turn in turns),
        "phases": [seconds],
        "work": [limit.work(meta_model, getattr(torch, dtype), [(turn,) for turn in turns])],
    }


def evaluate_plainly(workload: Workload, dtype: str, data: list[dict], batch_size: int, device: torch.device) -> dict:
    """`generate`, a batch at a time. A batch runs until its longest answer ends."""
    tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=getattr(torch, dtype), device_map=device)
    lengths, sampled = answer_lengths(workload, step=1), 0
    started = time.perf_counter()
    for first in range(0, len(data), batch_size):
        prompts = [row["prompt"] for row in data[first : first + batch_size]]
        wanted = lengths[first : first + batch_size]
        batch = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        longest = max(wanted)
        tokens = model.generate(**batch.to(device), do_sample=False, min_new_tokens=longest, max_new_tokens=longest)
        answers = tokens[:, batch["input_ids"].shape[1] :].tolist()
        sampled += sum(len(answer[:length]) for answer, length in zip(answers, wanted, strict=True))
    return {"seconds": time.perf_counter() - started, "answer_tokens": sampled}
