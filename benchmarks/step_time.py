"""The time and peak memory of one whole training step, beside a peer in the same run: `make bench`."""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.random_model import SHAPES, write_random_model
from benchmarks.sides import DEVICE, DTYPE
from benchmarks.workloads import WORKLOADS
from pawl.model import hardware

MEMORY = hardware.total_memory(DEVICE)


def measure(side: str, model: str, workload: str, steps: int, micro_batch: int = 0) -> tuple[float, float]:
    """The median step in seconds, and peak memory in GB."""
    command = [sys.executable, "-m", "benchmarks.sides", side, model, workload, str(steps), str(micro_batch)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if process.returncode:
        sys.exit(f"{side} failed on {workload}:\n{process.stderr[-3000:]}")
    result = json.loads(process.stdout.splitlines()[-1])
    seconds, setting = median(result["seconds"]), f", micro-batch {micro_batch}" if micro_batch else ""
    print(f"  {workload}, {side}{setting}: {seconds:.2f} s, {result['gigabytes']:.2f} GB", flush=True)
    return seconds, result["gigabytes"]


def compare(model: str, options: argparse.Namespace) -> None:
    peer = options.peer
    table = [
        f"| Workload | {peer} (micro-batch) | pawl | Times faster | Share of memory |",
        "|---|---|---|---|---|",
    ]
    for workload in options.workloads:
        seconds, memory = measure("pawl", model, workload, options.steps)
        tried = {}
        for size in sorted(options.micro_batches):
            if tried and (largest := max(tried)) and tried[largest][1] * 1e9 * size / largest > 0.9 * MEMORY:
                print(f"  {workload}, {peer}, micro-batch {size}: skipped, as it might not fit")
                break
            tried[size] = measure(peer, model, workload, options.steps, size)
        fastest = min(tried, key=tried.get)
        peer_seconds, peer_memory = tried[fastest]
        table.append(
            f"| `{workload}` | {peer_seconds:.1f} s, {peer_memory:.1f} GB ({fastest}) "
            f"| {seconds:.1f} s, {memory:.1f} GB | {peer_seconds / seconds:.1f} | {memory / peer_memory:.2f} |"
        )
    print("", *table, sep="\n")


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "--model",
        default="1.5b" if on_gpu else "HuggingFaceTB/SmolLM2-135M-Instruct",
        help=f"a Hub name or a folder, or for random weights one of: {', '.join(SHAPES)}",
    )
    parser.add_argument("--peer", choices=["trl", "plain"], default="trl" if find_spec("trl") else "plain")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=5 if on_gpu else 2, help="timed steps, after one warm-up")
    parser.add_argument(
        "--micro-batches",
        nargs="+",
        type=int,
        default=[8, 16],
        help="the peer's; its fastest counts",
    )
    options = parser.parse_args()

    libraries = ["torch", "transformers", "trl" if options.peer == "trl" else "peft"]
    print(f"{options.model}, {hardware.dtype_name(DTYPE)}, {hardware.describe(DEVICE)}")
    print(", ".join(f"{name} {version(name)}" for name in libraries))
    with tempfile.TemporaryDirectory() as folder:
        if options.model in SHAPES:
            write_random_model(options.model, Path(folder))
        compare(folder if options.model in SHAPES else options.model, options)


if __name__ == "__main__":
    main()
