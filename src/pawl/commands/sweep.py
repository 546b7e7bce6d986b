"""`pawl sweep`: successive halving over one loaded model, and the gate for the winner alone."""

import asyncio
import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from pawl.commands.evidence import gate_trained, warm_start_verdict
from pawl.commands.export import write_merged
from pawl.commands.pilot import with_limit, with_sized_answers
from pawl.commands.setup import Job, Rewards, Rows, open_job, open_variant
from pawl.commands.train import Start, begun, prepare, resume_point, run_grpo
from pawl.config.load import ConfigSource
from pawl.config.schema import Config
from pawl.config.sweep import Axes, arm_configs, split_axes
from pawl.errors import CannotLearn, InputError, RunError
from pawl.evaluation.verdict import Verdict
from pawl.files import copy_folder
from pawl.model.lora import Adapter, highest_rank
from pawl.runs.checkpoint import TrainState
from pawl.runs.folder import RunFolder
from pawl.runs.hub import push_run
from pawl.runs.resume import check_resume
from pawl.runtime.model import ModelRuntime, on_first_rank
from pawl.text import count, number
from pawl.training.checkpointer import begin_run, claimed_and_reported, first_adapter
from pawl.training.distributed.rpc import Workers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arm:
    name: str
    run_dir: Path
    steps: int
    score: float | None
    """On the watch rows, when it was last compared with others. None if it failed."""


@dataclass(frozen=True)
class SweepResult:
    run_dir: Path
    adapter: Path
    """The winner's."""
    model: Path | None
    verdict: Verdict | None
    """On the winner. None if the gate is off."""
    arms: list[Arm]
    """The winner first, and then those that lasted longest."""
    warm_start: Verdict | None
    """If the winner was not promoted: the warm start against the original model."""


def sweep(
    config: ConfigSource,
    *overrides: str,
    resume: bool = False,
    rewards: Rewards = None,
    metrics: Rewards = None,
    rows: Rows = None,
    eval_rows: Rows = None,
) -> SweepResult:
    """Train an arm for each choice among the overrides that list values, such as `train.target_kl=0.03,0.1`."""
    axes, fixed = split_axes(overrides)

    def run(workers: Workers | None) -> SweepResult:
        with ExitStack() as stack:
            job = stack.enter_context(
                open_job(config, fixed, rewards, metrics, rows, eval_rows, trains=True, resume=resume)
            )
            job, folder = replace(job, workers=workers), RunFolder(job.config.run_dir)
            if not (job.watch.rows and job.config.run.eval_steps):
                fix = "Set data.watch_size, and leave run.eval_steps above 0."
                raise InputError(f"A sweep chooses by the watch rows, and there are none. {fix}")
            arms = {
                name: stack.enter_context(open_variant(job, _in_its_folder(own, name, folder)))
                for name, own in arm_configs(job.config, axes).items()
            }
            if any(key.startswith("rewards") for key in axes) and job.watch.deciding is job.watch.training:
                fix = "Put one first in gate.metrics that can score the training rows."
                raise InputError(f"Arms with different rewards need a score in common. {fix}")
            start = prepare(job)
            job.loop.run(job.check_engine(_highest_rank(start, arms), training=True))
            with claimed_and_reported(folder, "sweep", resume, [one for one in overrides if one not in fixed]):
                _check_resume(job, folder, axes)
                verdict = job.loop.run(_sweep(job, arms, axes, folder, start))
                if job.config.run.merge and (verdict is None or verdict.promoted) and not folder.model.exists():
                    write_merged(folder.adapter, folder.model, job.spec.base)
        push_run(job.config)
        model = folder.model if folder.model.exists() else None
        warm_start = verdict and warm_start_verdict(folder)
        return SweepResult(folder.path, folder.adapter, model, verdict, _standings(folder), warm_start)

    return on_first_rank(run)


def _in_its_folder(config: Config, name: str, sweep: RunFolder) -> Config:
    """Settings that `pawl train` could run by themselves."""
    model = {"adapter": str(sweep.warm_start().adapter)} if config.sft else {}
    run = {"name": f"{config.run.name}-{name}", "dir": sweep.arms / name, "merge": False, "push_to_hub": None}
    return config.changed(model=model, run=run).model_copy(update={"sft": None})


def _check_resume(job: Job, folder: RunFolder, axes: Axes) -> None:
    """Arms that have been compared must stay comparable."""
    if not folder.manifest or folder.failed_at_once():
        return
    began_with = folder.manifest.get("axes", axes)
    if list(began_with.items()) != list(axes.items()):
        listed = " ".join(f"{key}={','.join(values)}" for key, values in began_with.items())
        raise InputError(f"This sweep began with {listed}. Give the same, or choose another run.dir.", str(folder.path))
    fixed = ["gate.*", "rewards*.use", "rewards*.weight", "train.max_steps", "train.num_train_epochs"]
    check_resume(folder, job.config, job.splits.hashes(), job.spec.base.revision, also_fixed=fixed)


def _highest_rank(start: Start, arms: Mapping[str, Job]) -> int:
    fresh = [arm.config.lora.r for arm in arms.values() if not arm.config.model.adapter]
    return max([highest_rank(start.first), *fresh])


async def _sweep(job: Job, arms: Mapping[str, Job], axes: Axes, folder: RunFolder, start: Start) -> Verdict | None:
    async with job.load_model(_highest_rank(start, arms)) as runtime:
        incumbent = await start.adapter(runtime)
        job, runtime = await with_sized_answers(job, runtime, [incumbent])
        begin_run(job.settings, runtime, folder, "sweep", job.splits.hashes(), incumbent)
        folder.record(axes=axes)
        limit = job.config.sampling.completion_limit
        arms = {
            name: with_limit(arm, limit) if arm.config.sampling.max_completion_length == "auto" else arm
            for name, arm in arms.items()
        }
        winner = arms[await _halve(arms, runtime, folder, incumbent)]
        if not folder.adapter.exists():
            log.info("%s won, and now trains to the end.", winner.config.run_dir.name)
            await _train(winner, runtime, incumbent, None)
            copy_folder(RunFolder(winner.config.run_dir).adapter, folder.adapter)
        if not job.config.gate.enabled:
            return None
        runtime, folders = replace(runtime, spec=winner.spec), [RunFolder(winner.config.run_dir), folder]
        return folder.read_verdict() or await gate_trained(winner, runtime, folders, incumbent, "the winner")


async def _halve(arms: Mapping[str, Job], runtime: ModelRuntime, folder: RunFolder, start: Adapter) -> str:
    """Each rung trains twice as far as the one before, and drops the worse half. The last ends halfway."""
    rungs: list[dict[str, float | None]] = folder.manifest.get("rungs", [])
    alive, total = list(arms), math.ceil(math.log2(len(arms)))
    for rung in range(total):
        if rung == len(rungs):
            share = 2.0 ** (rung - total)
            rungs.append(await _rung({name: arm for name, arm in arms.items() if name in alive}, runtime, start, share))
            folder.record(rungs=rungs)
        scores = rungs[rung]
        ranked = sorted((name for name in scores if scores[name] is not None), key=lambda name: -(scores[name] or 0))
        alive = ranked[: math.ceil(len(alive) / 2)]
        for name in ranked[len(alive) :]:
            arm = RunFolder(arms[name].config.run_dir)
            against = f"{number(scores[name])} on the watch rows, against {number(scores[alive[0]])} for {alive[0]}"
            arm.record(dropped=f"After {count(arm.manifest['steps'], 'step')} it had {against}.")
            log.info("%s is dropped. %s", name, arm.manifest["dropped"])
        if len(alive) == 1:
            break
    return alive[0]


async def _rung(
    arms: Mapping[str, Job], runtime: ModelRuntime, start: Adapter, share: float
) -> dict[str, float | None]:
    """An arm that cannot learn is out. Any other failure, such as a server's, stops the sweep."""
    scores: dict[str, float | None] = {}
    failure = RunError("No arm could be scored on the watch rows. The warnings above say why.")
    for name, arm in arms.items():
        steps = math.ceil(share * arm.total_steps)
        log.info("Arm %s, to step %d.", name, steps)
        try:
            await _train(arm, runtime, start, steps)
            scores[name] = RunFolder(arm.config.run_dir).manifest["watch_score"]
        except CannotLearn as error:
            log.warning("%s failed. %s", name, error)
            scores[name], failure = None, error
    if set(scores.values()) == {None}:
        raise failure
    return scores


async def _train(arm: Job, runtime: ModelRuntime, start: Adapter, pause_at: int | None) -> None:
    folder, runtime = RunFolder(arm.config.run_dir), replace(runtime, spec=arm.spec)
    if not arm.config.model.adapter:  # its own rank, layers and seed
        start = await asyncio.to_thread(first_adapter, arm.config, arm.spec)
    with folder.claimed("train", resume=True):
        point = resume_point(arm, folder, TrainState())
        with begun(arm, runtime, folder, start, point) as trackers:
            run = await run_grpo(arm, runtime, folder, trackers, start, point, pause_at=pause_at)
        if run.state.collapsed and (pause_at or not arm.config.gate.enabled):
            raise CannotLearn(str(run.state.stopped))


def _standings(folder: RunFolder) -> list[Arm]:
    scores = {name: score for rung in folder.manifest["rungs"] for name, score in rung.items()}
    return [
        Arm(arm.path.name, arm.path, arm.manifest.get("steps", 0), scores[arm.path.name])
        for arm in folder.ranked_arms()
    ]
