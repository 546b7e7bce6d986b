"""`pawl train` and `pawl sft`: the warm start if there is one, then GRPO, the gate and the merge."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pawl.commands.audit import quick_audit
from pawl.commands.evidence import gate_trained, warm_start_verdict
from pawl.commands.export import write_merged
from pawl.commands.pilot import with_sized_answers
from pawl.commands.setup import Job, Rewards, Rows, open_agent, open_job
from pawl.config.envs import ServerEnv
from pawl.config.load import ConfigSource
from pawl.envs.load import Sources, load_envs
from pawl.errors import InputError, RunError
from pawl.evaluation.evaluate import EvalModel
from pawl.evaluation.verdict import Verdict
from pawl.files import remove_folder, write_text
from pawl.model.lora import Adapter, highest_rank
from pawl.runs.checkpoint import TrainState
from pawl.runs.folder import RunFolder
from pawl.runs.hub import check_push, push_run
from pawl.runs.logs import read_metrics
from pawl.runs.report.page import leave_report
from pawl.runs.resume import ResumePoint, Settings, find_resume_point, load_settings
from pawl.runs.trackers import Trackers, check_trackers, open_trackers
from pawl.runtime.frozen import FrozenModels
from pawl.runtime.model import ModelRuntime, on_first_rank, open_runtime
from pawl.runtime.spec import ModelSpec
from pawl.text import count
from pawl.threads import EventLoop
from pawl.training.checkpointer import Checkpointer, begin_run, claimed_and_reported, first_adapter
from pawl.training.distributed.rpc import Workers
from pawl.training.grpo import Grpo
from pawl.training.hooks import GivenHooks, Hook
from pawl.training.loop import AfterStep, train_loop
from pawl.training.sft import WarmStart, plan_warm_start
from pawl.training.watch import Watcher
from pawl.usercode import IN_MEMORY

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    adapter: Path
    """The one that was promoted last, or else the one that was trained."""
    model: Path | None
    """The same, merged. None if the gate has promoted nothing, or `run.merge` is off."""
    verdict: Verdict | None
    """On what this command trained. None if the gate is off."""
    candidate: Path | None = None
    """What an extension trained, if that did not replace the promoted model."""
    history: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """Each step's line in `metrics.jsonl`."""
    warm_start: Verdict | None = None
    """If GRPO was not promoted: the warm start against the original model."""


def train(
    config: ConfigSource,
    *overrides: str,
    resume: bool = False,
    rewards: Rewards = None,
    metrics: Rewards = None,
    rows: Rows = None,
    eval_rows: Rows = None,
    callbacks: Sequence[Hook] | None = None,
    advantage: Hook | None = None,
    loss: Hook | None = None,
) -> TrainResult:
    """Train an adapter, gate it against the model that it started from, and merge it if it is promoted.

    `config` is a YAML file or a mapping, and each override is a `section.key=value`. The other arguments are objects
    that stand in for `rewards`, `gate.metrics`, `data.train` and `data.eval`, and for the settings of `train` with the
    last three's names.
    """
    given, hooks = (rewards, metrics, rows, eval_rows), GivenHooks(callbacks, advantage, loss)

    def run(workers: Workers | None) -> TrainResult:
        with open_job(config, overrides, *given, trains=True, resume=resume, hooks=hooks) as job:
            job, folder = replace(job, workers=workers), RunFolder(job.config.run_dir)
            start = prepare(job)
            with claimed_and_reported(folder, "train", resume):
                _replace_promoted(job, folder)  # a kill may have come between the verdict and the merge
                verdict = job.loop.run(_train_and_gate(job, folder, start, resume_point(job, folder, TrainState())))
                _replace_promoted(job, folder)
                if job.config.run.merge and (verdict is None or folder.read_promotion()) and not folder.model.exists():
                    write_merged(folder.adapter, folder.model, job.spec.base)
        push_run(job.config)
        model, candidate = (path if path.exists() else None for path in (folder.model, folder.candidate))
        history, warm_start = read_metrics(folder.path), verdict and warm_start_verdict(folder)
        return TrainResult(folder.path, folder.adapter, model, verdict, candidate, history, warm_start)

    return on_first_rank(run)


def _replace_promoted(job: Job, folder: RunFolder) -> None:
    """If an extension has been proven better. The old model goes only once the new one is whole."""
    if folder.candidate.exists() and (verdict := folder.read_verdict()) and verdict.promoted:
        if job.config.run.merge:
            write_merged(folder.candidate, folder.model, job.spec.base)
        else:
            remove_folder(folder.model)
        folder.adopt_candidate()


@dataclass(frozen=True)
class Start:
    """What GRPO starts from. That is also the KL reference, and the gate's incumbent."""

    first: Adapter
    warm_start: WarmStart | None

    async def adapter(self, runtime: ModelRuntime) -> Adapter:
        return await self.warm_start.run(runtime, self.first) if self.warm_start else self.first


def prepare(job: Job, engine_is_here: bool = True) -> Start:
    """The last checks before the weights load."""
    config = job.config
    if config.gate.enabled:
        job.require_held_out_rows("; or set gate.enabled: false")
    if job.workers and config.sampling.engine != "vllm-server":
        if config.train.shard_base:
            raise InputError("A sharded base cannot sample. Set sampling.engine: vllm-server.", "train.shard_base")
        if config.sampling.engine == "vllm-colocate":
            raise InputError("vllm-colocate runs in one process. With several, use vllm-server.", "sampling.engine")
    if job.workers and str(config.train.loss).startswith(IN_MEMORY):
        raise InputError(
            "Every rank loads the loss for itself. Put it in a file, and name it as file.py:function.", "train.loss"
        )
    check_trackers(config)
    warm_start = plan_warm_start(job.settings, job.spec, job.splits) if config.sft else None
    start = Start(first_adapter(config, job.spec), warm_start)
    if engine_is_here:
        job.loop.run(job.check_engine(highest_rank(start.first), training=True))
    check_push(config)
    return start


def resume_point(job: Job, folder: RunFolder, beginning: TrainState) -> ResumePoint:
    point = find_resume_point(folder, job.config, job.splits.hashes(), job.spec.base.revision, job.total_steps)
    return point or ResumePoint(None, beginning)


@contextmanager
def begun(job: Job, runtime: ModelRuntime, folder: RunFolder, start: Adapter, point: ResumePoint) -> Iterator[Trackers]:
    begin_run(job.settings, runtime, folder, "train", job.splits.hashes(), start)
    if point.outdates_verdict:
        folder.withdraw_verdict()
    with open_trackers(job.config, folder.path, point.state.step) as trackers:
        yield trackers


async def run_grpo(
    job: Job,
    runtime: ModelRuntime,
    folder: RunFolder,
    trackers: Trackers,
    start: Adapter,
    point: ResumePoint,
    after_step: AfterStep | None = None,
    pause_at: int | None = None,
) -> Checkpointer:
    config, splits = job.config, job.splits
    watched = f" and {len(splits.watch):,} to watch" if splits.watch else ""
    message = "Training for %s on %s rows, with %s held out to confirm%s."
    log.info(message, count(job.total_steps, "step"), f"{len(splits.train):,}", f"{len(job.confirm.rows):,}", watched)
    run = await runtime.model_thread(
        Checkpointer, config, config.train, job.total_steps, runtime, folder, trackers, start, point, job.hooks.loss
    )
    run.pause_at = pause_at
    if point.state == TrainState():
        findings = await quick_audit(job, EvalModel(runtime, start))
        if findings:
            write_text(folder.audit, json.dumps(findings, indent=2) + "\n")
    actor, watcher = job.actor(runtime, "policy"), Watcher(job.watch, run, start)
    gate_rows = 2 * job.confirm.size if config.gate.enabled and not pause_at else 0
    grpo = Grpo(run, splits.train, actor, job.scorer, watcher, job.hooks, job.frozen.usage, gate_rows)
    await train_loop(grpo, run, after_step)
    if run.state.stopped:
        log.warning("Stopped early, after step %d. %s", run.state.step, run.state.stopped)
    return run


async def _train_and_gate(job: Job, folder: RunFolder, start: Start, point: ResumePoint) -> Verdict | None:
    async with job.load_model(highest_rank(start.first)) as runtime:
        incumbent = await start.adapter(runtime)
        job, runtime = await with_sized_answers(job, runtime, [incumbent])
        with begun(job, runtime, folder, incumbent, point) as trackers:
            run = await run_grpo(job, runtime, folder, trackers, incumbent, point)
            if not job.config.gate.enabled:
                if run.state.collapsed:
                    earlier = f"Earlier checkpoints are in {folder.checkpoints}."
                    raise RunError(f"The collapsed model was not merged. {earlier}")
                return None
            verdict = folder.read_verdict() or await gate_trained(
                job, runtime, [folder], incumbent, "the trained model"
            )
            trackers.verdict(verdict.to_json())
            return verdict


@dataclass(frozen=True)
class SftResult:
    run_dir: Path
    adapter: Path


def sft(config: ConfigSource, *overrides: str, resume: bool = False) -> SftResult:
    """Train an adapter on the demonstrations in `sft.data`. `train` with the same config then starts from it."""

    async def fit(spec: ModelSpec, warm_start: WarmStart, first: Adapter, workers: Workers | None) -> None:
        async with open_runtime(spec, workers=workers, shard_base=warm_start.config.train.shard_base) as runtime:
            await warm_start.run(runtime, first)

    def run(workers: Workers | None) -> SftResult:
        with EventLoop() as loop:
            spec, warm_start, first = prepare_sft(load_settings(config, overrides, resume, "sft"), loop)
            folder = warm_start.folder
            folder.refuse_if_taken("sft", resume)
            try:
                loop.run(fit(spec, warm_start, first, workers))
            finally:
                if folder.manifest:
                    leave_report(folder.path)
        return SftResult(folder.path, folder.adapter)

    return on_first_rank(run)


def prepare_sft(settings: Settings, loop: EventLoop) -> tuple[ModelSpec, WarmStart, Adapter]:
    """All that `pawl sft` checks before the weights load. The adapter is the one that it starts from."""
    config, folder = settings.config, RunFolder(settings.config.run_dir)
    if config.sft is None:
        raise InputError("The config has no warm start. Add one, such as sft: {data: demonstrations.jsonl}.")
    check_trackers(config)
    spec, splits = ModelSpec.of(config.model, config.sampling, now=folder.template_time), None
    if config.data.train is not None or isinstance(config.env, ServerEnv):  # GRPO is to follow, with held-out rows
        sources = Sources(None, None, [metric.data for metric in config.gate.metrics if metric.data])
        _, splits = load_envs(config, sources, FrozenModels(spec).open_chat, open_agent, loop, folder.has_exact_splits)
        spec = replace(spec, tools=splits.train[0].tools)
    return spec, plan_warm_start(settings, spec, splits), first_adapter(config, spec)
