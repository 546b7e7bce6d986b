"""How soon training reaches a held-out score, where it ends, and how its worst type of row does.

The clock runs from before the first step, with the model loaded and any warm start done. It counts all that training
does, the watch rows included, and is stopped while this benchmark scores held-out rows. Each run has one thread, and
as many run at once as there are cores.
"""

import argparse
import json
import logging
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from itertools import groupby, product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, geometric_mean

import psutil
import torch

from benchmarks.learning_tasks import TASKS
from pawl.commands.pilot import with_sized_answers
from pawl.commands.setup import Job, open_job
from pawl.commands.train import Start, begun, prepare, resume_point, run_grpo, sft
from pawl.config.load import load_config
from pawl.evaluation.evaluate import EvalModel, EvalSet, evaluate
from pawl.files import remove_folder
from pawl.model.lora import highest_rank
from pawl.runs.checkpoint import TrainState
from pawl.runs.folder import RunFolder
from pawl.training.checkpointer import Checkpointer

ARMS = {
    "plain": "train.learning_rate=2e-4 train.scale_rewards=group run.eval_steps=0",
    "defaults": "",
}
_PROBED_ROWS, _ROWS_AT_ONCE = 100, 25


@dataclass(frozen=True)
class Trial:
    task: str
    arm: str
    seed: int
    config: Path
    overrides: Sequence[str]
    is_timed: bool = True
    is_finished: bool = True
    """If not, it ends at the target."""


@dataclass(frozen=True)
class Result:
    task: str
    arm: str
    seed: int
    seconds: float
    """To the target, or else of the whole run."""
    steps: int
    is_reached: bool
    final: float | None = None
    worst_type: float | None = None


class Race:
    def __init__(self, job: Job, trial: Trial) -> None:
        self._job, self._trial, self._target = job, trial, TASKS[trial.task].target
        self._started, self._next_probe = time.perf_counter(), 2
        self.seconds, self.steps, self.is_reached = 0.0, 0, False

    async def after_step(self, run: Checkpointer) -> None:
        if self.is_reached:
            return
        paused = time.perf_counter()
        self.seconds, self.steps = paused - self._started, run.state.step
        if self._trial.is_timed and (self.steps >= self._next_probe or run.is_over):
            self._next_probe = self.steps + max(2, self.steps // 6)
            self.is_reached = await self._reaches(EvalModel(run.runtime, run.learner.adapter))
            if self.is_reached and not self._trial.is_finished:
                run.update(stopped="It has reached the target.")
        self._started += time.perf_counter() - paused

    async def _reaches(self, model: EvalModel) -> bool:
        """It gives up once perfect scores on the remaining rows would not be enough."""
        job, lost = self._job, 0.0
        rows = job.confirm.rows[:: max(1, len(job.confirm.rows) // _PROBED_ROWS)][:_PROBED_ROWS]
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            metric = replace(job.confirm.deciding, rows=rows[first : first + _ROWS_AT_ONCE])
            part = EvalSet(job.config, job.env_builder, metric, (), job.total_steps, has_types=False)
            (result,) = await evaluate([model], part)
            lost += sum(1 - score for score in result.scores[metric])
            if (len(rows) - lost) / len(rows) < self._target:
                return False
        return True


async def _train(trial: Trial, job: Job, folder: RunFolder, start: Start) -> Result:
    async with job.load_model(highest_rank(start.first)) as runtime:
        adapter, point = await start.adapter(runtime), resume_point(job, folder, TrainState())
        job, runtime = await with_sized_answers(job, runtime, [adapter])
        with begun(job, runtime, folder, adapter, point) as trackers:
            race = Race(job, trial)
            await run_grpo(job, runtime, folder, trackers, adapter, point, race.after_step)
        result = Result(trial.task, trial.arm, trial.seed, race.seconds, race.steps, race.is_reached)
        if not trial.is_finished:
            return result
        trained, metric = EvalModel(runtime, await runtime.read_adapter(folder.adapter)), job.confirm.deciding
        scores = (await evaluate([trained], job.confirm, [metric]))[0].scores[metric]
        worst = min(map(fmean, job.confirm.by_type(scores).values()), default=None)
        return replace(result, final=fmean(scores), worst_type=worst)


def measure(trial: Trial) -> Result:
    """It leaves the run's logs beside the config, and prints the result as a line of JSON."""
    folder = RunFolder(Path(tempfile.mkdtemp(prefix=f"seed-{trial.seed}-", dir=trial.config.parent)))
    own = [f"train.max_steps={TASKS[trial.task].steps}", "train.audit=false", "run.save_steps=0"]
    overrides = [*own, *trial.overrides, f"train.seed={trial.seed}", f"run.dir={folder.path}"]
    with open_job(trial.config, overrides, None, None, None, None, trains=True) as job:
        start = prepare(job)
        with folder.claimed("train", resume=False):
            result = job.loop.run(_train(trial, job, folder, start))
    remove_folder(folder.adapter)
    remove_folder(folder.checkpoints)
    print(json.dumps(asdict(result)), flush=True)
    return result


def project(name: str, folder: Path, snips: Path, overrides: Sequence[str]) -> tuple[Path, list[str]]:
    """Its config, and the overrides that start every run from one and the same warm start."""
    found = list((folder / name).glob("*.yaml"))
    config = found[0] if found else TASKS[name].write(folder / name, snips)
    if load_config(config).sft is None:
        return config, []
    return config, ["sft=null", f"model.adapter={sft(config, *overrides, resume=True).adapter}"]


def table(results: Sequence[Result]) -> str:
    """The last line compares each arm with the first."""
    lines = ["| Task | Target | Arm | Seconds to it | Steps | Final score | Worst type |", "|---" * 7 + "|"]
    seconds: dict[str, dict[str, float]] = {}
    for (task, arm), group in groupby(results, lambda result: (result.task, result.arm)):
        runs = list(group)
        seconds.setdefault(arm, {})[task] = fmean(run.seconds for run in runs)
        columns = (
            [f"{'' if run.is_reached else 'over '}{run.seconds:.0f}" for run in runs],
            [str(run.steps) for run in runs],
            [f"{run.final:.3f}" for run in runs if run.final is not None],
            [f"{run.worst_type:.2f}" for run in runs if run.worst_type is not None],
        )
        lines.append(f"| {task} | {TASKS[task].target} | {arm} | {' | '.join(map(', '.join, columns))} |")
    (first, baseline), *others = seconds.items()
    for arm, own in others:
        ratio = geometric_mean(own[task] / baseline[task] for task in own)
        lines.append(f"\n{arm} takes {ratio:.2f} of the time of {first}, as a geometric mean over the tasks.")
    return "\n".join(lines)


def _be_quiet_on_one_thread() -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)


def main(options: argparse.Namespace, folder: Path) -> None:
    trials = []
    for name in options.tasks:
        config, warm_start = project(name, folder, options.snips, options.set)
        for arm, seed in product(options.arms, options.seeds):
            overrides = [*warm_start, *options.set, *ARMS.get(arm, arm).split()]
            trials.append(Trial(name, arm, seed, config, overrides, not options.untimed, arm not in options.to_target))
    with ProcessPoolExecutor(options.jobs, get_context("spawn"), _be_quiet_on_one_thread) as pool:
        print(table(list(pool.map(measure, trials))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="which to run")
    parser.add_argument("--arms", nargs="+", default=list(ARMS), help="each a name, or overrides in one argument")
    parser.add_argument("--to-target", nargs="*", default=[], metavar="ARM", help="these end at the target")
    parser.add_argument("--untimed", action="store_true", help="only score the end of each run")
    parser.add_argument("--jobs", type=int, default=psutil.cpu_count(logical=False), help="runs at once")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="one run for each")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for every arm")
    parser.add_argument("--snips", type=Path, default=Path("../shared/data/snips"), help="the folder of its files")
    parser.add_argument("--keep", type=Path, help="a folder to keep the projects and the runs' logs in")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments, (arguments.keep or Path(scratch)).resolve())
