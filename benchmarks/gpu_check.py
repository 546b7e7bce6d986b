"""The GPU tests, then real models' shapes beside a peer and the card's limit, as one table: `make gpu-check`.

It needs no network. Without a CUDA device it runs tiny shapes, which only shows that it still works.
"""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import sides
from benchmarks.child import ROOT, Failed, OutOfTime, run_python
from benchmarks.gpu_report import Outcome, Row, report
from benchmarks.limit import Machine
from benchmarks.random_model import write_random_model
from benchmarks.sides import DEVICE, Trial
from benchmarks.workloads import GPU_WORKLOADS, Workload, shrunk
from pawl.model import hardware

ON_GPU = DEVICE.type == "cuda"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
_LEAST_SECONDS = 10
"""In less, a process does not get past its imports."""


class Budget:
    """No part may take over a third of the time, so that one that hangs leaves some for the rest."""

    def __init__(self, seconds: float) -> None:
        self._third = seconds / 3
        self._end = time.monotonic() + seconds

    def allowance(self) -> float:
        left = self._end - time.monotonic()
        if left < _LEAST_SECONDS:
            raise OutOfTime("out of time before it began")
        return min(left, self._third)


def files_with_gpu_tests() -> list[str]:
    """Collecting the others would need every development package."""
    return [str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text("utf-8")]


def run_tests(budget: Budget) -> Outcome:
    print("The GPU tests", file=sys.stderr, flush=True)
    command = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors"]
    try:
        output = run_python(command + files_with_gpu_tests(), seconds=budget.allowance())
    except Failed as failure:
        return Outcome(failure=failure)
    return Outcome(note=output.strip().splitlines()[-1])


def peer_for(workload: Workload, chosen: str) -> str:
    if workload.is_evaluation:  # TRL has none
        return "plain"
    if chosen == "trl-vllm" and workload.memory_cap:  # the cap would not bind vLLM
        return "trl"
    return chosen


def installed_peer() -> str:
    if not find_spec("trl"):
        return "plain"
    return "trl-vllm" if ON_GPU and find_spec("vllm") else "trl"


def attempt(name: str, trial: Trial, models: Path, budget: Budget) -> Outcome:
    """The workload's model is written into `models` when it is first needed."""
    if trial.workload.quantize and not find_spec("bitsandbytes"):
        return Outcome(note="not run: needs bitsandbytes")
    print(f"{name}, {trial.side}", file=sys.stderr, flush=True)
    folder = models / trial.workload.model
    try:
        budget.allowance()
        if not folder.exists():
            _write_model(trial.workload.model, folder)
        ready = replace(trial, workload=replace(trial.workload, model=str(folder)))
        return Outcome(result=sides.measure(ready, budget.allowance()))
    except Failed as failure:
        return Outcome(failure=failure)


def _write_model(shape: str, folder: Path) -> None:
    partial = folder.with_name(f"{folder.name}-partial")
    try:
        write_random_model(shape, partial, device=DEVICE if ON_GPU else "cpu")
        partial.rename(folder)
    except Exception as error:  # a full disk or card, or a `transformers` without this architecture
        raise Failed(f"The model could not be written: {error}") from error
    finally:
        torch.cuda.empty_cache()


def measure_rows(workloads: dict[str, Workload], dtype: str, peer: str, budget: Budget) -> list[Row]:
    """All of pawl's sides come first, so that it is the peer's that go without if time runs out."""
    rows, peers = [], {}
    with tempfile.TemporaryDirectory() as folder:
        models = Path(folder)
        ours = {name: attempt(name, Trial("pawl", one, dtype, 2), models, budget) for name, one in workloads.items()}
        for name, workload in workloads.items():
            side = peer_for(workload, peer)
            work = replace(workload, length_limit=0)  # no peer reserves room for its limit, so one run serves both
            if work not in peers:
                peers[work] = attempt(name, Trial(side, work, dtype, 2, work.micro_batches[0]), models, budget)
            rows.append(Row(name, workload, ours[name], side, peers[work]))
    return rows


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=GPU_WORKLOADS, default=list(GPU_WORKLOADS))
    parser.add_argument("--peer", choices=["trl-vllm", "trl", "plain"], default=installed_peer())
    parser.add_argument("--minutes", type=float, default=9.3, help="for everything; a slower card needs more")
    parser.add_argument("--no-tests", action="store_true", help="run only the workloads")
    options = parser.parse_args(arguments)
    os.environ.update(_OFFLINE)

    budget = Budget(60 * options.minutes)
    dtype = hardware.choose_dtype("auto", DEVICE)
    machine = Machine.measure(DEVICE, dtype)
    torch.cuda.empty_cache()
    tests = Outcome(note="not run") if options.no_tests else run_tests(budget)
    workloads = {name: GPU_WORKLOADS[name] if ON_GPU else shrunk(GPU_WORKLOADS[name]) for name in options.workloads}
    rows = measure_rows(workloads, hardware.dtype_name(dtype), options.peer, budget)
    print(report(DEVICE, dtype, machine, tests, rows))
    return int(any(outcome.failure for outcome in [tests, *(row.ours for row in rows)]))


if __name__ == "__main__":
    sys.exit(main())
