"""The training loop."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from pawl.advantages import with_advantages
from pawl.episode import Group
from pawl.errors import RunError
from pawl.files import staged_folder, write_text
from pawl.jobs.job import Job
from pawl.jobs.progress import Progress, excerpt, number
from pawl.jobs.stage import Stage
from pawl.jobs.watch import Watch
from pawl.learn.learner import Learner
from pawl.learn.packing import Example
from pawl.learn.schedule import learning_rate
from pawl.model import hardware
from pawl.model.adapter_files import load_adapter, save_adapter
from pawl.model.lora import Adapter
from pawl.rewards.calls import TrainerState
from pawl.rollout.scheduler import Batch, Scheduler
from pawl.runs.checkpoints import OPTIMIZER_FILE, save_checkpoint
from pawl.runs.folder import RunFolder
from pawl.runs.logs import Logs, batch_metrics, log_sizes, rollout_lines
from pawl.runs.resume import ResumePoint
from pawl.runs.saved_model import TEMPLATE_FILE, note_for, write_note
from pawl.sampling.probe import probe
from pawl.seeds import derive_seed

log = logging.getLogger(__name__)

SLOT = "policy"
_NOTHING_SCORED = (
    "No answer was scored: the rewards raised, timed out or returned None. Fix them, or set their on_error. "
    "Completions are strings if the prompt is text, and message lists if it is messages."
)


class Trainer:
    """Build it on the model's thread. Only that thread changes its state, so an interrupt never splits a step."""

    def __init__(self, job: Job, stage: Stage, folder: RunFolder, start: Adapter, point: ResumePoint) -> None:
        """`start` is what the run began from, even if it now goes on from a checkpoint."""
        checkpoint, position = point.checkpoint, point.position
        self.job, self.stage, self.folder, self.config = job, stage, folder, job.config
        adapter = load_adapter(checkpoint, stage.policy.model) if checkpoint else start
        self.learner = Learner(stage.policy, adapter, start, job.config)
        if checkpoint and checkpoint != folder.adapter:
            self.learner.optimizer.load(checkpoint / OPTIMIZER_FILE)
        self.position = self._saved = position
        self._logs = Logs(folder.path, position.log_sizes)
        self._watch = Watch(job, stage, start, self._logs)
        self._scheduler = Scheduler(job.splits.train, job.player(stage, SLOT), job.scorer, job.config.train)
        self._recent_seconds: deque[float] = deque(maxlen=20)
        self._updates_logged = 0
        self._silent = {
            grader.name for grader in job.scorer.graders if not grader.spec.when and grader.spec.use != "env"
        }

    async def run(self) -> None:
        """If it fails or is interrupted, a checkpoint holds the last whole step, unless the next has altered it."""
        stage, every = self.stage, self.config.run.save_steps
        try:
            prompt = stage.blueprint.prompter.renderer.encode([{"role": "user", "content": "Hello"}])[-8:]
            await probe(stage.sampler, stage.policy, stage.worker, self.learner.adapter, prompt)
            await stage.sampler.update(SLOT, self.learner.adapter, self.position.step)
            await self._look()
            while self.position.step < self.job.total_steps and not self.position.stopped:
                await self.step()
                await self._look()
                if every and self.position.step % every == 0:
                    await stage.worker(self._checkpoint)
        except (Exception, asyncio.CancelledError):
            if await stage.worker(self._checkpoint):
                log.warning("Saved a checkpoint at step %d. Go on from it with --resume.", self.position.step)
            raise
        if every or self.position.stopped:
            await stage.worker(self._checkpoint)
        if self.position.idle_steps == self.position.step and self.position.first_reward is None:
            raise RunError(_NOTHING_SCORED)

    async def step(self) -> dict[str, Any]:
        """Sample, score, learn, and hand the new adapter to the sampler. Returns the step's metrics."""
        started = time.perf_counter()
        batch = await self._scheduler.batch(self.position.next_draw, self._state_for_rewards())
        metrics = await self.stage.worker(self._learn, batch, started)
        await self.stage.sampler.update(SLOT, self.learner.adapter, self.position.step)
        self._stop_if_idle(metrics)
        return metrics

    def save_adapter(self) -> None:
        with staged_folder(self.folder.adapter) as staged:
            self._write_adapter(staged)
            self.stage.blueprint.prompter.renderer.tokenizer.save_pretrained(staged)

    def _learn(self, batch: Batch, started: float) -> dict[str, Any]:
        before, settings, sampled = self.position, self.config.train, time.perf_counter()
        step, rate = before.step + 1, learning_rate(settings, before.step + 1, self.job.total_steps)
        groups = with_advantages(batch.groups, settings.scale_rewards)
        report = self.learner.step(list(self._examples(groups)), rate, derive_seed(settings.seed, "dropout", step))
        if report.grad_norm is None:
            log.warning("The gradient of step %d was not finite, so it was not applied.", step)

        drawn = sorted([*groups, *with_advantages(batch.replaced, "none")], key=lambda group: group.draw)
        ended = time.perf_counter()
        metrics = {"step": step} | batch_metrics(drawn)
        metrics |= {
            "loss": report.loss,
            "grad_norm": report.grad_norm,
            "kl": report.kl if settings.beta else None,
            "learning_rate": rate,
            "logprob_gap": report.logprob_gap,
            "trained_tokens": report.trained_tokens,
            "truncated_prompts": batch.truncated_prompts,
            "step_seconds": ended - started,
            "sample_seconds": sampled - started,
            "train_seconds": ended - sampled,
            "peak_memory_gb": hardware.peak_memory(self.stage.policy.device) / 1e9,
        }
        self._logs.append("rollouts", rollout_lines(step, drawn))
        self._logs.append("metrics", [metrics])
        has_signal = any(any(example.advantages) for example in self._examples(groups)) and report.grad_norm is not None
        self.position = replace(
            before,
            step=step,
            next_draw=before.next_draw + len(drawn),
            idle_steps=0 if has_signal else before.idle_steps + 1,
            first_reward=metrics["reward"] if before.first_reward is None else before.first_reward,
            log_sizes=log_sizes(self.folder.path),
        )
        self._updates_logged = self.learner.optimizer.updates
        self._announce(metrics, drawn)
        return metrics

    def _examples(self, groups: Sequence[Group]) -> Iterator[Example]:
        masks_truncated = self.config.train.mask_truncated_completions
        for episode in (episode for group in groups for episode in group.episodes):
            if episode.turns and episode.advantage is not None and not (masks_truncated and episode.is_truncated):
                yield Example(episode.turns, (episode.advantage,) * len(episode.turns))

    async def _look(self) -> None:
        """Score the watch rows if that is due, and stop on a collapse."""
        every, step = self.config.run.eval_steps, self.position.step
        if every and self.job.watch.rows and step % every == 0 and self.position.watched_step != step:
            collapse = await self._watch.look(SLOT, step)
            self.position = replace(self.position, watched_step=step, log_sizes=log_sizes(self.folder.path))
            if collapse and self.config.run.stop_on_collapse:
                self.position = replace(self.position, stopped=f"The policy has collapsed. {collapse}", collapsed=True)

    def _stop_if_idle(self, metrics: dict[str, Any]) -> None:
        """Lasting ties end a run well if they come from success, and as a failure otherwise."""
        position, reward, bounds = self.position, metrics["reward"], self.job.scorer.range
        if not 0 < self.config.train.max_tied_steps <= position.idle_steps:
            return
        if metrics["tied_groups"] == metrics["groups"]:
            has_risen = position.idle_steps < position.step and reward > (position.first_reward or 0)
            if has_risen or position.is_later_round or (bounds and math.isclose(reward, bounds[1])):
                reason = f"Every group has tied for {position.idle_steps} steps, at a reward of {reward:.3f}."
                self.position = replace(position, stopped=reason)
                return
        raise RunError(f"The last {position.idle_steps} steps had nothing to learn from. {why_idle(metrics)}")

    def _checkpoint(self) -> bool:
        is_mid_step = self.learner.optimizer.updates != self._updates_logged
        if is_mid_step or self.position == self._saved or self.position.first_reward is None:
            return False

        def write(folder: Path) -> None:
            self._write_adapter(folder)
            self.learner.optimizer.save(folder / OPTIMIZER_FILE)

        # After an early stop, the older checkpoints may be the good ones.
        keep = None if self.position.stopped else self.config.run.save_total_limit
        save_checkpoint(self.folder.checkpoints, self.position, write, keep)
        self._saved = self.position
        return True

    def _write_adapter(self, folder: Path) -> None:
        base = self.stage.blueprint.base
        save_adapter(self.learner.adapter, folder, self.stage.policy.model, base)
        write_note(folder, note_for(self.config, base))
        if base.chat_template not in ("auto", "none"):
            write_text(folder / TEMPLATE_FILE, self.stage.blueprint.prompter.renderer.tokenizer.chat_template)

    def _state_for_rewards(self) -> TrainerState:
        epoch, epochs = self.position.next_draw / len(self.job.splits.train), self.config.train.num_train_epochs
        return TrainerState(self.position.step, self.job.total_steps, epoch, epochs)

    def _announce(self, metrics: dict[str, Any], groups: Sequence[Group]) -> None:
        step, total = metrics["step"], self.job.total_steps
        self._recent_seconds.append(metrics["step_seconds"])
        if step % self.config.run.logging_steps == 0 or step == total:
            samples = tuple(map(_sample, groups[:3])) if self.config.run.log_completions else ()
            progress = Progress(
                metrics, total, fmean(self._recent_seconds) * (total - step), self._watch.latest, samples
            )
            log.info("%s", progress, extra={"progress": progress})
        self._silent -= {name for group in groups for episode in group.episodes for name in episode.rewards}
        for name in sorted(self._silent) if step == min(3, total) else ():
            log.warning('reward "%s" has returned None for every answer so far, so it has had no effect.', name)
        if self.position.idle_steps == step == min(3, total):
            log.warning("No step so far has had anything to learn from. %s", why_idle(metrics))


def why_idle(metrics: dict[str, Any]) -> str:
    if metrics["grad_norm"] is None:
        return "The gradient is not finite. Try model.dtype: float32, or a lower train.learning_rate."
    if metrics["reward"] is None:
        return _NOTHING_SCORED
    if metrics["tied_groups"] < metrics["groups"] and metrics["truncated_completions"]:
        return "The answers that differ are all truncated and masked. Raise sampling.max_completion_length."
    return (
        f"Within each group every answer earned the same (mean reward {number(metrics['reward'])}), and GRPO learns "
        "from the differences. Read some answers in rollouts.jsonl. Then try examples in the prompt, partial credit, "
        "easier or harder rows, or a higher sampling.temperature, num_generations or max_completion_length."
    )


def _sample(group: Group) -> str:
    episode = group.episodes[0]
    prompt = excerpt(episode.opening[-1]["content"] if episode.opening else "", 60, ending=True)
    return f"{number(episode.reward)}  {prompt} -> {excerpt(episode.answer)}"
