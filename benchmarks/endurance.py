"""Whether a long run holds its memory and its step time flat, on a tiny random model that makes steps cheap."""

import argparse
import json
import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import psutil

import pawl
from benchmarks.random_model import write_random_model

PARTS = 10


class Meter(logging.Handler):
    """Reads the clock and the memory at the end of each tenth, so checkpoints and watch rows count as step time."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self._ends = {1} | {steps * part // PARTS for part in range(1, PARTS + 1)}
        self.readings: list[tuple[int, float, float]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if (progress := getattr(record, "progress", None)) and progress.metrics["step"] in self._ends:
            self.readings.append((progress.metrics["step"], time.perf_counter(), resident_mb()))


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


@contextmanager
def metered(steps: int) -> Iterator[Meter]:
    logger, meter = logging.getLogger("pawl"), Meter(steps)
    logger.addHandler(meter)
    logger.setLevel(logging.INFO)
    try:
        yield meter
    finally:
        logger.removeHandler(meter)


def scatter(completion_ids, trainer_state, **_):
    """It cannot be learnt, so groups do not come to tie, and every step does the same work."""
    return [hash((trainer_state.global_step, *ids)) % 1000 / 1000 for ids in completion_ids]


def main(steps: int, staleness: int) -> None:
    rows = [{"prompt": f"word{900 + number % 100} word{900 + number // 100}"} for number in range(1000)]
    with tempfile.TemporaryDirectory() as name, metered(steps) as meter:
        write_random_model("tiny", model := Path(name) / "model")
        config = {
            "model": {"name": str(model), "dtype": "float32"},
            "data": {"eval_size": 20, "watch_size": 8},
            "sampling": {"num_generations": 4, "min_completion_length": 2, "max_completion_length": 2},
            "train": {"max_steps": steps, "prompts_per_step": 2, "max_staleness": staleness, "audit": False},
            "run": {"dir": Path(name) / "run", "save_steps": 20, "save_total_limit": 2, "eval_steps": 20},
        }
        run = pawl.train(config, "run.stop_on_collapse=false", rewards=[scatter], rows=rows)
        ended = time.perf_counter() - meter.readings[-1][1], resident_mb()
        sizes = {file: (run.run_dir / file).stat().st_size / 1e6 for file in ("rollouts.jsonl", "report.html")}
        with (run.run_dir / "metrics.jsonl").open() as lines:
            learnt = sum(json.loads(line)["trained_tokens"] > 0 for line in lines)

    parts = [(b[0], b[2], 1000 * (b[1] - a[1]) / (b[0] - a[0])) for a, b in pairwise(meter.readings)]
    print("| To step | Resident MB | Mean step, ms |", "|---|---|---|", sep="\n")
    for step, memory, milliseconds in parts:
        print(f"| {step:,} | {memory:.0f} | {milliseconds:.1f} |")
    second, last = parts[1], parts[-1]  # the first tenth warms up
    print(f"| Last over second | {last[1] / second[1]:.3f} | {last[2] / second[2]:.3f} |\n")
    print(
        f"{learnt:,} of {steps:,} steps trained. The gate and the report took {ended[0]:.1f} s, to {ended[1]:.0f} MB."
    )
    print(", ".join(f"{file} has {size:.1f} MB" for file, size in sizes.items()) + ".")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000, help=f"at least {2 * PARTS}")
    parser.add_argument("--staleness", type=int, default=0, help="train.max_staleness")
    if (arguments := parser.parse_args()).steps < 2 * PARTS:
        parser.error(f"--steps must be at least {2 * PARTS}")
    main(**vars(arguments))
