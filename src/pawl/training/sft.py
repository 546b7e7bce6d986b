"""The supervised warm start. It has a run folder of its own, inside that of the run that follows it."""

import hashlib
import json
import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pawl.config.schema import Config, SftConfig
from pawl.data.keys import likenesses, prompt_key
from pawl.data.prompts import Demonstration, Templating, read_demonstrations
from pawl.data.splits import Splits
from pawl.errors import InputError, RunError
from pawl.model.loading import context_length
from pawl.model.lora import Adapter
from pawl.model.renderer import SftTokenizer
from pawl.runs.checkpoint import TrainState
from pawl.runs.folder import RunFolder
from pawl.runs.report.live import warm_start_kept_current
from pawl.runs.resume import ResumePoint, Settings, check_resume, find_resume_point
from pawl.runs.trackers import open_trackers
from pawl.runtime.model import ModelRuntime
from pawl.runtime.spec import ModelSpec
from pawl.seeds import row_index
from pawl.training.checkpointer import Checkpointer, StepBatch, begin_run
from pawl.training.loop import train_loop
from pawl.training.packing import Example
from pawl.types import Row

log = logging.getLogger(__name__)


_MAX_IDLE_STEPS = 20


class Sft:
    def __init__(self, run: Checkpointer, examples: Sequence[Example], rows_per_step: int) -> None:
        self._run, self._examples, self._size = run, examples, rows_per_step

    async def begin(self) -> None:
        log.info("Warm start: %d steps on %s demonstrations.", self._run.total_steps, f"{len(self._examples):,}")

    async def next_batch(self) -> StepBatch:
        self._started = time.perf_counter()
        first, seed = self._run.state.next_draw, self._run.config.train.seed
        indices = [row_index(draw, len(self._examples), seed) for draw in range(first, first + self._size)]
        return StepBatch([self._examples[index] for index in indices], draws=self._size)

    def costs(self) -> dict[str, float]:
        return {"step_seconds": time.perf_counter() - self._started}

    async def review(self, metrics: Mapping[str, Any]) -> None:
        if self._run.state.idle_steps >= min(_MAX_IDLE_STEPS, self._run.total_steps):
            raise RunError("The gradient is not finite. Try model.dtype: float32, or a lower sft.learning_rate.")

    async def finish(self) -> None:
        pass

    async def aclose(self) -> None:
        pass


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

    async def run(self, runtime: ModelRuntime, start: Adapter) -> Adapter:
        """Take the steps that are still to be taken, if any, and return the result."""
        folder, config = self.folder, self.config
        if folder.manifest.get("status") == "finished":
            log.info("The warm start in %s is done.", folder.path)
            return await runtime.read_adapter(folder.adapter)
        with folder.claimed("sft", resume=True), warm_start_kept_current(folder):
            point = find_resume_point(folder, config, self.hashes, runtime.spec.base.revision, self.total_steps)
            point = point or ResumePoint(None, TrainState())
            begin_run(Settings(config, self.written), runtime, folder, "sft", self.hashes, start)
            named = config.changed(run={"name": f"{config.run.name}-sft"})
            with open_trackers(named, folder.path, point.state.step) as trackers:
                run = await runtime.model_thread(
                    Checkpointer, config, self.settings, self.total_steps, runtime, folder, trackers, start, point
                )
                run.history |= self.history
                await train_loop(Sft(run, self.examples, self.settings.rows_per_step), run)
        return await runtime.read_adapter(folder.adapter)


def plan_warm_start(loaded: Settings, spec: ModelSpec, splits: Splits | None) -> WarmStart:
    """Read and check all that needs no weights."""
    config, settings = loaded.config, loaded.config.sft
    assert settings is not None
    templating = Templating(config.constants, tools=spec.tools, prefill=config.data.prefill)
    demonstrations = read_demonstrations(settings, config.data, templating)
    if splits:
        demonstrations = _not_held_out(demonstrations, splits, RunFolder(config.run_dir).has_exact_splits)
    digest = hashlib.sha256()
    for one in demonstrations:
        digest.update(json.dumps([one.row.messages, one.replies], default=str).encode())
    examples = _examples(demonstrations, settings, spec)
    history = {key for one in demonstrations for key in likenesses(one.row)}
    warm_start = WarmStart(config, settings, examples, {"sft": digest.hexdigest()}, loaded.written, history)
    folder = warm_start.folder
    if folder.manifest and not folder.failed_at_once():
        check_resume(folder, config, warm_start.hashes, spec.base.revision)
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


def _examples(demonstrations: list[Demonstration], settings: SftConfig, spec: ModelSpec) -> list[Example]:
    """A row that is too long is dropped: cut short, it would teach the model not to finish."""
    tokenizer = SftTokenizer(spec.renderer, spec.settings)
    limit = min(settings.max_length or 2**31, context_length(spec.meta_model) or 2**31)
    examples = []
    for one in demonstrations:
        try:
            turns = tuple(tokenizer.turns(one.row.messages, one.replies, one.row.tools))
        except InputError as error:
            raise InputError(str(error), one.row.place) from None
        if max(len(turn.prompt_ids) + len(turn.sampled_ids) for turn in turns) <= limit:
            examples.append(Example(turns, (1.0,) * len(turns)))
    if not examples:
        raise InputError(f"Every demonstration is over {limit} tokens. Shorten them, or raise sft.max_length.")
    if dropped := len(demonstrations) - len(examples):
        log.warning("Dropped %d of %d demonstrations, which are over %d tokens.", dropped, len(demonstrations), limit)
    return examples
