"""GRPO's side of the loop: sample groups, score them, and turn their rewards into advantages."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from pawl.advantages import is_tied, scores, with_advantages
from pawl.config.schema import TrainConfig
from pawl.data.keys import likenesses
from pawl.model.lora import Adapter
from pawl.rewards.scorer import Scorer
from pawl.rollout import Actor, rollout_row
from pawl.runs.logs import batch_metrics, rollout_lines
from pawl.seeds import row_index
from pawl.text import excerpt, number
from pawl.threads import all_of, cancel
from pawl.training.checkpointer import Checkpointer, StepBatch
from pawl.training.early_stop import EarlyStopping
from pawl.training.mismatch import probe_sampler
from pawl.training.packing import Example
from pawl.training.watch import Watcher
from pawl.types import Episode, Group, Request, RewardContext, Row, Sampler, TrainerState, Turn

log = logging.getLogger(__name__)


class Grpo:
    def __init__(
        self,
        run: Checkpointer,
        rows: Sequence[Row],
        actor: Actor,
        scorer: Scorer,
        watcher: Watcher,
        usage: Callable[[], Mapping[str, int]],
    ) -> None:
        """`usage` gives what the frozen models have been asked so far."""
        self._run, self._rows, self._slot, self._settings = run, rows, actor.slot, run.config.train
        self._sampler = TimedSampler(actor.sampler)
        actor = replace(actor, sampler=self._sampler)
        self._scheduler = RolloutScheduler(rows, actor, scorer, self._settings, run.state.next_draw)
        self._watcher, self._early_stopping = watcher, EarlyStopping(run.config, scorer, run.total_steps)
        self._usage, self._used = usage, usage()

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
        return self._batch(scored, state.step)

    def _batch(self, scored: "ScoredGroups", version: int) -> StepBatch:
        groups = with_advantages(scored.groups, self._settings.scale_rewards)
        episodes = [episode for group in groups for episode in group.episodes if self._counts(episode)]
        examples = [Example(episode.turns, (episode.advantage or 0.0,) * len(episode.turns)) for episode in episodes]
        drawn = sorted([*groups, *with_advantages(scored.replaced, "none")], key=lambda group: group.draw)
        kept = {group.draw for group in groups}

        def is_trained(group: Group, episode: Episode) -> bool:
            return group.draw in kept and self._counts(episode) and bool(episode.advantage or self._settings.beta)

        ages = [staleness(group, version) for group in groups]
        metrics = batch_metrics(drawn) | {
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
        reason = self._early_stopping.reason_to_finish(metrics, run.state)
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


@dataclass(frozen=True)
class ScoredGroups:
    groups: tuple[Group, ...]
    """Scored, and fresh enough to be trained on."""
    replaced: tuple[Group, ...]
    """Tied groups that gave way to fresh prompts. They are logged, and have no part in the loss."""
    truncated_prompts: int
    stale_dropped: int
    """Episodes that were too old. Their prompts were played again."""


class RolloutScheduler:
    """Which prompts a step gets, and how far sampling runs ahead of training.

    Groups are trained on in the order in which they were drawn, so a slow or long one is waited for and never passed
    over. A checkpoint then needs only the next draw, and a resumed run plays again whatever was under way.
    """

    def __init__(
        self, rows: Sequence[Row], actor: Actor, scorer: Scorer, settings: TrainConfig, first_draw: int
    ) -> None:
        self._rows, self._actor, self._scorer, self._settings = rows, actor, scorer, settings
        self._next_draw = first_draw
        self._queue: deque[asyncio.Task[Group]] = deque()
        self._dropped = 0
        in_time = (settings.max_staleness + 1) * settings.prompts_per_step
        self._inflight = settings.max_inflight or in_time
        self._places = asyncio.Semaphore(self._inflight)
        if self._inflight > in_time:
            message = "train.max_inflight is %d, and only %d groups can be trained on in time. Others may be dropped."
            log.warning(message, self._inflight, in_time)

    async def batch(self, state: TrainerState) -> ScoredGroups:
        """For the step after `state.global_step`, once the sampler has the adapter of that version."""
        size = self._settings.prompts_per_step
        self._launch(min(self._inflight, (state.max_steps - state.global_step) * size), state)
        groups, replaced = await self._take(size, state), list[Group]()
        for _ in range(self._settings.replace_tied_groups):  # in waves, so that timing has no say
            tied = list(filter(is_tied, groups))
            groups = [group for group in groups if not is_tied(group)] + await self._take(len(tied), state)
            replaced += tied
        dropped, self._dropped = self._dropped, 0
        return ScoredGroups(tuple(groups), tuple(replaced), sum(map(self._was_cut, groups + replaced)), dropped)

    async def aclose(self) -> None:
        await cancel(self._queue)

    def _launch(self, count: int, state: TrainerState) -> None:
        while len(self._queue) < count:
            self._queue.append(asyncio.create_task(self._scored(self._next_draw, state)))
            self._next_draw += 1

    async def _take(self, count: int, state: TrainerState) -> list[Group]:
        self._launch(count, state)
        groups = await all_of(self._queue.popleft() for _ in range(count))
        stale = [group for group in groups if staleness(group, state.global_step) > self._settings.max_staleness]
        self._dropped += sum(len(group.episodes) for group in stale)
        again = {group.draw: group for group in await all_of(self._scored(group.draw, state) for group in stale)}
        return [again.get(group.draw, group) for group in groups]

    def _was_cut(self, group: Group) -> bool:
        played = next((episode for episode in group.episodes if episode.turns), None)
        return played is not None and self._actor.encoder.was_cut(played.opening, group.row.tools)

    async def _scored(self, draw: int, state: TrainerState) -> Group:
        row = self._rows[row_index(draw, len(self._rows), self._settings.seed)]
        async with self._places:
            (group,) = await rollout_row([self._actor], row, draw)
            return await self._scorer.score(group, RewardContext(state))


def staleness(group: Group, version: int) -> int:
    """Of its oldest turn, in steps."""
    return max((version - turn.policy_version for episode in group.episodes for turn in episode.turns), default=0)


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
