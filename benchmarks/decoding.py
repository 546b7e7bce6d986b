"""The time of a decoding pass on a CPU, beside llama.cpp's in the same run.

pawl's pass includes the draw and a LoRA adapter, and llama.cpp's neither. Build llama.cpp for this machine
(GGML_NATIVE): a portable build can be several times slower.
"""

import argparse
import asyncio
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import AutoConfig, AutoTokenizer

from benchmarks import llama_cpp
from benchmarks.torch_compile import CompiledSide
from benchmarks.workloads import ALPHA, MODEL, RANK, Workload, rows
from pawl.config.schema import ModelConfig, SamplingConfig
from pawl.model import hardware
from pawl.model.lora import Adapter, Lora, fresh_adapter, linear_layers
from pawl.runtime.model import ModelRuntime, open_runtime
from pawl.runtime.spec import ModelSpec
from pawl.types import Request

WORKLOAD = Workload(prompts_per_step=1, prompt_tokens=67, answer_tokens=160, group_size=16)
WEIGHTS = {"float32": ("f32",), "bfloat16": ("bf16", "f16")}
"""llama.cpp's types of weights that are as wide as each of pawl's dtypes."""
_CPU, _SLOT = torch.device("cpu"), "policy"


class PawlSide:
    def __init__(self, runtime: ModelRuntime, workload: Workload, rounds: int) -> None:
        self._runtime, self._workload = runtime, workload
        self._adapter = _trained_adapter(runtime.spec.meta_model)
        # A prompt for each batch: one that was cached for the long answers alone would make their passes seem faster.
        self._rows = iter(rows(workload, 1 + 2 * rounds, AutoTokenizer.from_pretrained(workload.model)))

    async def warm_up(self) -> None:
        """This pays for whatever is compiled or packed on first use."""
        await self._seconds_for(min(16, self._workload.answer_tokens))

    async def seconds_a_pass(self) -> float:
        """The first token comes with the prompt, so the time of answers of one token is taken off."""
        length = self._workload.answer_tokens
        prompt_seconds = await self._seconds_for(1)
        return (await self._seconds_for(length) - prompt_seconds) / (length - 1)

    async def _seconds_for(self, length: int) -> float:
        sampler, encoder = self._runtime.sampler, self._runtime.spec.encoder
        await sampler.update(_SLOT, self._adapter)
        prompt = encoder.encode(next(self._rows)["prompt"])
        params = replace(encoder.params, min_tokens=length, max_tokens=length)
        requests = [Request(prompt, params, _SLOT, seed, group=0) for seed in range(self._workload.answers)]
        started = time.perf_counter()
        turns = await asyncio.gather(*map(sampler.sample, requests))
        seconds = time.perf_counter() - started
        assert all(len(turn.sampled_ids) == length for turn in turns)
        return seconds


def _trained_adapter(meta_model) -> Adapter:
    """A fresh one is all zeros on one side, which an engine could skip."""
    generator = torch.Generator().manual_seed(0)
    adapter = {}
    for path, lora in fresh_adapter(linear_layers(meta_model), RANK, ALPHA, seed=0).items():
        adapter[path] = Lora(lora.down, 0.002 * torch.randn(lora.up.shape, generator=generator), lora.alpha)
    return adapter


async def race(
    workload: Workload, dtypes: list[str], program: Path, rounds: int, with_torch_compile: bool = False
) -> tuple[dict, dict]:
    """Seconds a pass in each round: pawl's by dtype, and the peers' by name. llama.cpp gets its fastest flags."""
    ours, theirs = defaultdict(list), defaultdict(list)
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sides, peers = {}, {}
        for dtype in dtypes:
            model = ModelConfig(name=workload.model, device="cpu", dtype=dtype)
            spec = ModelSpec.of(model, SamplingConfig(max_completion_length=workload.answer_tokens))
            sides[dtype] = PawlSide(await stack.enter_async_context(open_runtime(spec)), workload, rounds)
            await sides[dtype].warm_up()
        for weights in dict.fromkeys(name for dtype in dtypes for name in WEIGHTS[dtype]):
            print(f"Choosing llama.cpp's flags for {weights}", flush=True)
            file = folder / f"{weights}.gguf"
            llama_cpp.write_gguf(AutoConfig.from_pretrained(workload.model), weights, file)
            timed = partial(llama_cpp.seconds_a_pass, program, file, workload, torch.get_num_threads())
            flags = min(llama_cpp.FLAGS, key=timed)
            peers[f"llama.cpp, {weights}, `{flags}`"] = partial(timed, flags)
        for dtype in dtypes if with_torch_compile else ():
            compiled = CompiledSide(workload, dtype)
            print(f"torch.compile took {compiled.compile_seconds:.0f} s for {dtype}", flush=True)
            peers[f"`torch.compile`, {dtype}"] = compiled.seconds_a_pass
        for number in range(rounds):
            print(f"Round {number + 1} of {rounds}", flush=True)
            for dtype, side in sides.items():
                ours[dtype].append(await side.seconds_a_pass())
            for name, peer in peers.items():
                theirs[name].append(peer())
    return ours, theirs


def table(ours: dict, theirs: dict) -> str:
    header = ["Engine", "Median ms a pass", "Range", *(f"Times as long as pawl in {dtype}" for dtype in ours)]
    lines = [header, ["---"] * len(header)]
    entries = {f"pawl, {dtype}": seconds for dtype, seconds in ours.items()} | theirs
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
    parser.add_argument("--dtypes", nargs="+", choices=WEIGHTS, default=native, help="pawl's")
    parser.add_argument("--model", default=MODEL, help="a Llama whose head is its embedding")
    parser.add_argument("--answer-tokens", type=int, default=WORKLOAD.answer_tokens)
    parser.add_argument("--torch-compile", action="store_true", help="as a further peer; it compiles for minutes")
    options = parser.parse_args()
    program = options.llama_cpp.resolve() / llama_cpp.PROGRAM
    if not program.is_file():
        parser.error(f"{options.llama_cpp} holds no {llama_cpp.PROGRAM}")
    if options.rounds < 1 or options.answer_tokens < 2:
        parser.error("it takes at least one round, and answers of at least two tokens")

    workload = replace(WORKLOAD, model=options.model, answer_tokens=options.answer_tokens)
    print(f"{hardware.describe(_CPU)}: {workload.answers} answers of {workload.answer_tokens} tokens")
    print(table(*asyncio.run(race(workload, options.dtypes, program, options.rounds, options.torch_compile))))


if __name__ == "__main__":
    main()
