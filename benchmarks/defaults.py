"""The time that training takes to reach a score, as one setting at a time moves away from a common start.

The score is the mean `exact_match` of the last five steps' answers. In a first epoch their prompts are all new.
"""

import argparse
import logging
import tempfile
from contextlib import suppress
from statistics import fmean

import pawl

START = {
    "train.learning_rate": 2e-4,
    "sampling.num_generations": 8,
    "train.loss_type": "dapo",
    "train.replace_tied_groups": 0,
}
# With one pass over fresh samples, cispo has dapo's gradient, gspo has grpo's, and dr_grpo a multiple of dapo's.
CHANGES = (
    "train.learning_rate=2e-5",
    "train.learning_rate=1e-4",
    "train.learning_rate=5e-4",
    "sampling.num_generations=4",
    "sampling.num_generations=16",
    "train.loss_type=grpo",
    "train.replace_tied_groups=2",
)
_QUIET = ("train.max_steps=1000", "train.audit=false", "run.eval_steps=0", "run.save_steps=0", "gate.enabled=false")


class Race(logging.Handler):
    class Over(Exception):
        pass

    def __init__(self, goal: float, most_seconds: float) -> None:
        super().__init__()
        self._goal, self._most_seconds, self._scores, self._seconds = goal, most_seconds, [0.0] * 5, 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if progress := getattr(record, "progress", None):
            self._scores.append(progress.metrics["reward/exact_match"])
            self._seconds += progress.metrics["step_seconds"]
            if fmean(self._scores[-5:]) >= self._goal or self._seconds > self._most_seconds:
                raise self.Over

    def __str__(self) -> str:
        score, steps = fmean(self._scores[-5:]), f"{len(self._scores) - 5} steps"
        return f"{self._seconds:.0f} s, {steps}" if score >= self._goal else f"No: {score:.2f} after {steps}"


def race(config: str, goal: float, seconds: float, *overrides: str) -> str:
    logging.basicConfig(level=logging.INFO, handlers=[result := Race(goal, seconds)], force=True)
    with tempfile.TemporaryDirectory() as folder, suppress(Race.Over, pawl.RunError):
        pawl.train(
            config, *_QUIET, f"run.dir={folder}", *(f"{key}={value}" for key, value in START.items()), *overrides
        )
    return str(result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("tasks", nargs="+", metavar="CONFIG:SCORE")
    parser.add_argument("--changes", nargs="+", default=["", *CHANGES], help="overrides; an empty one is the start")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=75, help="of steps, after which a run gives up")
    options = parser.parse_args()
    tasks = [task.rsplit(":", 1) for task in options.tasks]
    for change in options.changes:
        overrides = f"train.seed={options.seed}", *change.split()
        results = [race(config, float(goal), options.seconds, *overrides) for config, goal in tasks]
        print(f"| {change or 'The start'} | {' | '.join(results)} |", flush=True)
