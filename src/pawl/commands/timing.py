"""`pawl check --time`: two real steps in a temporary folder, and from them the time of the whole run."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from pawl.commands.pilot import with_sized_answers
from pawl.commands.setup import Job
from pawl.commands.train import Start, run_grpo
from pawl.config.schema import Config
from pawl.evaluation.evaluate import EvalModel, evaluate
from pawl.model.lora import Adapter, highest_rank
from pawl.runs.checkpoint import TrainState
from pawl.runs.folder import RunFolder
from pawl.runs.logs import read_metrics
from pawl.runs.resume import ResumePoint
from pawl.runs.trackers import open_trackers
from pawl.runtime.model import ModelRuntime, open_runtime
from pawl.runtime.spec import ModelSpec
from pawl.seeds import first_drawn
from pawl.training.sft import WarmStart
from pawl.training.watch import scores_in_a_run

_STEPS = 2


@dataclass(frozen=True)
class TimeEstimate:
    total_seconds: float
    loading_seconds: float
    """With any pilot."""
    sft_seconds: float = 0.0
    step_seconds: float = 0.0
    training_seconds: float = 0.0
    watch_seconds: float = 0.0
    gate_seconds: float = 0.0


async def time_run(job: Job, start: Start) -> TimeEstimate:
    """No held-out row is looked at: training rows stand in for the gate's."""
    started = time.perf_counter()
    async with job.load_model(highest_rank(start.first)) as runtime:
        loading, adapter, sft = time.perf_counter() - started, start.first, 0.0
        if start.warm_start:
            adapter, sft = await _warm_start(runtime, start.warm_start, adapter)
        started = time.perf_counter()
        job, runtime = await with_sized_answers(job, runtime, [adapter])
        loading += time.perf_counter() - started

        # The rows come first, so that they bear the cost of starting the engine, and not the steps.
        row = await _row_seconds(job, runtime, adapter)
        steps, work = await _steps(job, runtime, adapter)
    config, step = job.config, _typical(steps)
    training = sum(steps) + step * (job.total_steps - len(steps))
    watch = row * len(job.watch.rows) * scores_in_a_run(config.run.eval_steps, job.total_steps, work)
    gate = row * 2 * job.confirm.size if config.gate.enabled else 0.0
    return TimeEstimate(loading + sft + training + watch + gate, loading, sft, step, training, watch, gate)


async def time_warm_start_alone(spec: ModelSpec, warm_start: WarmStart, first: Adapter) -> TimeEstimate:
    started = time.perf_counter()
    async with open_runtime(spec) as runtime:
        loading = time.perf_counter() - started
        _, sft = await _warm_start(runtime, warm_start, first)
    return TimeEstimate(loading + sft, loading, sft)


@contextmanager
def _in_a_temporary_folder(config: Config) -> Iterator[Config]:
    """Nothing is kept or tracked."""
    with tempfile.TemporaryDirectory() as folder:
        run = {"dir": Path(folder), "save_steps": 0, "report_to": []}
        yield config.changed(run=run, train={"audit": False})


async def _warm_start(runtime: ModelRuntime, warm_start: WarmStart, first: Adapter) -> tuple[Adapter, float]:
    """The adapter after its first steps, or after all if they have been taken, and the seconds that it has to go."""
    if warm_start.folder.manifest.get("status") == "finished":
        return await runtime.read_adapter(warm_start.folder.adapter), 0.0
    with _in_a_temporary_folder(warm_start.config) as config:
        settings = warm_start.settings.model_copy(update={"max_steps": min(_STEPS, warm_start.total_steps)})
        trial = replace(warm_start, config=config, settings=settings)
        adapter = await trial.run(runtime, first)
        steps = _step_seconds(trial.folder)
    return adapter, sum(steps) + _typical(steps) * (warm_start.total_steps - len(steps))


async def _steps(job: Job, runtime: ModelRuntime, start: Adapter) -> tuple[list[float], float]:
    """Their seconds, and a step's work as the watch rows reckon it."""
    with _in_a_temporary_folder(job.config) as config, open_trackers(config, config.run_dir, 0) as trackers:
        folder, point = RunFolder(config.run_dir), ResumePoint(None, TrainState())
        steps = min(_STEPS, job.total_steps)
        config = config.changed(run={"eval_steps": "auto"}, gate={"enabled": False})  # which scores no rows so soon
        trial = replace(job, config=config, total_steps=steps, hooks=replace(job.hooks, callbacks=()))
        run = await run_grpo(trial, runtime, folder, trackers, start, point)
        return _step_seconds(folder), run.state.watch.work / run.state.step


async def _row_seconds(job: Job, runtime: ModelRuntime, adapter: Adapter) -> float:
    """For one model and one row, in a batch as wide as the gate's."""
    train, config = job.splits.train, job.config
    width = runtime.spec.limits(runtime.policy.estimate).batch_size // config.gate.samples_per_prompt
    size = min(len(train), max(job.confirm.size * config.gate.enabled, len(job.watch.rows)), max(1, width))
    if not size:
        return 0.0
    eval_set = job.eval_set_of(first_drawn(train, size, seed=0), "training")
    started = time.perf_counter()
    await evaluate([EvalModel(runtime.as_exported(), adapter, "the starting model")], eval_set)
    return (time.perf_counter() - started) / size


def _step_seconds(folder: RunFolder) -> list[float]:
    return [line["step_seconds"] for line in read_metrics(folder.path)]


def _typical(steps: Sequence[float]) -> float:
    """A first step that took twice as long has compiled kernels, which later ones will not."""
    return steps[-1] if steps[0] > 2 * steps[-1] else fmean(steps)
