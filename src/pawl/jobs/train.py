"""`pawl train`: the warm start if there is one, then GRPO, the gate and the merge."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pawl import threads
from pawl.config.load import ConfigSource
from pawl.errors import InputError, RunError
from pawl.files import remove_folder, write_text
from pawl.jobs.course import Course, begin_run, claimed_and_reported, first_adapter
from pawl.jobs.export import write_merged
from pawl.jobs.gate import Entrant, examine, judge
from pawl.jobs.job import Job, Rewards, Rows, open_job
from pawl.jobs.launch import on_first_rank
from pawl.jobs.push import check_push, push_run
from pawl.jobs.quick_audit import quick_audit
from pawl.jobs.sft import WarmStart, plan_warm_start
from pawl.jobs.stage import Stage
from pawl.jobs.trainer import Trainer
from pawl.model.lora import Adapter, highest_rank
from pawl.ranks.calls import Followers
from pawl.runs.card import EARLIER_PROMOTION
from pawl.runs.checkpoints import Position
from pawl.runs.folder import RunFolder
from pawl.runs.resume import ResumePoint, find_resume_point
from pawl.runs.trackers import Trackers, check_trackers, open_trackers
from pawl.verdict.record import Verdict

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    run_dir: Path
    adapter: Path
    """The one that was promoted last, or else the one that was trained."""
    model: Path | None
    """The same, merged. None if the gate has promoted nothing, or `run.merge` is off."""
    verdict: Verdict | None
    """On what this command trained. None if the gate is off."""
    candidate: Path | None = None
    """What an extension trained, if that did not replace the promoted model."""


def train(
    config: ConfigSource,
    *overrides: str,
    resume: bool = False,
    rewards: Rewards = None,
    metrics: Rewards = None,
    rows: Rows = None,
    eval_rows: Rows = None,
) -> Result:
    """Train an adapter, gate it against the model that it started from, and merge it if it is promoted.

    `config` is a YAML file or a mapping, and each override is a `section.key=value`. The other arguments are objects
    that stand in for `rewards`, `gate.metrics`, `data.train` and `data.eval`.
    """

    def run(followers: Followers | None) -> Result:
        with open_job(config, overrides, rewards, metrics, rows, eval_rows, trains=True, resume=resume) as job:
            job, folder = replace(job, followers=followers), RunFolder(job.config.run_dir)
            start = prepare(job)
            with claimed_and_reported(folder, "train", resume):
                _replace_promoted(job, folder)  # a kill may have come between the verdict and the merge
                verdict = threads.run(_train_and_gate(job, folder, start, resume_point(job, folder, Position())))
                _replace_promoted(job, folder)
                if job.config.run.merge and (verdict is None or folder.read_promotion()) and not folder.model.exists():
                    write_merged(folder.adapter, folder.model, job.blueprint.base)
        push_run(job.config)
        model, candidate = (path if path.exists() else None for path in (folder.model, folder.candidate))
        return Result(folder.path, folder.adapter, model, verdict, candidate)

    return on_first_rank(run)


def _replace_promoted(job: Job, folder: RunFolder) -> None:
    """If an extension has been proven better. The old model goes only once the new one is whole."""
    if folder.candidate.exists() and (verdict := folder.read_verdict()) and verdict.promoted:
        if job.config.run.merge:
            write_merged(folder.candidate, folder.model, job.blueprint.base)
        else:
            remove_folder(folder.model)
        folder.adopt_candidate()


@dataclass(frozen=True)
class Start:
    """What GRPO starts from. That is also the KL reference, and the gate's incumbent."""

    first: Adapter
    warm_start: WarmStart | None

    async def adapter(self, stage: Stage) -> Adapter:
        return await self.warm_start.run(stage, self.first) if self.warm_start else self.first


def prepare(job: Job) -> Start:
    """The last checks before the weights load."""
    config = job.config
    if config.gate.enabled:
        job.require_held_out_rows("; or set gate.enabled: false")
    if job.followers and config.sampling.engine != "vllm-server":
        if config.train.shard_base:
            raise InputError("A sharded base cannot sample. Set sampling.engine: vllm-server.", "train.shard_base")
        if config.sampling.engine == "vllm-colocate":
            raise InputError("vllm-colocate runs in one process. With several, use vllm-server.", "sampling.engine")
    check_trackers(config)
    warm_start = plan_warm_start(job.settings, job.blueprint, job.splits) if config.sft else None
    start = Start(first_adapter(config, job.blueprint), warm_start)
    job.check_engine(highest_rank(start.first), training=True)
    check_push(config)
    return start


def resume_point(job: Job, folder: RunFolder, beginning: Position) -> ResumePoint:
    point = find_resume_point(folder, job.config, job.splits.hashes(), job.blueprint.base.revision, job.total_steps)
    return point or ResumePoint(None, beginning)


@contextmanager
def begun(job: Job, stage: Stage, folder: RunFolder, start: Adapter, point: ResumePoint) -> Iterator[Trackers]:
    begin_run(job.settings, stage, folder, "train", job.splits.hashes(), start)
    if point.outdates_verdict:
        folder.withdraw_verdict()
    with open_trackers(job.config, folder.path, point.position.step) as trackers:
        yield trackers


async def run_training(
    job: Job, stage: Stage, folder: RunFolder, trackers: Trackers, start: Adapter, point: ResumePoint
) -> Course:
    """Train to the end, and leave the adapter in the folder."""
    config, splits = job.config, job.splits
    log.info(
        "Training for %s on %s rows, with %s held out to confirm%s.",
        f"{job.total_steps:,} step{'s' * (job.total_steps > 1)}",
        f"{len(splits.train):,}",
        f"{len(job.confirm.rows):,}",
        f" and {len(splits.watch):,} to watch" if splits.watch else "",
    )
    course = await stage.worker(Course, config, config.train, job.total_steps, stage, folder, trackers, start, point)
    if config.train.audit and point.position == Position():
        await stage.sampler.update("audited", start)
        if findings := await quick_audit(job, stage, "audited"):
            write_text(folder.audit, json.dumps(findings, indent=2) + "\n")
    await Trainer(job, stage, course, start).run()
    if course.position.stopped:
        log.warning("Stopped early, after step %d. %s", course.position.step, course.position.stopped)
    await stage.worker(course.finish)
    return course


async def _train_and_gate(job: Job, folder: RunFolder, start: Start, point: ResumePoint) -> Verdict | None:
    async with job.staged(rank=highest_rank(start.first)) as stage:
        incumbent = await start.adapter(stage)
        with begun(job, stage, folder, incumbent, point) as trackers:
            course = await run_training(job, stage, folder, trackers, incumbent, point)
            if not job.config.gate.enabled:
                if course.position.collapsed:
                    earlier = f"Earlier checkpoints are in {folder.checkpoints}."
                    raise RunError(f"The collapsed model was not merged. {earlier}")
                return None
            verdict = folder.read_verdict() or await _gate(job, stage, folder, incumbent, course.learner.adapter)
            trackers.verdict(verdict.to_json())
            return verdict


async def _gate(job: Job, stage: Stage, folder: RunFolder, start: Adapter, candidate: Adapter) -> Verdict:
    incumbent = Entrant("the starting model", stage, start)
    if is_extension := folder.candidate.exists():
        incumbent = Entrant("the promoted model", stage, await stage.read_adapter(folder.adapter))
    before, after = await examine(job, [incumbent, Entrant("the trained model", stage, candidate)])
    verdict = await judge(job, before, after, folder)
    if is_extension:
        verdict = replace(verdict, notes=(*verdict.notes, EARLIER_PROMOTION))
    folder.write_verdict(verdict, job.confirm.transcripts(before.sheet, after.sheet))
    return verdict
