"""Which prompts a step gets, how many answers each, and how far sampling runs ahead of training."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pawl.advantages import have_failed, is_tied
from pawl.config.rewards import JudgeReward, PythonTestsReward
from pawl.config.schema import Config
from pawl.rewards.scorer import Scorer
from pawl.rollout import Actor, new_cache_key, rollout_row
from pawl.seeds import row_index
from pawl.threads import all_of, cancel
from pawl.types import Group, RewardContext, Row, TrainerState

log = logging.getLogger(__name__)

_LARGEST_GROUP, _FURTHER_TOKENS = 64, 24
"""What `max_generations: auto` allows a group that has failed. Equal answers run once, so their tokens count once."""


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
    """Groups are trained on in the order of their draws, so a slow or long one is waited for and never passed over.

    A checkpoint then needs only the next draw, and a resumed run plays again whatever was under way.
    """

    def __init__(self, rows: Sequence[Row], actor: Actor, scorer: Scorer, config: Config, first_draw: int) -> None:
        self._rows, self._actor, self._scorer, self._config = rows, actor, scorer, config
        self._settings = settings = config.train
        self._next_draw = first_draw
        self._queue: deque[asyncio.Task[Group]] = deque()
        self._dropped = 0
        self._may_grow = _may_grow(config, actor, scorer)
        self._cache_keys: dict[int, int] = {}
        """By draw, for the prompts that stay in the sampler's cache in case of further answers."""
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
        await self._release(list(self._cache_keys))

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
        groups = [again.get(group.draw, group) for group in groups]
        failed = have_failed(groups, self._scorer.range) if self._may_grow else []
        grown = {group.draw: group for group in await all_of(self._grown(group, state) for group in failed)}
        await self._release([group.draw for group in groups])
        return [grown.get(group.draw, group) for group in groups]

    async def _grown(self, group: Group, state: TrainerState) -> Group:
        """It grows by whole groups, so that a reward function is always handed `num_generations` answers."""
        size = self._actor.group_size
        actors = [replace(self._actor, first_member=first) for first in range(size, self._most(group) - size + 1, size)]
        if not actors:
            return group
        async with self._places:
            played = await rollout_row(actors, group.row, group.draw)
            parts = await all_of(self._scorer.score(part, RewardContext(state)) for part in played)
        episodes = tuple(episode for part in (group, *parts) for episode in part.episodes)
        return self._scorer.with_forfeits(replace(group, episodes=episodes), RewardContext(state))

    def _most(self, group: Group) -> int:
        """The size that it may grow to."""
        if self._config.sampling.max_generations != "auto":
            return self._config.sampling.max_generations
        distinct = {turn.sampled_ids for episode in group.episodes for turn in episode.turns}
        size, tokens = len(group.episodes), max(1, sum(map(len, distinct)))
        return min(_LARGEST_GROUP, size + _FURTHER_TOKENS * size // tokens)

    def _was_cut(self, group: Group) -> bool:
        played = next((episode for episode in group.episodes if episode.turns), None)
        return played is not None and self._actor.encoder.was_cut(played.opening, group.row.tools)

    async def _scored(self, draw: int, state: TrainerState) -> Group:
        row = self._rows[row_index(draw, len(self._rows), self._settings.seed)]
        actor = self._actor
        if self._may_grow and not self._settings.max_staleness:  # or the cache would be in the trainer's way
            actor = replace(actor, cache_key=self._cache_keys.setdefault(draw, new_cache_key()))
        async with self._places:
            (group,) = await rollout_row([actor], row, draw)
            return await self._scorer.score(group, RewardContext(state))

    async def _release(self, draws: Sequence[int]) -> None:
        for draw in self._cache_keys.keys() & draws:
            self._actor.sampler.forget(self._cache_keys.pop(draw))
        await asyncio.sleep(0)  # a colocated vLLM now gives its memory back, ahead of the trainer's turn


def _may_grow(config: Config, actor: Actor, scorer: Scorer) -> bool:
    """Further answers must be to the same problem, and scored on the same scale."""
    if scorer.compares or not actor.env_builder.is_repeatable:
        return False
    if config.sampling.max_generations != "auto":
        return config.sampling.max_generations >= 2 * actor.group_size
    is_costly = config.env.use != "single" or any(
        isinstance(spec, JudgeReward | PythonTestsReward) for spec in config.rewards
    )
    return (
        not is_costly
        and config.train.scale_rewards == "mean"
        and not (config.train.trains_on_ties or config.train.advantage)
    )


def staleness(group: Group, version: int) -> int:
    """Of its oldest turn, in steps."""
    return max((version - turn.policy_version for episode in group.episodes for turn in episode.turns), default=0)
