"""Scores in, advantages out: how much better each episode did than the others in its group."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Literal

from pawl.types import Group


def scores(groups: Iterable[Group]) -> list[float]:
    """The rewards that there are. An unscored episode has none, which is not the same as zero."""
    return [episode.reward for group in groups for episode in group.episodes if episode.reward is not None]


def is_tied(group: Group) -> bool:
    """Some episode was scored, and none did better than another by more than rounding."""
    rewards = scores([group])
    return bool(rewards) and math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12)


def with_advantages(groups: Sequence[Group], scale: Literal["group", "batch", "none"]) -> list[Group]:
    """Each reward less its group's mean, over the standard deviation that `scale` names."""
    batch_spread = _spread(scores(groups))

    def compare(group: Group) -> Group:
        rewards = scores([group])
        if not rewards:
            return group
        baseline = fmean(rewards)
        factor = 0.0 if is_tied(group) else 1 / {"group": _spread(rewards), "batch": batch_spread, "none": 1}[scale]
        episodes = (
            episode
            if episode.reward is None
            else replace(episode, advantage=(episode.reward - baseline) * factor + 0.0)
            for episode in group.episodes
        )
        return replace(group, episodes=tuple(episodes))

    return [compare(group) for group in groups]


def _spread(rewards: list[float]) -> float:
    return (stdev(rewards) if len(rewards) > 1 else 0.0) + 1e-4  # as TRL has it
