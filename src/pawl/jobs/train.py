"""`pawl train`: GRPO, then the gate, then the merge."""

import logging
import platform
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pawl import threads
from pawl.config.load import dump_config
from pawl.errors import InputError, RunError
from pawl.files import write_text
from pawl.jobs.export import write_merged
from pawl.jobs.gate import examine, judge
from pawl.jobs.job import ConfigSource, Job, Rewards, Rows, open_job
from pawl.jobs.stage import Stage, open_stage
from pawl.jobs.trainer import Trainer
from pawl.model import hardware
from pawl.model.lora import Adapter, fresh_adapter
from pawl.model.targets import choose_targets
from pawl.runs.changes import check_resume
from pawl.runs.checkpoints import Position, newest_checkpoint
from pawl.runs.folder import RunFolder, now
from pawl.runs.logs import log_sizes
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
            verdict = threads.run(_train_and_gate(job, folder, start, find_resume_point(job, folder)))
            if job.config.run.merge and (verdict is None or verdict.promoted) and not folder.model.exists():
                write_merged(folder.adapter, folder.model, job.blueprint.base)
    return Result(folder.path, folder.adapter, folder.model if folder.model.exists() else None, verdict)


def starting_adapter(job: Job) -> Adapter:
    config = job.config

    def build() -> Adapter:
        if config.model.adapter:
            return job.blueprint.read_adapter(config.model.adapter)
        layers = choose_targets(job.blueprint.skeleton, config.lora.target_modules)
        return fresh_adapter(layers, config.lora.r, config.lora.alpha, config.train.seed)

    return threads.on_passing_thread(build)


@dataclass(frozen=True)
class ResumePoint:
    checkpoint: Path | None
    position: Position
    gate_changed: bool = False


def find_resume_point(job: Job, folder: RunFolder, first_draw: int = 0) -> ResumePoint:
    beginning = ResumePoint(None, Position(next_draw=first_draw))
    if not (manifest := folder.manifest):
        return beginning
    changed = check_resume(folder, job.config, job.splits.hashes(), job.blueprint.base.revision)
    found = newest_checkpoint(folder.checkpoints)
    if (trained := manifest.get("steps", 0)) > (found[1].step if found else 0):
        # Training reached its end without a checkpoint. The adapter is enough for the gate and the merge.
        if job.total_steps > trained:
            fix = "To train on, start a new run with model.adapter set to this folder."
            raise InputError(f"This run finished training, and kept no checkpoint. {fix}", str(folder.path))
        sizes = log_sizes(folder.path)
        found = folder.adapter, Position(trained, manifest["next_draw"], watched_step=trained, log_sizes=sizes)
    if found is None:
        log.info("There is no checkpoint, so the run starts again.")
        return beginning
    checkpoint, position = found
    log.info("Resuming after step %d.", position.step)
    if changed:  # the user may have removed the reason to stop
        position = replace(position, stopped=None, collapsed=False, idle_steps=0)
    return ResumePoint(checkpoint, position, any(key.startswith(("gate.", "rewards")) for key in changed))


async def run_training(job: Job, stage: Stage, folder: RunFolder, start: Adapter, point: ResumePoint) -> Trainer:
    """Train to the end, and leave the adapter in the folder."""
    begin_run(job, stage, folder, "train")
    if point.gate_changed:
        folder.withdraw_verdict()
    splits = job.splits
    log.info(
        "Training for %d steps on %s rows, with %s held out to confirm%s.",
        job.total_steps,
        f"{len(splits.train):,}",
        f"{len(splits.confirm):,}",
        f" and {len(splits.watch):,} to watch" if splits.watch else "",
    )
    trainer = await stage.worker(Trainer, job, stage, folder, start, point.checkpoint, point.position)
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
    async with open_stage(job.blueprint) as stage:
        trainer = await run_training(job, stage, folder, start, point)
        if not job.config.gate.enabled:
            if trainer.position.collapsed:
                raise RunError(f"The collapsed model was not merged. Earlier checkpoints are in {folder.checkpoints}.")
            return None
        if (verdict := folder.read_verdict()) is None:
            before = await examine(stage, job.confirm, start, "the starting model")
            after = await examine(stage, job.confirm, trainer.learner.adapter, "the trained model")
            verdict = judge(job.confirm, before, after, job.config.gate.alpha)
            if looks := folder.manifest.get("gates", 0):
                note = (
                    f"This is look {looks + 1} at the same held-out rows, which raises the chance of a false promotion."
                )
                verdict = replace(verdict, notes=(f"{note} `pawl improve` allows for that.", *verdict.notes))
            folder.write_verdict(verdict)
            folder.record(gates=looks + 1)
        return verdict
