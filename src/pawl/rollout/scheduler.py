"""Which prompts a step gets."""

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
from pawl.threads import all_of


@dataclass(frozen=True)
class Batch:
    groups: tuple[Group, ...]
    """Scored, and to be trained on."""
    replaced: tuple[Group, ...]
    """Tied groups that gave way to fresh prompts. They are logged, and have no part in the loss."""
    truncated_prompts: int

    @property
    def drawn(self) -> list[Group]:
        return sorted((*self.groups, *self.replaced), key=lambda group: group.draw)


@dataclass(frozen=True)
class Scheduler:
    rows: Sequence[Row]
    player: Player
    scorer: Scorer
    settings: TrainConfig

    async def batch(self, first_draw: int, state: TrainerState) -> Batch:
        """Each group is scored as soon as it is played. Replacements go in waves, so timing has no say in them."""

        async def scored(draw: int) -> Group:
            row = self.rows[row_index(draw, len(self.rows), self.settings.seed)]
            return await self.scorer.score(await self.player.play(row, draw), Occasion(state))

        truncated_before = self.player.prompter.truncated
        groups = await all_of(scored(first_draw + index) for index in range(self.settings.prompts_per_step))
        replaced: list[Group] = []
        for _ in range(self.settings.replace_tied_groups):
            tied, draw = list(filter(is_tied, groups)), first_draw + len(groups) + len(replaced)
            fresh = await all_of(scored(draw + index) for index in range(len(tied)))
            groups, replaced = [group for group in groups if not is_tied(group)] + fresh, replaced + tied
        return Batch(tuple(groups), tuple(replaced), self.player.prompter.truncated - truncated_before)
