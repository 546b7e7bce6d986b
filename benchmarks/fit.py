"""Whether real jobs fit: a 4-bit base, long episodes, and the sizes that `auto` picks for a small GPU.

On CUDA the whole model runs under a cap on memory. Elsewhere two shallow ones do, and their peaks are extrapolated.
"""

import argparse
import random
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from benchmarks.random_model import write_random_model
from benchmarks.sides import DEVICE
from benchmarks.tensor_meter import TensorMeter, as_on_a_gpu
from pawl.config.schema import Config, ModelConfig, SftConfig
from pawl.model import loading
from pawl.model.lora import BASE, copy_adapter, fresh_adapter, linear_layers, tensors
from pawl.model.memory import MemoryEstimate
from pawl.model.policy import Policy
from pawl.sampling.engine import Engine
from pawl.sampling.sample import Sequence, Snapshot
from pawl.sampling.scheduler import Limits
from pawl.training.packing import Example
from pawl.training.step import Learner, token_budget
from pawl.types import Request, SamplingParams, Turn

ON_GPU = DEVICE.type == "cuda"
DEPTHS, PROMPT_TOKENS = (2, 3), 256


@dataclass(frozen=True)
class Job:
    layers: int
    episode_tokens: int
    gigabytes: int


JOBS = {"3b": Job(36, 1536, 16), "8b": Job(32, 4096, 24)}


def prose(count: int) -> tuple[int, ...]:
    return tuple(random.choices(range(1000), k=count))


def sample(policy: Policy, learner: Learner, job: Job) -> int:
    """The largest pass, which is full of prompts. Returns the bytes of the cache that it fills."""
    estimate, snapshot = policy.estimate, Snapshot(copy_adapter(learner.adapter, policy.device, policy.dtype), 0)
    engine = Engine(policy, Limits(estimate.max_batch_size, estimate.cache_tokens, estimate.token_budget), None)
    prompts = [prose(PROMPT_TOKENS) for _ in range(estimate.token_budget // PROMPT_TOKENS + 1)]
    engine.step([Sequence(Request(prompt, SamplingParams(job.episode_tokens), "", 0), snapshot) for prompt in prompts])
    return engine.scheduler.cache.nbytes


def train(policy: Policy, learner: Learner, job: Job) -> None:
    """A step on the fullest pack that the budget allows, with at least one whole episode."""
    prompt, budget = prose(PROMPT_TOKENS), policy.estimate.token_budget
    lengths = [job.episode_tokens - PROMPT_TOKENS]
    while (left := budget - PROMPT_TOKENS - sum(lengths)) > 1:
        lengths.append(min(left, lengths[0]))
    learner.step([Example((Turn(prompt, prose(n), (0.0,) * n, 0, "length"),), (1.0,)) for n in lengths], 1e-5)


def peaks(settings: ModelConfig, job: Job, estimate: MemoryEstimate) -> list[int]:
    """In bytes: for training, and for sampling without its cache. Each grows with the depth at a rate of its own."""
    model = loading.load_model(settings, DEVICE, torch.bfloat16)
    with ExitStack() as stack:
        policy = Policy(model) if ON_GPU else stack.enter_context(as_on_a_gpu(model))
        policy.estimate = estimate
        held = [*model.parameters(), *model.buffers()]
        held += [weight.quant_state.absmax for weight in held if getattr(weight, "quant_state", None)]
        meter = None if ON_GPU else stack.enter_context(TensorMeter())

        def peak_since_last() -> int:
            if meter:
                peak, meter.peak = meter.peak, 0
                return peak + sum(tensor.nbytes for tensor in held)
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            return peak

        learner = Learner(
            policy, fresh_adapter(linear_layers(model), 16, 32, 0), BASE, Config(model=settings), SftConfig(data="-")
        )
        for tensor in tensors(learner.adapter):  # as after a first step
            tensor.grad = torch.zeros_like(tensor)
        learner.optimizer.step(0.0)
        train(policy, learner, job)
        training = peak_since_last()
        cache = sample(policy, learner, job)
        return [training, peak_since_last() - cache]


def row(name: str, job: Job, folder: Path) -> str:
    def settings(layers: int) -> ModelConfig:
        return ModelConfig(name=str(folder), quantize="4bit", init_kwargs={"num_hidden_layers": layers})

    write_random_model(name, folder, layers=job.layers if ON_GPU else max(DEPTHS))
    meta_model, cap = loading.load_meta_model(settings(job.layers)), job.gigabytes * 10**9
    estimate = replace(MemoryEstimate.of(meta_model, DEVICE, torch.bfloat16), on_cpu=False, memory=cap)
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info()[1]))
        found = peaks(settings(job.layers), job, estimate)
    else:
        shallow, deeper = (peaks(settings(depth), job, estimate) for depth in DEPTHS)
        found = [b + (b - a) * (job.layers - DEPTHS[1]) for a, b in zip(shallow, deeper, strict=True)]

    packed = max(job.episode_tokens, token_budget(Config(model=settings(1)).train, estimate))
    size = sum(tensor.numel() for tensor in tensors(fresh_adapter(linear_layers(meta_model), 16, 32, 0)))
    checkpointing = estimate.needs_checkpointing(packed)
    excess = estimate.peak(size, 0, packed, checkpointing) / found[0] - 1
    training, sampling = (f"{peak / 1e9:.1f} GB" for peak in found)
    title = f"{name}, {job.episode_tokens:,} tokens, {job.gigabytes} GB"
    return f"| {title} | {packed:,}{', checkpointed' * checkpointing} | {training} | {excess:+.0%} | {sampling} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    names = parser.parse_args().jobs
    print("Measured on the GPU." if ON_GPU else f"Extrapolated from {DEPTHS[0]} and {DEPTHS[1]} layers on a CPU.")
    print("| Job | Tokens in a pack | Training | Estimate | Sampling, less its cache |", "|---" * 5 + "|", sep="\n")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            print(row(name, JOBS[name], Path(folder)), flush=True)
