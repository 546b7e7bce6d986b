"""The time and peak memory of one whole training step, beside a peer and the machine's limit: `make bench`."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.limit import Machine
from benchmarks.random_model import SHAPES, write_random_model
from benchmarks.sides import DEVICE, Result, Trial, measure
from benchmarks.workloads import DEFAULT_WORKLOADS, MODEL, WORKLOADS, Workload
from pawl.model import hardware

ON_GPU = DEVICE.type == "cuda"


def shown(name: str, trial: Trial) -> Result:
    result = measure(trial)
    setting = f" ({trial.dtype}, micro-batch {trial.micro_batch})" if trial.micro_batch else ""
    figures = f"{result.seconds:.2f} s, {result.gigabytes:.2f} GB, {result.answer_tokens:,.0f} tokens sampled"
    print(f"  {name}, {trial.side}{setting}: {figures}", flush=True)
    return result


def at_its_best(name: str, trial: Trial, options: argparse.Namespace) -> Result:
    """The peer's fastest result, among the dtypes and the micro-batches that fit."""
    results = []
    for dtype in options.peer_dtypes or [trial.dtype]:
        per_answer = 0.0
        for size in sorted(options.micro_batches or trial.workload.micro_batches):
            if per_answer * size > 0.9 * hardware.total_memory(DEVICE):
                print(f"  {name}, {options.peer}, micro-batch {size}: skipped, as it might not fit")
                break
            results.append(shown(name, replace(trial, side=options.peer, dtype=dtype, micro_batch=size)))
            per_answer = results[-1].gigabytes * 1e9 / size
    return min(results, key=lambda result: result.seconds)


def row(name: str, ours: Result | None, peer: Result | None, machine: Machine) -> str:
    """A side that did not run leaves dashes."""
    sides = [f"{result.seconds:.1f} s, {result.gigabytes:.2f} GB" if result else "-" for result in (peer, ours)]
    ratios = shares = ["-", "-"]
    if ours:
        shares = [f"{share:.0%}" for share in ours.shares_of(machine)]
    if ours and peer:
        ratios = [f"{peer.seconds / ours.seconds:.1f}", f"{ours.gigabytes / peer.gigabytes:.2f}"]
    return f"| `{name}` | {' | '.join([*sides, *ratios, *shares])} |"


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default="1.5b" if ON_GPU else None,
        help=f"in place of SmolLM2: a Hub name, a folder, or for random weights one of {', '.join(SHAPES)}",
    )
    parser.add_argument("--dtype", default=hardware.dtype_name(hardware.choose_dtype("auto", DEVICE)))
    parser.add_argument("--steps", type=int, default=5 if ON_GPU else 2, help="timed steps, after one warm-up")


def add_peer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peer", choices=["trl", "plain"], default="trl" if find_spec("trl") else "plain")
    parser.add_argument("--peer-dtypes", nargs="+", help="to try in place of --dtype; the fastest counts")
    parser.add_argument(
        "--micro-batches", nargs="+", type=int, help="the peer's, in place of the workload's; the fastest counts"
    )


@contextmanager
def prepared(options: argparse.Namespace) -> Iterator[tuple[Machine, dict]]:
    """Says what is being measured. Gives the machine, and what to change in each workload."""
    machine = Machine.measure(DEVICE, getattr(torch, options.dtype))
    rates = f"{machine.flops / 1e9:,.0f} GFLOP/s in {options.dtype}, {machine.bandwidth / 1e9:,.0f} GB/s"
    print(f"{hardware.describe(DEVICE)}: {rates}")
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl") if find_spec(name)))
    with tempfile.TemporaryDirectory() as folder:
        if options.model in SHAPES:
            write_random_model(options.model, Path(folder))
        yield machine, {"model": folder if options.model in SHAPES else options.model} if options.model else {}


@contextmanager
def with_its_model(workload: Workload, changes: dict, is_offline: bool) -> Iterator[Workload]:
    """A workload that names a shape keeps it, with SmolLM2's tokenizer unless nothing is to be downloaded."""
    if workload.model not in SHAPES:
        yield replace(workload, **changes)
        return
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = None if is_offline else AutoTokenizer.from_pretrained(MODEL)
        write_random_model(workload.model, Path(folder), tokenizer=tokenizer)
        yield replace(workload, model=folder)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=DEFAULT_WORKLOADS)
    parser.add_argument("--side", choices=["both", "pawl", "peer"], default="both", help="which to run")
    add_common_arguments(parser)
    add_peer_arguments(parser)
    options = parser.parse_args(arguments)

    table = [
        f"| Workload | {options.peer} | pawl | Times faster | Share of memory | Sampling, of the limit | Training |",
        "|---|---|---|---|---|---|---|",
    ]
    with prepared(options) as (machine, changes):
        for name in options.workloads:
            needs_trl = WORKLOADS[name].turns > 1 or not WORKLOADS[name].is_forced
            if needs_trl and options.peer == "plain" and options.side != "pawl":
                print(f"  {name}: skipped, as the plain peer plays only single turns of set lengths")
                continue
            with with_its_model(WORKLOADS[name], changes, is_offline=options.model in SHAPES) as workload:
                trial = Trial("pawl", workload, options.dtype, 1 + options.steps)
                ours = shown(name, trial) if options.side != "peer" else None
                peer = at_its_best(name, trial, options) if options.side != "pawl" else None
                table.append(row(name, ours, peer, machine))
    print("", *table, sep="\n")


if __name__ == "__main__":
    main()
