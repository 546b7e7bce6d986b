"""Whether real jobs fit: a 4-bit base, groups of 8 long episodes, and the sizes that `auto` picks for a small GPU.

On CUDA the whole model runs under a cap on memory. Elsewhere two shallow ones do, and their peaks are extrapolated.
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import torch

from benchmarks.random_model import write_random_model
from benchmarks.sides import DEVICE
from benchmarks.tensor_meter import TensorMeter, as_on_a_gpu
from pawl.config.settings import Config, ModelConfig
from pawl.episode import Turn
from pawl.learn.learner import Learner, token_budget
from pawl.learn.packing import Example
from pawl.model import loading
from pawl.model.lora import BASE, copy_adapter, fresh_adapter, tensors
from pawl.model.policy import Policy
from pawl.model.sizing import Footprint
from pawl.model.targets import linear_layers
from pawl.sampling.engine import Engine, Limits
from pawl.sampling.sampler import Decoding, Request
from pawl.sampling.sequence import Sequence, Snapshot

ON_GPU = DEVICE.type == "cuda"
DEPTHS, EPISODES, PROMPT_TOKENS, LAST_TOKENS = (2, 3), 64, 256, 72


@dataclass(frozen=True)
class Job:
    layers: int
    episode_tokens: int
    gigabytes: int


JOBS = {"3b": Job(36, 1536, 16), "8b": Job(32, 4096, 24)}


def prose(count: int) -> tuple[int, ...]:
    return tuple(random.choices(range(1000), k=count))


def sample(policy: Policy, learner: Learner, job: Job) -> Iterator[None]:
    """The cache at its fullest: the last tokens of episodes that share nothing. Yields after prefill and decoding."""
    footprint, snapshot = policy.footprint, Snapshot(copy_adapter(learner.adapter, policy.device, policy.dtype), 0)
    engine = Engine(policy, Limits(footprint.max_batch_size, footprint.cache_tokens, footprint.token_budget), None)
    count = min(EPISODES, footprint.cache_tokens // job.episode_tokens)
    prompts = [prose(job.episode_tokens - LAST_TOKENS) for _ in range(count)]
    sequences = [Sequence(Request(prompt, Decoding(LAST_TOKENS), "", 0), snapshot) for prompt in prompts]
    engine.step(sequences)
    while not sequences[-1].sampled:
        engine.step([])
    yield
    engine.step([])
    yield


def train(policy: Policy, learner: Learner, job: Job) -> Iterator[None]:
    """A step on the fullest pack that the budget allows, with at least one whole episode."""
    prompt, budget = prose(PROMPT_TOKENS), policy.footprint.token_budget
    lengths = [job.episode_tokens - PROMPT_TOKENS]
    while (left := budget - PROMPT_TOKENS - sum(lengths)) > 1:
        lengths.append(min(left, lengths[0]))
    learner.imitate([Example((Turn(prompt, prose(n), (0.0,) * n, 0, "length"),), (1.0,)) for n in lengths], 1e-5)
    yield


def peaks(settings: ModelConfig, job: Job, footprint: Footprint) -> list[int]:
    """In bytes, for training, prefill and decoding. Each grows with the depth at a rate of its own."""
    policy = Policy(loading.load_model(settings, DEVICE, torch.bfloat16))
    policy.footprint = footprint
    held = [*policy.model.parameters(), *policy.model.buffers()]
    held += [weight.quant_state.absmax for weight in held if getattr(weight, "quant_state", None)]
    found = []
    with ExitStack() as stack:
        meter = None if ON_GPU else stack.enter_context(as_on_a_gpu()) or stack.enter_context(TensorMeter())
        learner = Learner(policy, fresh_adapter(linear_layers(policy.model), 16, 32, 0), BASE, Config(model=settings))
        for tensor in tensors(learner.adapter):  # as after a first step
            tensor.grad = torch.zeros_like(tensor)
        learner.optimizer.step(0.0)
        for _ in chain(train(policy, learner, job), sample(policy, learner, job)):
            if meter:
                found.append(meter.peak + sum(tensor.nbytes for tensor in held))
                meter.peak = 0
            else:
                found.append(torch.cuda.max_memory_allocated())
                torch.cuda.reset_peak_memory_stats()
    return found


def row(name: str, job: Job, folder: Path) -> str:
    def settings(layers: int) -> ModelConfig:
        return ModelConfig(name=str(folder), quantize="4bit", init_kwargs={"num_hidden_layers": layers})

    write_random_model(name, folder, layers=job.layers if ON_GPU else max(DEPTHS))
    skeleton, cap = loading.load_skeleton(settings(job.layers)), job.gigabytes * 10**9
    footprint = replace(Footprint.of(skeleton, DEVICE, torch.bfloat16), on_cpu=False, memory=cap)
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info()[1]))
        found = peaks(settings(job.layers), job, footprint)
    else:
        shallow, deeper = (peaks(settings(depth), job, footprint) for depth in DEPTHS)
        found = [b + (b - a) * (job.layers - DEPTHS[1]) for a, b in zip(shallow, deeper, strict=True)]

    packed = max(job.episode_tokens, token_budget(Config(model=settings(1)).train, footprint))
    size = sum(tensor.numel() for tensor in tensors(fresh_adapter(linear_layers(skeleton), 16, 32, 0)))
    cached, checkpointing = (
        min(EPISODES * job.episode_tokens, footprint.cache_tokens),
        footprint.needs_checkpointing(packed),
    )
    estimate = footprint.peak(size, cached, packed, checkpointing)
    sizes = f"{packed:,}{', checkpointed' * checkpointing} | {cached:,}"
    memory = " | ".join(f"{peak / 1e9:.1f} GB" for peak in found)
    title = f"{name}, {job.episode_tokens:,} tokens, {job.gigabytes} GB"
    return f"| {title} | {sizes} | {memory} | {estimate / max(found) - 1:+.0%} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    names = parser.parse_args().jobs
    print("Measured on the GPU." if ON_GPU else f"Extrapolated from {DEPTHS[0]} and {DEPTHS[1]} layers on a CPU.")
    print(
        "| Job | Tokens in a pack | Tokens cached | Training | Prefill | Decoding | Estimate |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            print(row(name, JOBS[name], Path(folder)), flush=True)
