"""The time of a decoding pass on a CPU, beside llama.cpp's in the same run.

pawl's pass includes the draw and a LoRA adapter, and llama.cpp's neither. Build llama.cpp for this machine
(GGML_NATIVE): a portable build can be several times slower.
"""

import argparse
import asyncio
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
from transformers import AutoConfig, AutoTokenizer

from benchmarks import llama_cpp
from benchmarks.workloads import ALPHA, MODEL, RANK, Workload, rows
from pawl.config.settings import ModelConfig, SamplingConfig
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.engines import builtin_sampler
from pawl.jobs.stage import load_policy
from pawl.model import hardware
from pawl.model.lora import Adapter, Lora, fresh_adapter
from pawl.model.targets import linear_layers
from pawl.sampling.sampler import Request
from pawl.threads import Worker, all_of

WORKLOAD = Workload(prompts_per_step=1, prompt_tokens=67, answer_tokens=160, group_size=16)
WEIGHTS = ("f32", "bf16", "f16")
FLASH_ATTENTION = ("on", "off")
_CPU, _SLOT = torch.device("cpu"), "policy"


class PawlSide:
    def __init__(self, workload: Workload, dtype: str) -> None:
        model = ModelConfig(name=workload.model, device="cpu", dtype=dtype)
        self._blueprint = Blueprint.of(model, SamplingConfig(max_completion_length=workload.answer_tokens))
        self._workload = workload
        messages = rows(workload, 1, AutoTokenizer.from_pretrained(workload.model))[0]["prompt"]
        self._prompt = self._blueprint.prompter.encode(messages)

    async def load(self, worker: Worker) -> None:
        """With a warm-up, which pays for whatever is compiled or packed on first use."""
        self._sampler = builtin_sampler(self._blueprint, await worker(load_policy, self._blueprint), worker)
        self._adapter = await worker(_trained_adapter, self._blueprint.skeleton)
        await self._seconds_for(min(16, self._workload.answer_tokens))

    async def seconds_a_pass(self) -> float:
        """The first token comes with the prompt, so the time of answers of one token is taken off."""
        length = self._workload.answer_tokens
        prompt_seconds = await self._seconds_for(1)
        return (await self._seconds_for(length) - prompt_seconds) / (length - 1)

    async def _seconds_for(self, length: int) -> float:
        await self._sampler.update(_SLOT, self._adapter)  # as before each step, so that no cached prompt is reused
        decoding = replace(self._blueprint.prompter.decoding, min_tokens=length, max_tokens=length)
        requests = [Request(self._prompt, decoding, _SLOT, seed, group=0) for seed in range(self._workload.answers)]
        started = time.perf_counter()
        turns = await all_of(self._sampler.sample(request) for request in requests)
        seconds = time.perf_counter() - started
        assert all(len(turn.sampled_ids) == length for turn in turns)
        return seconds


def _trained_adapter(skeleton) -> Adapter:
    """A fresh one is all zeros on one side, which an engine could skip."""
    generator = torch.Generator().manual_seed(0)
    adapter = {}
    for path, lora in fresh_adapter(linear_layers(skeleton), RANK, ALPHA, seed=0).items():
        adapter[path] = Lora(lora.down, 0.002 * torch.randn(lora.up.shape, generator=generator), lora.alpha)
    return adapter


async def race(workload: Workload, dtypes: list[str], program: Path, rounds: int) -> tuple[dict, dict]:
    """Seconds a pass in each round: pawl's by dtype, and llama.cpp's by weights and flash attention."""
    ours, theirs = defaultdict(list), defaultdict(list)
    sides = {dtype: PawlSide(workload, dtype) for dtype in dtypes}
    with Worker() as worker, tempfile.TemporaryDirectory() as folder:
        files = {weights: Path(folder) / f"{weights}.gguf" for weights in WEIGHTS}
        for weights, file in files.items():
            llama_cpp.write_gguf(AutoConfig.from_pretrained(workload.model), weights, file)
        for side in sides.values():
            await side.load(worker)
        threads = torch.get_num_threads()
        for number in range(rounds):
            print(f"Round {number + 1} of {rounds}", flush=True)
            for dtype, side in sides.items():
                ours[dtype].append(await side.seconds_a_pass())
            for weights, file in files.items():
                for flash in FLASH_ATTENTION:
                    theirs[weights, flash].append(llama_cpp.seconds_a_pass(program, file, workload, flash, threads))
    return ours, theirs


def table(ours: dict, theirs: dict) -> str:
    header = ["Engine", "Median ms a pass", "Range", *(f"Times as long as pawl in {dtype}" for dtype in ours)]
    lines = [header, ["---"] * len(header)]
    entries = {f"pawl, {dtype}": seconds for dtype, seconds in ours.items()}
    for weights in WEIGHTS:
        medians = {flash: median(theirs[weights, flash]) for flash in FLASH_ATTENTION}
        best = min(medians, key=medians.get)
        entries[f"llama.cpp, {weights}, flash attention {best}"] = theirs[weights, best]
    for name, seconds in entries.items():
        spread = f"{1e3 * min(seconds):.1f} to {1e3 * max(seconds):.1f}"
        ratios = [f"{median(seconds) / median(own):.2f}" for own in ours.values()]
        lines.append([name, f"{1e3 * median(seconds):.1f}", spread, *ratios])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> None:
    native = sorted({"float32", hardware.dtype_name(hardware.choose_dtype("auto", _CPU))})
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("llama_cpp", type=Path, help=f"the folder that holds {llama_cpp.PROGRAM}")
    parser.add_argument("--rounds", type=int, default=3, help="in each, every side runs once")
    parser.add_argument("--dtypes", nargs="+", default=native, help="pawl's")
    parser.add_argument("--model", default=MODEL, help="a Llama whose head is its embedding")
    parser.add_argument("--answer-tokens", type=int, default=WORKLOAD.answer_tokens)
    options = parser.parse_args()
    program = options.llama_cpp.resolve() / llama_cpp.PROGRAM
    if not program.is_file():
        parser.error(f"{options.llama_cpp} holds no {llama_cpp.PROGRAM}")
    if options.rounds < 1 or options.answer_tokens < 2:
        parser.error("it takes at least one round, and answers of at least two tokens")

    workload = replace(WORKLOAD, model=options.model, answer_tokens=options.answer_tokens)
    print(f"{hardware.describe(_CPU)}: {workload.answers} answers of {workload.answer_tokens} tokens")
    print(table(*asyncio.run(race(workload, options.dtypes, program, options.rounds))))


if __name__ == "__main__":
    main()
