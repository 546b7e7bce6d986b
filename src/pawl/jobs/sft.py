"""`pawl sft`: the supervised warm start. It has a run folder of its own, inside that of the run that follows it."""

import hashlib
import json
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pawl import threads
from pawl.config.envs import ServerEnv
from pawl.config.load import ConfigSource
from pawl.config.settings import Config, SftConfig
from pawl.data.demonstrations import Demonstration, read_demonstrations
from pawl.data.keys import likenesses, prompt_key
from pawl.data.prompts import Templating
from pawl.data.splits import Splits
from pawl.episode import Row
from pawl.errors import InputError, RunError
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.course import Course, begin_run, first_adapter
from pawl.jobs.frozen import FrozenModels
from pawl.jobs.launch import on_first_rank
from pawl.jobs.stage import Stage, open_stage
from pawl.jobs.worlds import Sources, open_world
from pawl.learn.packing import Example
from pawl.model.imitation import Imitator
from pawl.model.loading import context_length
from pawl.model.lora import Adapter
from pawl.ranks.calls import Followers
from pawl.runs.checkpoints import Position
from pawl.runs.folder import RunFolder
from pawl.runs.report.page import leave_report
from pawl.runs.resume import ResumePoint, check_resume, find_resume_point
from pawl.runs.settings import Settings, load_settings
from pawl.runs.trackers import check_trackers, open_trackers
from pawl.seeds import row_index

log = logging.getLogger(__name__)

_MAX_IDLE_STEPS = 20


@dataclass(frozen=True)
class Result:
    run_dir: Path
    adapter: Path


def sft(config: ConfigSource, *overrides: str, resume: bool = False) -> Result:
    """Train an adapter on the demonstrations in `sft.data`. `train` with the same config then starts from it."""

    def run(followers: Followers | None) -> Result:
        blueprint, warm_start, first = prepare_alone(load_settings(config, overrides, resume, "sft"))
        (folder := warm_start.folder).refuse_if_taken("sft", resume)
        try:
            threads.run(_train_alone(warm_start, blueprint, first, followers))
        finally:
            if folder.manifest:
                leave_report(folder.path)
        return Result(folder.path, folder.adapter)

    return on_first_rank(run)


@dataclass(frozen=True)
class WarmStart:
    config: Config
    settings: SftConfig
    examples: Sequence[Example]
    hashes: dict[str, str]
    written: dict[str, Any] | None
    """See `Settings`."""
    history: set[bytes]
    """The keys of its rows."""

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.run_dir).warm_start()

    @property
    def total_steps(self) -> int:
        settings = self.settings
        return settings.max_steps or math.ceil(settings.num_train_epochs * len(self.examples) / settings.rows_per_step)

    async def run(self, stage: Stage, start: Adapter) -> Adapter:
        """Take the steps that are still to be taken, if any, and return the result."""
        folder, config = self.folder, self.config
        if folder.manifest.get("status") == "finished":
            log.info("The warm start in %s is done.", folder.path)
            return await stage.read_adapter(folder.adapter)
        with folder.claimed("sft", resume=True):
            point = find_resume_point(folder, config, self.hashes, stage.blueprint.base.revision, self.total_steps)
            point = point or ResumePoint(None, Position())
            begin_run(Settings(config, self.written), stage, folder, "sft", self.hashes, start)
            log.info("Warm start: %d steps on %s demonstrations.", self.total_steps, f"{len(self.examples):,}")
            named = config.model_copy(update={"run": config.run.model_copy(update={"name": f"{config.run.name}-sft"})})
            with open_trackers(named, folder.path, point.position.step) as trackers:
                course = await stage.worker(
                    Course, config, self.settings, self.total_steps, stage, folder, trackers, start, point
                )
                course.history |= self.history
                async with course.losing_nothing():
                    while not course.is_over:
                        await stage.worker(self._step, course)
                        await course.checkpoint_if_due()
                await stage.worker(course.finish)
        return await stage.read_adapter(folder.adapter)

    def _step(self, course: Course) -> None:
        started, before, rows = time.perf_counter(), course.position, len(self.examples)
        draws = range(before.next_draw, before.next_draw + self.settings.rows_per_step)
        batch = [self.examples[row_index(draw, rows, self.config.train.seed)] for draw in draws]
        report = course.learner.imitate(batch, course.rate, course.seed)
        idle = before.idle_steps + 1 if report.grad_norm is None else 0
        seconds = {"step_seconds": time.perf_counter() - started}
        course.announce(course.end_step(report, seconds, next_draw=draws.stop, idle_steps=idle))
        if idle >= min(_MAX_IDLE_STEPS, self.total_steps):
            raise RunError("The gradient is not finite. Try model.dtype: float32, or a lower sft.learning_rate.")


def prepare_alone(loaded: Settings) -> tuple[Blueprint, WarmStart, Adapter]:
    """All that `pawl sft` checks before the weights load. The adapter is the one that it starts from."""
    if (config := loaded.config).sft is None:
        raise InputError("The config has no warm start. Add one, such as sft: {data: demonstrations.jsonl}.")
    check_trackers(config)
    blueprint = Blueprint.of(config.model, config.sampling, now=RunFolder(config.run_dir).template_time)
    if splits := _splits(config, blueprint):
        blueprint = replace(blueprint, tools=splits.train[0].tools)
    return blueprint, plan_warm_start(loaded, blueprint, splits), first_adapter(config, blueprint)


def plan_warm_start(loaded: Settings, blueprint: Blueprint, splits: Splits | None) -> WarmStart:
    """Read and check all that needs no weights."""
    config, settings = loaded.config, loaded.config.sft
    assert settings is not None
    demonstrations = read_demonstrations(settings, config.data, Templating(config.constants, tools=blueprint.tools))
    if splits:
        demonstrations = _not_held_out(demonstrations, splits, RunFolder(config.run_dir).has_exact_splits)
    digest = hashlib.sha256()
    for one in demonstrations:
        digest.update(json.dumps([one.row.messages, one.replies], default=str).encode())
    examples = _examples(demonstrations, settings, blueprint)
    history = {key for one in demonstrations for key in likenesses(one.row)}
    warm_start = WarmStart(config, settings, examples, {"sft": digest.hexdigest()}, loaded.written, history)
    if (folder := warm_start.folder).manifest and not folder.failed_at_once():
        check_resume(folder, config, warm_start.hashes, blueprint.base.revision)
    return warm_start


def _not_held_out(demonstrations: list[Demonstration], splits: Splits, exact: bool) -> list[Demonstration]:
    """An opening that training rows have too, as in a guessing game, gives nothing away."""

    def keys(*rows: Row) -> set[bytes]:
        openings = [replace(row, identity=None) for row in rows]
        return {key for row in openings for key in ([prompt_key(row)] if exact else likenesses(row))}

    held_out = keys(*splits.rows[len(splits.train) :]) - keys(*splits.train)
    kept = [one for one in demonstrations if held_out.isdisjoint(keys(one.row))]
    if not kept:
        raise InputError("Every demonstration has the prompt of a held-out row. Hold out other rows.", "sft.data")
    if dropped := len(demonstrations) - len(kept):
        log.warning("Dropped %d of %d demonstrations, whose prompts are held out.", dropped, len(demonstrations))
    return kept


def _examples(demonstrations: list[Demonstration], settings: SftConfig, blueprint: Blueprint) -> list[Example]:
    """A row that is too long is dropped: cut short, it would teach the model not to finish."""
    imitator = Imitator(blueprint.prompter.renderer, blueprint.settings)
    limit = min(settings.max_length or 2**31, context_length(blueprint.skeleton) or 2**31)
    examples = []
    for one in demonstrations:
        try:
            turns = tuple(imitator.turns(one.row.messages, one.replies, one.row.tools))
        except InputError as error:
            raise InputError(str(error), one.row.place) from None
        if max(len(turn.prompt_ids) + len(turn.sampled_ids) for turn in turns) <= limit:
            examples.append(Example(turns, (1.0,) * len(turns)))
    if not examples:
        raise InputError(f"Every demonstration is over {limit} tokens. Shorten them, or raise sft.max_length.")
    if dropped := len(demonstrations) - len(examples):
        log.warning("Dropped %d of %d demonstrations, which are over %d tokens.", dropped, len(demonstrations), limit)
    return examples


def _splits(config: Config, blueprint: Blueprint) -> Splits | None:
    """The rows of the GRPO run that is to follow, if the config has one."""
    if config.data.train is None and not isinstance(config.env, ServerEnv):
        return None
    sources = Sources(None, None, [spec.data for spec in config.gate.metrics if spec.data])
    return open_world(config, sources, FrozenModels(blueprint).open_chat)[1]


async def _train_alone(
    warm_start: WarmStart, blueprint: Blueprint, first: Adapter, followers: Followers | None
) -> None:
    async with open_stage(blueprint, followers=followers, shard_base=warm_start.config.train.shard_base) as stage:
        await warm_start.run(stage, first)
