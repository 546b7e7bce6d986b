"""A run's state in its folder, as training goes: its manifest, logs, checkpoints and final adapter."""

import asyncio
import logging
import platform
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from safetensors.torch import load_file, save

from pawl import threads
from pawl.config.load import dump_config
from pawl.config.schema import Config, OptimizerSettings
from pawl.errors import InputError
from pawl.files import room_kept, staged_folder, write_text
from pawl.model import hardware
from pawl.model.lora import Adapter, Lora, choose_targets, digest, fresh_adapter, load_adapter, save_adapter, tensors
from pawl.runs.checkpoint import BEST_FILE, OPTIMIZER_FILE, TrainState, save_checkpoint
from pawl.runs.folder import RunFolder, now
from pawl.runs.logs import Logs, Progress, log_sizes
from pawl.runs.report.live import kept_current
from pawl.runs.report.page import leave_report
from pawl.runs.resume import ResumePoint, Settings, code_hashes
from pawl.runs.saved_model import TEMPLATE_FILE, note_for, read_history, write_history, write_note
from pawl.runs.trackers import Trackers
from pawl.runtime.model import ModelRuntime
from pawl.runtime.spec import ModelSpec
from pawl.training.losses import UserLoss
from pawl.training.packing import Example
from pawl.training.step import Learner, StepReport
from pawl.training.step_size import adapted
from pawl.version import __version__

log = logging.getLogger(__name__)


def first_adapter(config: Config, spec: ModelSpec) -> Adapter:
    """`model.adapter`, or else one that changes nothing yet."""

    def build() -> Adapter:
        if config.model.adapter:
            return spec.read_adapter(config.model.adapter)
        layers = choose_targets(spec.meta_model, config.lora.target_modules)
        return fresh_adapter(layers, config.lora.r, config.lora.alpha, config.train.seed)

    return threads.on_passing_thread(build)


@contextmanager
def claimed_and_reported(
    folder: RunFolder, command: str, resume: bool, arguments: Sequence[str] = ()
) -> Iterator[None]:
    """`report.html` follows the run, and however that ends, it then says so.

    `arguments` are what a resume must repeat and the settings do not hold, such as `--rounds 3`.
    """
    with ExitStack() as afterwards, folder.claimed(command, resume):
        try:
            with kept_current(folder, command, arguments):
                yield
        finally:
            if folder.manifest or folder.warm_start().manifest:  # if only that has begun, the report is its own
                afterwards.callback(leave_report, folder.path)


def begin_run(
    settings: Settings,
    runtime: ModelRuntime,
    folder: RunFolder,
    command: str,
    hashes: Mapping[str, str],
    start: Adapter,
) -> None:
    config, policy, base = settings.config, runtime.policy, runtime.spec.base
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
        template_time=runtime.spec.renderer.now.isoformat(),
        start=began_from,
        code=code_hashes(config) if command != "sft" else {},
    )
    write_text(folder.config, dump_config(config))  # second, as a folder with files and no run.json is not taken
    if settings.written not in (None, folder.manifest["written"]):
        folder.record(written=settings.written)  # last, so that a kill cannot lose an edit of the file


@dataclass(frozen=True)
class StepBatch:
    """What one step learns from, and what the run records of it."""

    examples: Sequence[Example]
    draws: int
    """How many rows were drawn for it."""
    row_keys: Collection[bytes] = ()
    rewards: Sequence[float] = ()
    work: float = 0.0
    """See `WatchState`."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    rollouts: Sequence[Mapping[str, Any]] = ()
    """Lines for `rollouts.jsonl`."""
    samples: tuple[str, ...] = ()
    """Answers to show in the terminal."""


class Checkpointer:
    """Build it on the model's thread. Only that thread takes a step, so an interrupt never splits one."""

    def __init__(
        self,
        config: Config,
        settings: OptimizerSettings,
        total_steps: int,
        runtime: ModelRuntime,
        folder: RunFolder,
        trackers: Trackers,
        start: Adapter,
        point: ResumePoint,
        loss: UserLoss | None = None,
    ) -> None:
        """`start` is what the run began from, even if it now goes on from a checkpoint."""
        self.config, self.settings, self.total_steps = config, settings, total_steps
        self.runtime, self._folder, self._trackers = runtime, folder, trackers
        checkpoint = point.checkpoint
        adapter = load_adapter(checkpoint, runtime.policy.model) if checkpoint else start
        self.learner = Learner(runtime.policy, adapter, start, config, settings, runtime.backprop, loss)
        if checkpoint and checkpoint != folder.latest_adapter:
            self.learner.optimizer.load(checkpoint / OPTIMIZER_FILE)
        self.best: Adapter | None = None
        """The adapter of `state.watch.best_step`, on the CPU."""
        if checkpoint and point.state.watch.best_step is not None:
            self.best = _read_best(checkpoint / BEST_FILE, adapter) if (checkpoint / BEST_FILE).exists() else adapter
        self.pause_at: int | None = None
        """An earlier step to end at, on the schedule of the whole run."""
        self.state: TrainState = point.state
        self._resumed, self._saved = point.state, None if point.is_restarted else point.state
        warm_start = RunFolder(config.run_dir).warm_start().adapter if config.sft else None
        self.history = read_history(checkpoint or config.model.adapter, config.model.name, warm_start)
        """The keys of all the rows that the adapter has been trained on."""
        self.held_out: str | None = None
        """The latest scores on the watch rows, in words."""
        self.seconds_after = 0.0
        """What the gate is expected to take."""
        self._logs = Logs(folder.path, self.state.log_sizes)
        self._recent_seconds: deque[float] = deque(maxlen=20)
        self._updates_logged = 0
        self._log_metrics()

    @property
    def is_over(self) -> bool:
        return self.state.step >= (self.pause_at or self.total_steps) or bool(self.state.stopped)

    def log(self, name: str, lines: Sequence[Mapping[str, Any]]) -> None:
        self._logs.append(name, lines)
        self._trackers.append(name, lines)

    def update(self, **changes: Any) -> None:
        """From here on, a checkpoint keeps what has been logged."""
        self.state = replace(self.state, log_sizes=log_sizes(self._folder.path), **changes)

    def end_step(self, batch: StepBatch, report: StepReport, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Move past the step, and log its line, which this returns."""
        before, step = self.state, self.state.step + 1
        if report.grad_norm is None:
            log.warning("The gradient of step %d was not finite, so it was not applied.", step)
        line = {
            "step": step,
            **batch.metrics,
            **report.metrics,
            **metrics,
            "loss": report.loss,
            "grad_norm": report.grad_norm,
            "trained_tokens": report.trained_tokens,
            "peak_memory_gb": hardware.peak_memory(self.runtime.policy.device) / 1e9,
        }
        if report.held:
            line |= {"learning_rate": line["learning_rate"] * report.held.kept, "update_kl": report.held.kl}
        line["tokens_per_second"] = line.get("completion_tokens", report.trained_tokens) / line["step_seconds"]
        has_learnt = report.grad_norm is not None and any(any(example.advantages) for example in batch.examples)
        rewards = [*before.reward_span, *batch.rewards]
        self.update(  # first, so that a full disk does not cost the step
            step=step,
            unlogged=line,
            next_draw=before.next_draw + batch.draws,
            auto_rate=adapted(before.auto_rate, report.held, report.metrics.get("gradient_alignment")),
            watch=before.watch.after_step(batch.work, batch.rewards),
            idle_steps=0 if has_learnt else before.idle_steps + 1,
            first_reward=line.get("reward") if before.first_reward is None else before.first_reward,
            reward_span=[min(rewards), max(rewards)] if rewards else [],
        )
        self._updates_logged = self.learner.optimizer.updates
        self._log_metrics()
        self._announce(line, batch.samples)
        return line

    def _log_metrics(self) -> None:
        if self.state.unlogged:
            self.log("metrics", [self.state.unlogged])
            self.update(unlogged=None)

    def _announce(self, line: Mapping[str, Any], samples: tuple[str, ...]) -> None:
        step, total = line["step"], self.total_steps
        self._recent_seconds.append(line["step_seconds"])
        if step % self.config.run.logging_steps == 0 or step == total:
            left = fmean(self._recent_seconds) * (total - step) + self.seconds_after
            progress = Progress(line, total, left, self.held_out, samples)
            log.info("%s", progress, extra={"progress": progress})

    async def checkpoint_if_due(self) -> None:
        every = self.config.run.save_steps
        if every and self.state.step % every == 0:
            await self.runtime.model_thread(self._checkpoint)

    @asynccontextmanager
    async def saving_on_exit(self) -> AsyncIterator[None]:
        """If the block fails or is interrupted, a checkpoint holds the last whole step, unless the next altered it."""
        checkpoint_size = 16 * sum(tensor.numel() for tensor in tensors(self.learner.adapter)) + (4 << 20)
        try:
            with room_kept(self._folder.path / ".room-for-a-checkpoint", checkpoint_size):
                yield
        except (Exception, asyncio.CancelledError):
            try:
                if await threads.to_the_end(self.runtime.model_thread(self._checkpoint)):
                    log.warning("Saved a checkpoint at step %d. Go on from it with --resume.", self.state.step)
            except OSError as error:
                log.warning("No checkpoint could be saved (%s). --resume goes on from the last one.", error.strerror)
            raise
        if self.config.run.save_steps or self.state.stopped or self.pause_at:
            await self.runtime.model_thread(self._checkpoint)

    def save_result(self) -> None:
        """Leave the best adapter or else the last in the folder, beside one that has been promoted."""
        state, folder, keeps_best = self.state, self._folder, self.config.run.keep_best
        best = self.best if keeps_best else None
        kept_step = state.watch.best_step if best and state.watch.best_step else state.step
        if self._is_in_the_folder(kept_step):
            if state.step != self._resumed.step:
                log.info("No later step has beaten step %d on the watch rows, so its adapter stands.", kept_step)
        else:
            folder.withdraw_verdict()
            with staged_folder(folder.candidate if folder.read_promotion() else folder.adapter) as staged:
                self._write_adapter(best or self.learner.adapter, staged)
                self.runtime.spec.renderer.tokenizer.save_pretrained(staged)
            if kept_step != state.step:
                log.info("Step %d did best on the watch rows, so the adapter is that step's.", kept_step)
            folder.record(kept_step=kept_step, keep_best=keeps_best)
        folder.record(
            steps=state.step,
            next_draw=state.next_draw,
            stopped=state.stopped,
            reward_span=state.reward_span,
            watch_score=state.watch.best_score,
        )

    def _is_in_the_folder(self, kept_step: int) -> bool:
        """Whether an earlier command left this very result, with any verdict on it."""
        manifest, keeps_best = self._folder.manifest, self.config.run.keep_best
        is_unchanged = self.state.step == self._resumed.step == manifest.get("steps")
        if is_unchanged and (self.best is None or manifest.get("keep_best") == keeps_best):
            return True
        return manifest.get("kept_step") == kept_step <= self._resumed.step

    def _checkpoint(self) -> bool:
        is_mid_step = self.learner.optimizer.updates != self._updates_logged
        if is_mid_step or self.state == self._saved or self.state.has_nothing_to_lose:
            return False

        def write(folder: Path) -> None:
            self._write_adapter(self.learner.adapter, folder)
            self.learner.optimizer.save(folder / OPTIMIZER_FILE)
            if self.best and self.state.watch.best_step != self.state.step:
                _write_best(folder / BEST_FILE, self.best)

        # After an early stop, the older checkpoints may be the good ones.
        keep = None if self.state.stopped else self.config.run.save_total_limit
        save_checkpoint(self._folder.checkpoints, self.state, write, keep)
        self._saved = self.state
        return True

    def _write_adapter(self, adapter: Adapter, folder: Path) -> None:
        spec = self.runtime.spec
        base = spec.base
        save_adapter(adapter, folder, self.runtime.policy.model, base)
        write_note(folder, note_for(self.config, base) | ({"tools": spec.tools} if spec.tools else {}))
        write_history(folder, self.history)
        if spec.template:
            write_text(folder / TEMPLATE_FILE, spec.template)


def _write_best(path: Path, adapter: Adapter) -> None:
    factors = {f"{layer}.{name}": getattr(lora, name) for layer, lora in adapter.items() for name in ("down", "up")}
    path.write_bytes(save(factors))


def _read_best(path: Path, like: Adapter) -> Adapter:
    factors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    return {layer: Lora(factors[f"{layer}.down"], factors[f"{layer}.up"], lora.alpha) for layer, lora in like.items()}
