"""`pawl train`: GRPO, then the gate, then the merge."""

import logging
import platform
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pawl import threads
from pawl.config.load import dump_config
from pawl.errors import RunError
from pawl.files import write_text
from pawl.jobs.export import write_merged
from pawl.jobs.gate import Entrant, examine, judge, leak_into
from pawl.jobs.job import ConfigSource, Job, Rewards, Rows, open_job
from pawl.jobs.stage import Stage
from pawl.jobs.trainer import Trainer
from pawl.model import hardware
from pawl.model.lora import Adapter, fresh_adapter, highest_rank
from pawl.model.targets import choose_targets
from pawl.runs.checkpoints import Position
from pawl.runs.folder import RunFolder, now
from pawl.runs.resume import ResumePoint, find_resume_point
from pawl.verdict.record import Verdict
from pawl.version import __version__

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    run_dir: Path
    adapter: Path
    model: Path | None
    """The merged model. None if the gate did not promote it, or `run.merge` is off."""
    verdict: Verdict | None
    """None if the gate is off."""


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
    with open_job(config, overrides, rewards, metrics, rows, eval_rows) as job:
        if job.config.gate.enabled:
            job.require_held_out_rows("; or set gate.enabled: false")
        start, folder = starting_adapter(job), RunFolder(job.config.run_dir)
        with folder.claimed("train", resume):
            verdict = threads.run(_train_and_gate(job, folder, start, resume_point(job, folder, Position())))
            if job.config.run.merge and (verdict is None or verdict.promoted) and not folder.model.exists():
                write_merged(folder.adapter, folder.model, job.blueprint.base)
    return Result(folder.path, folder.adapter, folder.model if folder.model.exists() else None, verdict)


def starting_adapter(job: Job) -> Adapter:
    config = job.config
    if config.model.adapter and (leak := leak_into(job.confirm, config.model.adapter)):
        log.warning("%s The scores of both models will flatter them.", leak)

    def build() -> Adapter:
        if config.model.adapter:
            return job.blueprint.read_adapter(config.model.adapter)
        layers = choose_targets(job.blueprint.skeleton, config.lora.target_modules)
        return fresh_adapter(layers, config.lora.r, config.lora.alpha, config.train.seed)

    return threads.on_passing_thread(build)


def resume_point(job: Job, folder: RunFolder, beginning: Position) -> ResumePoint:
    point = find_resume_point(folder, job.config, job.splits.hashes(), job.blueprint.base.revision, job.total_steps)
    return point or ResumePoint(None, beginning)


async def run_training(job: Job, stage: Stage, folder: RunFolder, start: Adapter, point: ResumePoint) -> Trainer:
    """Train to the end, and leave the adapter in the folder."""
    begin_run(job, stage, folder, "train")
    if point.outdates_verdict:
        folder.withdraw_verdict()
    splits = job.splits
    log.info(
        "Training for %d steps on %s rows, with %s held out to confirm%s.",
        job.total_steps,
        f"{len(splits.train):,}",
        f"{len(splits.confirm):,}",
        f" and {len(splits.watch):,} to watch" if splits.watch else "",
    )
    trainer = await stage.worker(Trainer, job, stage, folder, start, point)
    await trainer.run()
    position = trainer.position
    if position.stopped:
        log.warning("Stopped early, after step %d. %s", position.step, position.stopped)
    if position.step != point.position.step or folder.manifest.get("steps") != position.step:
        folder.withdraw_verdict()
        await stage.worker(trainer.save_adapter)
    folder.record(steps=position.step, next_draw=position.next_draw, stopped=position.stopped)
    return trainer


def begin_run(job: Job, stage: Stage, folder: RunFolder, command: str) -> None:
    policy, base = stage.policy, stage.blueprint.base
    libraries: dict[str, Any] = {name: version(name) for name in ("torch", "transformers", "tokenizers")}
    folder.record(
        command=command,
        status="running",
        reason=None,
        started=folder.manifest.get("started", now()),
        versions={"pawl": __version__, "python": platform.python_version(), **libraries},
        hardware={"device": hardware.describe(policy.device), "dtype": hardware.dtype_name(policy.dtype)},
        model={"name": base.name, "revision": base.revision, "path": "fast" if policy.shares_prefixes else "plain"},
        data=job.splits.hashes(),
    )
    write_text(folder.config, dump_config(job.config))


async def _train_and_gate(job: Job, folder: RunFolder, start: Adapter, point: ResumePoint) -> Verdict | None:
    async with job.staged(rank=highest_rank(start)) as stage:
        trainer = await run_training(job, stage, folder, start, point)
        if not job.config.gate.enabled:
            if trainer.position.collapsed:
                raise RunError(f"The collapsed model was not merged. Earlier checkpoints are in {folder.checkpoints}.")
            return None
        if (verdict := folder.read_verdict()) is None:
            models = {"the starting model": start, "the trained model": trainer.learner.adapter}
            before, after = await examine(job.confirm, [Entrant(who, stage, model) for who, model in models.items()])
            verdict = await judge(job.confirm, before, after, job.config.gate.alpha)
            if looks := folder.manifest.get("gates", 0):
                note = f"This is look {looks + 1} at the same held-out rows, so the gate's error rate no longer holds."
                verdict = replace(verdict, notes=(f"{note} `pawl improve` keeps it over rounds.", *verdict.notes))
            folder.write_verdict(verdict)
            folder.record(gates=looks + 1)
        return verdict
