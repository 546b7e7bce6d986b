"""GRPO's side of the loop: sample groups, score them, and turn their rewards into advantages."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from pawl.advantages import scores, with_advantages, with_own_advantages
from pawl.data.keys import likenesses
from pawl.model.lora import Adapter
from pawl.rewards.scorer import Scorer
from pawl.rollout import Actor
from pawl.runs.logs import batch_metrics, rollout_lines
from pawl.text import excerpt, number
from pawl.threads import on_calling_thread
from pawl.training.checkpointer import Checkpointer, StepBatch
from pawl.training.early_stop import EarlyStopping
from pawl.training.hooks import Hooks
from pawl.training.mismatch import probe_sampler
from pawl.training.packing import Example
from pawl.training.rollouts import RolloutScheduler, ScoredGroups, staleness
from pawl.training.watch import Watcher, share_of_one_row
from pawl.types import Episode, Group, Request, Row, Sampler, TrainerState, Turn


class Grpo:
    def __init__(
        self,
        run: Checkpointer,
        rows: Sequence[Row],
        actor: Actor,
        scorer: Scorer,
        watcher: Watcher,
        hooks: Hooks,
        usage: Callable[[], Mapping[str, int]],
        gate_rows: int = 0,
    ) -> None:
        """`usage` gives what the frozen models have been asked so far. `gate_rows` are to be answered afterwards."""
        self._gate_rows, self._rows_seconds = gate_rows, deque[float](maxlen=20)
        self._run, self._rows, self._slot, self._settings = run, rows, actor.slot, run.config.train
        self._sampler = TimedSampler(actor.sampler)
        actor = replace(actor, sampler=self._sampler)
        self._scheduler = RolloutScheduler(rows, actor, scorer, run.config, run.state.next_draw)
        self._watcher, self._early_stopping = watcher, EarlyStopping(run.config, scorer, run.total_steps)
        self._hooks, self._usage, self._used = hooks, usage, usage()

    async def begin(self) -> None:
        runtime = self._run.runtime
        prompt = runtime.spec.renderer.encode([{"role": "user", "content": "Hello"}])[-8:]
        await probe_sampler(runtime.sampler, runtime.policy, runtime.model_thread, self._run.learner.adapter, prompt)
        await self._watcher.begin()

    async def next_batch(self) -> StepBatch:
        """Hand the sampler the newest adapter, and wait for scored groups."""
        run, state = self._run, self._run.state
        self._started, self._busy_before = time.perf_counter(), self._sampler.busy_seconds
        await self._sampler.update(self._slot, run.learner.adapter, state.step)
        self._synced = time.perf_counter()
        epoch = state.next_draw / len(self._rows)
        progress = TrainerState(state.step, run.total_steps, epoch, self._settings.num_train_epochs)
        scored = await self._scheduler.batch(progress)
        if self._settings.max_staleness and run.config.sampling.engine != "vllm-server":
            await self._sampler.drained()  # they share a device, and what is sampled first is scored during training
        self._sampled = time.perf_counter()
        self._estimate_the_gate([*scored.groups, *scored.replaced])
        return self._batch(scored, await self._with_advantages(scored.groups), state.step)

    def _estimate_the_gate(self, groups: Sequence[Group]) -> None:
        """From the watch rows once they have been timed, and until then from the pace of sampling."""
        waited, busy = self._sampled - self._synced, self._sampler.busy_seconds - self._busy_before
        samples = self._run.config.gate.samples_per_prompt
        self._rows_seconds.append(max(waited, busy) * share_of_one_row(groups, samples))
        self._run.seconds_after = self._gate_rows * (self._watcher.row_seconds or fmean(self._rows_seconds))

    async def _with_advantages(self, groups: Sequence[Group]) -> list[Group]:
        size = self._run.config.sampling.num_generations
        if self._hooks.advantage:
            return await on_calling_thread(partial(with_own_advantages, groups, self._hooks.advantages, size))
        return with_advantages(groups, self._settings.scale_rewards, size)

    def _batch(self, scored: ScoredGroups, groups: Sequence[Group], version: int) -> StepBatch:
        size = self._run.config.sampling.num_generations
        episodes = [episode for group in groups for episode in group.episodes if self._counts(episode)]
        examples = [Example(episode.turns, (episode.advantage or 0.0,) * len(episode.turns)) for episode in episodes]
        drawn = sorted([*groups, *with_advantages(scored.replaced, "none")], key=lambda group: group.draw)
        kept = {group.draw for group in groups}

        def is_trained(group: Group, episode: Episode) -> bool:
            return (
                group.draw in kept
                and self._counts(episode)
                and bool(episode.advantage or self._settings.trains_on_ties)
            )

        ages = [staleness(group, version) for group in groups]
        metrics = batch_metrics(drawn, size) | {
            "truncated_prompts": scored.truncated_prompts,
            "staleness": fmean(ages),
            "max_staleness": max(ages),
            "stale_dropped": scored.stale_dropped,
        }
        return StepBatch(
            examples=examples,
            draws=len(drawn),
            row_keys=[key for group in groups for key in likenesses(group.row)],
            rewards=scores(drawn),
            work=self._watcher.work(drawn),
            metrics=metrics,
            rollouts=list(rollout_lines(version + 1, drawn, is_trained)),
            samples=_samples(drawn) if self._run.config.run.log_completions else (),
        )

    def _counts(self, episode: Episode) -> bool:
        """Whether it is in the loss or, if its group tied, in the denominators."""
        is_masked = self._settings.mask_truncated_completions and episode.is_truncated
        return bool(episode.turns) and episode.advantage is not None and not is_masked

    def costs(self) -> dict[str, float]:
        now, busy = time.perf_counter(), self._sampler.busy_seconds - self._busy_before
        step, waiting = now - self._started, self._sampled - self._synced
        before, self._used = self._used, self._usage()
        return {
            **{key: spent - before[key] for key, spent in self._used.items()},
            "step_seconds": step,
            "sync_seconds": self._synced - self._started,
            "sample_seconds": waiting,
            "train_seconds": now - self._sampled,
            "trainer_idle": waiting / step,
            "sampler_idle": max(0.0, 1 - busy / step),
        }

    async def review(self, metrics: Mapping[str, Any]) -> None:
        run = self._run
        reason = await self._hooks.reason_to_stop(metrics)
        reason = self._early_stopping.reason_to_finish(metrics, run.state) or reason
        if reason:
            run.update(stopped=reason)
        await self._watcher.score_if_due()
        if run.is_over:
            self._early_stopping.require_a_score(run.state)

    async def finish(self) -> None:
        await self._watcher.finish()

    async def aclose(self) -> None:
        """End whatever was being sampled ahead."""
        await self._scheduler.aclose()


_ROUNDS_TO_ASK = 16
"""An episode that waits for nothing asks for its next turn within this many rounds of the event loop."""


class TimedSampler:
    """Knows whether the sampler is at work, and for how long it has been."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self.replicas = sampler, sampler.replicas
        self._is_idle = asyncio.Event()
        self._state = 0, 0.0, 0.0
        """Requests under way, since when, and the busy seconds before that. One value, as other threads read it."""

    @property
    def busy_seconds(self) -> float:
        requests, since, before = self._state
        return before + (time.perf_counter() - since if requests else 0)

    async def drained(self) -> None:
        """Returns once it has nothing to do. An episode that is waiting for its environment is not waited for."""
        while True:
            for _ in range(_ROUNDS_TO_ASK):
                await asyncio.sleep(0)
            if not self._state[0]:
                return
            self._is_idle.clear()
            await self._is_idle.wait()

    async def sample(self, request: Request) -> Turn:
        self._count(+1)
        try:
            return await self._sampler.sample(request)
        finally:
            self._count(-1)

    async def update(self, slot: str, adapter: Adapter, version: int = 0) -> None:
        await self._sampler.update(slot, adapter, version)

    def forget(self, conversation: Hashable) -> None:
        self._sampler.forget(conversation)

    def _count(self, change: int) -> None:
        self._state = self._state[0] + change, time.perf_counter(), self.busy_seconds
        if not self._state[0]:
            self._is_idle.set()


def _samples(groups: Sequence[Group]) -> tuple[str, ...]:
    def sample(episode: Episode) -> str:
        prompt = excerpt(episode.opening[-1]["content"] if episode.opening else "", 60, ending=True)
        return f"{number(episode.reward)}  {prompt} -> {excerpt(episode.answer)}"

    return tuple(sample(group.episodes[0]) for group in groups[:3])
