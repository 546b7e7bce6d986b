"""The training loop."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from statistics import fmean
from typing import Any

from pawl.advantages import scores, with_advantages
from pawl.data.keys import likenesses
from pawl.episode import Episode, Group
from pawl.jobs.course import Course
from pawl.jobs.job import Job
from pawl.jobs.progress import excerpt, number
from pawl.jobs.stage import Stage
from pawl.jobs.vitals import Vitals
from pawl.jobs.watch import Watch
from pawl.learn.packing import Example
from pawl.model.lora import Adapter
from pawl.rewards.calls import TrainerState
from pawl.rollout.scheduler import Batch, Scheduler, staleness
from pawl.rollout.stopwatch import Stopwatch, TimedSampler
from pawl.runs.logs import batch_metrics, rollout_lines
from pawl.sampling.probe import probe

SLOT = "policy"


class Trainer:
    def __init__(self, job: Job, stage: Stage, course: Course, start: Adapter) -> None:
        self._job, self._stage, self._course, self._config = job, stage, course, job.config
        self._sampler = TimedSampler(stage.sampler)
        player = replace(job.player(stage, SLOT), sampler=self._sampler)
        self._scheduler = Scheduler(job.splits.train, player, job.scorer, job.config.train, course.position.next_draw)
        self._stopwatch, self._vitals = Stopwatch(self._sampler), Vitals(job)
        self._watch = Watch(job, stage, start, course.log)
        self._usage = job.frozen.usage()

    async def run(self) -> None:
        course, stage = self._course, self._stage
        async with course.losing_nothing(), aclosing(self._scheduler):
            prompt = stage.blueprint.prompter.renderer.encode([{"role": "user", "content": "Hello"}])[-8:]
            await probe(stage.sampler, stage.policy, stage.worker, course.learner.adapter, prompt)
            await self._look()
            while not course.is_over:
                await self.step()
                await self._look()
                await course.checkpoint_if_due()
        self._vitals.require_a_score(course.position)

    async def step(self) -> None:
        """Hand the sampler the newest adapter, wait for a scored batch, and learn from it."""
        course = self._course
        self._stopwatch.start()
        await self._stage.sampler.update(SLOT, course.learner.adapter, course.position.step)
        self._stopwatch.lap("sync")
        batch = await self._scheduler.batch(self._state_for_rewards())
        if self._config.train.max_staleness and self._config.sampling.engine != "vllm-server":
            await self._sampler.drained()  # they share a device, and what is sampled first is scored during training
        self._stopwatch.lap("sample")
        metrics = await self._stage.worker(self._learn, batch)
        if reason := self._vitals.reason_to_finish(metrics, course.position):
            course.move(stopped=reason)

    def _learn(self, batch: Batch) -> dict[str, Any]:
        course, settings, before = self._course, self._config.train, self._course.position
        groups = with_advantages(batch.groups, settings.scale_rewards)
        counted = [episode for group in groups for episode in group.episodes if self._counts(episode)]
        examples = [Example(episode.turns, (episode.advantage or 0.0,) * len(episode.turns)) for episode in counted]
        drawn = sorted([*groups, *with_advantages(batch.replaced, "none")], key=lambda group: group.draw)
        trained = {id(episode) for episode in counted if episode.advantage or settings.beta}
        course.log("rollouts", list(rollout_lines(before.step + 1, drawn, lambda episode: id(episode) in trained)))
        course.history.update(key for group in groups for key in likenesses(group.row))
        report = course.learner.step(examples, course.rate, course.seed, before.step)
        self._stopwatch.lap("train")

        rewards = [*before.reward_span, *scores(drawn)]
        ages = [staleness(group, before.step) for group in groups]
        metrics = batch_metrics(drawn) | {
            "kl": report.kl if settings.beta else None,
            "logprob_gap": report.logprob_gap,
            "truncated_prompts": batch.truncated_prompts,
            "staleness": fmean(ages),
            "max_staleness": max(ages),
            "stale_dropped": batch.stale_dropped,
        }
        has_signal = any(episode.advantage for episode in counted) and report.grad_norm is not None
        line = course.end_step(
            report,
            metrics | self._usage_since_last_step() | self._stopwatch.metrics(),
            next_draw=before.next_draw + len(drawn),
            idle_steps=0 if has_signal else before.idle_steps + 1,
            first_reward=metrics["reward"] if before.first_reward is None else before.first_reward,
            reward_span=[min(rewards), max(rewards)] if rewards else [],
        )
        course.announce(line, self._watch.latest, _samples(drawn) if self._config.run.log_completions else ())
        return line

    def _counts(self, episode: Episode) -> bool:
        """Whether it is in the loss or, if its group tied, in the denominators."""
        is_masked = self._config.train.mask_truncated_completions and episode.is_truncated
        return bool(episode.turns) and episode.advantage is not None and not is_masked

    async def _look(self) -> None:
        """Score the watch rows if that is due, and stop on a collapse."""
        every, position = self._config.run.eval_steps, self._course.position
        if every and self._job.watch.rows and position.step % every == 0 and position.watched_step != position.step:
            collapse = await self._watch.look(self._course.learner.adapter, position.step)
            self._course.move(watched_step=position.step)
            if collapse and self._config.run.stop_on_collapse:
                self._course.move(stopped=f"The policy has collapsed. {collapse}", collapsed=True)

    def _state_for_rewards(self) -> TrainerState:
        position, job = self._course.position, self._job
        epoch = position.next_draw / len(job.splits.train)
        return TrainerState(position.step, job.total_steps, epoch, self._config.train.num_train_epochs)

    def _usage_since_last_step(self) -> dict[str, int]:
        before, self._usage = self._usage, self._job.frozen.usage()
        return {key: spent - before[key] for key, spent in self._usage.items()}


def _samples(groups: Sequence[Group]) -> tuple[str, ...]:
    def sample(episode: Episode) -> str:
        prompt = excerpt(episode.opening[-1]["content"] if episode.opening else "", 60, ending=True)
        return f"{number(episode.reward)}  {prompt} -> {excerpt(episode.answer)}"

    return tuple(sample(group.episodes[0]) for group in groups[:3])
