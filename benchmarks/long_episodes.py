"""How peak memory grows with an episode's length, in sampling and in training, on a CPU under Linux.

Each figure is from a process of its own: its peak resident size, less what it held just before.
"""

import argparse
import ctypes
import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from benchmarks.child import run_python
from benchmarks.random_model import SHAPES, write_random_model
from pawl.config.schema import Config, ModelConfig
from pawl.model import hardware, loading
from pawl.model.lora import BASE, fresh_adapter, linear_layers
from pawl.model.policy import Policy
from pawl.sampling.engine import Engine
from pawl.sampling.sample import Sequence, Snapshot
from pawl.sampling.scheduler import Limits
from pawl.training.packing import Example
from pawl.training.step import Learner
from pawl.types import Request, SamplingParams, Turn

EPISODES, DECODED_TOKENS = 8, 32


def prose(count: int) -> tuple[int, ...]:
    return tuple(random.choices(range(1000), k=count))


def sample(policy: Policy, adapter, tokens: int) -> int:
    """Episodes that share nothing, of which the last tokens are decoded. Returns the most tokens that were cached."""
    estimate, snapshot = policy.estimate, Snapshot(adapter, 0)
    engine = Engine(policy, Limits(estimate.max_batch_size, estimate.cache_tokens, estimate.token_budget), None)
    requests = [Request(prose(tokens - DECODED_TOKENS), SamplingParams(DECODED_TOKENS), "", 0) for _ in range(EPISODES)]
    sequences = [Sequence(request, snapshot) for request in requests]
    engine.step(sequences)
    cached = 0
    while not all(sequence.stop_reason for sequence in sequences):
        cached = max(cached, len(engine.scheduler.cache))
        engine.step([])
    return cached


def train(policy: Policy, adapter, tokens: int) -> int:
    """One step on one episode, without gradient checkpointing. Nothing is cached."""
    config = Config(model={"name": "-"}, train={"gradient_checkpointing": False}, sft={"data": "-"})
    learner = Learner(policy, adapter, BASE, config, config.sft)
    turn = Turn(prose(10), prose(tokens - 10), (0.0,) * (tokens - 10), 0, "length")
    learner.step([Example((turn,), (1.0,))], 1e-5)
    return 0


@contextmanager
def growth(found: dict) -> Iterator[None]:
    ctypes.CDLL(None).malloc_trim(0)  # memory that was freed but kept would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = psutil.Process().memory_info().rss
    yield
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    found["peak"] = 1024 * int(status["VmHWM"].split()[0]) - before


def measure(model: str, phase: str, tokens: int) -> dict:
    hardware.keep_freed_memory()
    device, found = torch.device("cpu"), {}
    policy = Policy(loading.load_model(ModelConfig(name=model), device, hardware.choose_dtype("auto", device)))
    run, adapter = {"sample": sample, "train": train}[phase], fresh_adapter(linear_layers(policy.model), 16, 32, 0)
    run(policy, adapter, 2 * DECODED_TOKENS)  # brings in the libraries' code
    with growth(found):
        found["cache"] = run(policy, adapter, tokens) * policy.estimate.cache_per_token
    return found


def row(model: str, tokens: int) -> str:
    def in_a_child(phase: str) -> dict:
        code = f"from benchmarks.long_episodes import *; print(json.dumps(measure{model, phase, tokens}))"
        return json.loads(run_python(["-c", code]).splitlines()[-1])

    sampling, training = in_a_child("sample"), in_a_child("train")["peak"]
    peak, cache = sampling["peak"], sampling["cache"]
    cells = [
        f"{cache / 1e6:,.0f} MB",
        f"{peak / cache:.2f}",
        f"{training / 1e6:,.0f} MB",
        f"{training / tokens / 1e3:.0f} kB",
    ]
    return f"| {tokens:,} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="shallow", help="a Hub name, a folder, or a shape for random weights")
    parser.add_argument("--tokens", nargs="+", type=int, default=[2000, 4000, 8000, 16000])
    options = parser.parse_args()
    print(
        "| Tokens an episode | Cache held | Sampling, times the cache | Training | For each token |",
        "|---" * 5 + "|",
        sep="\n",
    )
    with tempfile.TemporaryDirectory() as folder:
        if options.model in SHAPES:
            write_random_model(options.model, Path(folder))
        for tokens in options.tokens:
            print(row(folder if options.model in SHAPES else options.model, tokens), flush=True)
