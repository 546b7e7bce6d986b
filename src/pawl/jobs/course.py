"""An adapter's way through a run folder: what GRPO and the supervised warm start have in common."""

import asyncio
import logging
import platform
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from pawl import threads
from pawl.config.load import dump_config
from pawl.config.settings import Config, OptimizerSettings
from pawl.errors import InputError
from pawl.files import room_kept, staged_folder, write_text
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.progress import Progress
from pawl.jobs.stage import Stage
from pawl.learn.learner import Learner, Report
from pawl.learn.schedule import learning_rate
from pawl.model import hardware
from pawl.model.adapter_files import load_adapter, save_adapter
from pawl.model.lora import Adapter, digest, fresh_adapter, tensors
from pawl.model.targets import choose_targets
from pawl.runs.checkpoints import OPTIMIZER_FILE, save_checkpoint
from pawl.runs.code import code_hashes
from pawl.runs.folder import RunFolder, now
from pawl.runs.history import read_history, write_history
from pawl.runs.logs import Logs, log_sizes
from pawl.runs.report.page import leave_report
from pawl.runs.resume import ResumePoint
from pawl.runs.saved_model import TEMPLATE_FILE, note_for, write_note
from pawl.runs.settings import Settings
from pawl.runs.trackers import Trackers
from pawl.seeds import derive_seed
from pawl.version import __version__

log = logging.getLogger(__name__)


def first_adapter(config: Config, blueprint: Blueprint) -> Adapter:
    """`model.adapter`, or else one that changes nothing yet."""

    def build() -> Adapter:
        if config.model.adapter:
            return blueprint.read_adapter(config.model.adapter)
        layers = choose_targets(blueprint.skeleton, config.lora.target_modules)
        return fresh_adapter(layers, config.lora.r, config.lora.alpha, config.train.seed)

    return threads.on_passing_thread(build)


@contextmanager
def claimed_and_reported(folder: RunFolder, command: str, resume: bool) -> Iterator[None]:
    """However the run ends, `report.html` then says so."""
    with ExitStack() as afterwards, folder.claimed(command, resume):
        try:
            yield
        finally:
            if folder.manifest or folder.warm_start().manifest:  # if only that has begun, the report is its own
                afterwards.callback(leave_report, folder.path)


def begin_run(
    settings: Settings, stage: Stage, folder: RunFolder, command: str, hashes: Mapping[str, str], start: Adapter
) -> None:
    config, policy, base = settings.config, stage.policy, stage.blueprint.base
    is_fresh = not config.model.adapter and (command == "sft" or not config.sft)
    began_from = None if is_fresh else digest(start)
    earlier = {} if folder.failed_at_once() else folder.manifest
    if earlier.get("start", began_from) != began_from:
        cause = "The adapter or warm start that this run began from has changed, and it is the gate's incumbent."
        raise InputError(f"{cause} Restore it, or choose another run.dir.", str(folder.path))
    libraries: dict[str, Any] = {name: version(name) for name in ("torch", "transformers", "tokenizers")}
    folder.record(
        written=earlier.get("written") if folder.config.exists() else settings.written,
        command=command,
        status="running",
        reason=None,
        started=earlier.get("started", now()),
        versions={"pawl": __version__, "python": platform.python_version(), **libraries},
        hardware={
            "device": hardware.describe(policy.device),
            "dtype": hardware.dtype_name(policy.dtype),
            "kernels": policy.kernels.name,
        },
        model={"name": base.name, "revision": base.revision, "path": "fast" if policy.shares_prefixes else "plain"},
        data=hashes,
        splits="exact" if RunFolder(config.run_dir).has_exact_splits else "alike",
        template_time=stage.blueprint.prompter.renderer.now.isoformat(),
        start=began_from,
        code=code_hashes(config) if command != "sft" else {},
    )
    write_text(folder.config, dump_config(config))  # second, as a folder with files and no run.json is not taken
    if settings.written not in (None, folder.manifest["written"]):
        folder.record(written=settings.written)  # last, so that a kill cannot lose an edit of the file


class Course:
    """Build it on the model's thread. Only that thread takes a step, so an interrupt never splits one."""

    def __init__(
        self,
        config: Config,
        settings: OptimizerSettings,
        total_steps: int,
        stage: Stage,
        folder: RunFolder,
        trackers: Trackers,
        start: Adapter,
        point: ResumePoint,
    ) -> None:
        """`start` is what the run began from, even if it now goes on from a checkpoint."""
        self._config, self._settings, self._total_steps = config, settings, total_steps
        self._stage, self._folder, self._trackers = stage, folder, trackers
        checkpoint = point.checkpoint
        adapter = load_adapter(checkpoint, stage.policy.model) if checkpoint else start
        self.learner = Learner(stage.policy, adapter, start, config, settings, stage.backprop)
        if checkpoint and checkpoint != folder.latest_adapter:
            self.learner.optimizer.load(checkpoint / OPTIMIZER_FILE)
        self.position = self._saved = self._resumed = point.position
        warm_start = RunFolder(config.run_dir).warm_start().adapter if config.sft else None
        self.history = read_history(checkpoint or config.model.adapter, config.model.name, warm_start)
        """The keys of all the rows that the adapter has been trained on."""
        self._logs = Logs(folder.path, self.position.log_sizes)
        self._recent_seconds: deque[float] = deque(maxlen=20)
        self._updates_logged = 0
        self._log_metrics()

    @property
    def is_over(self) -> bool:
        return self.position.step >= self._total_steps or bool(self.position.stopped)

    @property
    def rate(self) -> float:
        """For the step under way, as is `seed`."""
        return learning_rate(self._settings, self.position.step + 1, self._total_steps)

    @property
    def seed(self) -> int:
        return derive_seed(self._config.train.seed, "dropout", self.position.step + 1)

    def log(self, name: str, lines: Sequence[Mapping[str, Any]]) -> None:
        self._logs.append(name, lines)
        self._trackers.append(name, lines)

    def move(self, **changes: Any) -> None:
        """From here on, a checkpoint keeps what has been logged."""
        self.position = replace(self.position, log_sizes=log_sizes(self._folder.path), **changes)

    def end_step(self, report: Report, metrics: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
        """Log the step's line, which this returns, and move past it."""
        step = self.position.step + 1
        if report.grad_norm is None:
            log.warning("The gradient of step %d was not finite, so it was not applied.", step)
        line = {
            "step": step,
            **metrics,
            "loss": report.loss,
            "grad_norm": report.grad_norm,
            "learning_rate": self.rate,
            "trained_tokens": report.trained_tokens,
            "peak_memory_gb": hardware.peak_memory(self._stage.policy.device) / 1e9,
        }
        self.move(step=step, unlogged=line, **changes)  # first, so that a full disk does not cost the step
        self._updates_logged = self.learner.optimizer.updates
        self._log_metrics()
        return line

    def _log_metrics(self) -> None:
        if self.position.unlogged:
            self.log("metrics", [self.position.unlogged])
            self.move(unlogged=None)

    def announce(self, line: Mapping[str, Any], held_out: str | None = None, samples: tuple[str, ...] = ()) -> None:
        step, total = line["step"], self._total_steps
        self._recent_seconds.append(line["step_seconds"])
        if step % self._config.run.logging_steps == 0 or step == total:
            progress = Progress(line, total, fmean(self._recent_seconds) * (total - step), held_out, samples)
            log.info("%s", progress, extra={"progress": progress})

    async def checkpoint_if_due(self) -> None:
        if (every := self._config.run.save_steps) and self.position.step % every == 0:
            await self._stage.worker(self._checkpoint)

    @asynccontextmanager
    async def losing_nothing(self) -> AsyncIterator[None]:
        """If the block fails or is interrupted, a checkpoint holds the last whole step, unless the next altered it."""
        checkpoint_size = 12 * sum(tensor.numel() for tensor in tensors(self.learner.adapter)) + (4 << 20)
        try:
            with room_kept(self._folder.path / ".room-for-a-checkpoint", checkpoint_size):
                yield
        except (Exception, asyncio.CancelledError):
            try:
                if await threads.to_the_end(self._stage.worker(self._checkpoint)):
                    log.warning("Saved a checkpoint at step %d. Go on from it with --resume.", self.position.step)
            except OSError as error:
                log.warning("No checkpoint could be saved (%s). --resume goes on from the last one.", error.strerror)
            raise
        if self._config.run.save_steps or self.position.stopped:
            await self._stage.worker(self._checkpoint)

    def finish(self) -> None:
        """Leave the adapter in the folder, beside one that has been promoted."""
        position, folder = self.position, self._folder
        if position.step != self._resumed.step or folder.manifest.get("steps") != position.step:
            folder.withdraw_verdict()
            with staged_folder(folder.candidate if folder.read_promotion() else folder.adapter) as staged:
                self._write_adapter(staged)
                self._stage.blueprint.prompter.renderer.tokenizer.save_pretrained(staged)
        folder.record(
            steps=position.step,
            next_draw=position.next_draw,
            stopped=position.stopped,
            reward_span=position.reward_span,
        )

    def _checkpoint(self) -> bool:
        is_mid_step = self.learner.optimizer.updates != self._updates_logged
        if is_mid_step or self.position == self._saved or self.position.has_nothing_to_lose:
            return False

        def write(folder: Path) -> None:
            self._write_adapter(folder)
            self.learner.optimizer.save(folder / OPTIMIZER_FILE)

        # After an early stop, the older checkpoints may be the good ones.
        keep = None if self.position.stopped else self._config.run.save_total_limit
        save_checkpoint(self._folder.checkpoints, self.position, write, keep)
        self._saved = self.position
        return True

    def _write_adapter(self, folder: Path) -> None:
        base = (blueprint := self._stage.blueprint).base
        save_adapter(self.learner.adapter, folder, self._stage.policy.model, base)
        write_note(folder, note_for(self._config, base) | ({"tools": blueprint.tools} if blueprint.tools else {}))
        write_history(folder, self.history)
        if blueprint.template:
            write_text(folder / TEMPLATE_FILE, blueprint.template)
