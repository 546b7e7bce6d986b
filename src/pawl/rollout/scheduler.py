"""Which prompts a step gets, and how far sampling runs ahead of training.

Groups are trained on in the order in which they were drawn, so a slow or long one is waited for and never passed over.
A checkpoint then needs only the next draw, and a resumed run plays again whatever was under way.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from pawl.advantages import is_tied
from pawl.config.settings import TrainConfig
from pawl.episode import Group, Row
from pawl.rewards.calls import TrainerState
from pawl.rewards.grading import Occasion
from pawl.rewards.scorer import Scorer
from pawl.rollout.player import Player
from pawl.seeds import row_index
from pawl.threads import all_of, cancel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    groups: tuple[Group, ...]
    """Scored, and fresh enough to be trained on."""
    replaced: tuple[Group, ...]
    """Tied groups that gave way to fresh prompts. They are logged, and have no part in the loss."""
    truncated_prompts: int
    stale_dropped: int
    """Episodes that were too old. Their prompts were played again."""


class Scheduler:
    def __init__(
        self, rows: Sequence[Row], player: Player, scorer: Scorer, settings: TrainConfig, first_draw: int
    ) -> None:
        self._rows, self._player, self._scorer, self._settings = rows, player, scorer, settings
        self._next_draw = first_draw
        self._queue: deque[asyncio.Task[Group]] = deque()
        self._dropped = 0
        in_time = (settings.max_staleness + 1) * settings.prompts_per_step
        self._inflight = settings.max_inflight or in_time
        self._places = asyncio.Semaphore(self._inflight)
        if self._inflight > in_time:
            message = "train.max_inflight is %d, and only %d groups can be trained on in time. Others may be dropped."
            log.warning(message, self._inflight, in_time)

    async def batch(self, state: TrainerState) -> Batch:
        """For the step after `state.global_step`, once the sampler has the adapter of that version."""
        size = self._settings.prompts_per_step
        self._launch(min(self._inflight, (state.max_steps - state.global_step) * size), state)
        groups, replaced = await self._take(size, state), list[Group]()
        for _ in range(self._settings.replace_tied_groups):  # in waves, so that timing has no say
            tied = list(filter(is_tied, groups))
            groups = [group for group in groups if not is_tied(group)] + await self._take(len(tied), state)
            replaced += tied
        dropped, self._dropped = self._dropped, 0
        return Batch(tuple(groups), tuple(replaced), sum(map(self._was_cut, groups + replaced)), dropped)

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
        return played is not None and self._player.prompter.was_cut(played.opening, group.row.tools)

    async def _scored(self, draw: int, state: TrainerState) -> Group:
        row = self._rows[row_index(draw, len(self._rows), self._settings.seed)]
        async with self._places:
            return await self._scorer.score(await self._player.play(row, draw), Occasion(state))


def staleness(group: Group, version: int) -> int:
    """Of its oldest turn, in steps."""
    return max((version - turn.policy_version for episode in group.episodes for turn in episode.turns), default=0)
