"""Scores in, advantages out: how much better each episode did than the others in its group."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean, stdev

from pawl.config.schema import RewardScale
from pawl.types import Group


def scores(groups: Iterable[Group]) -> list[float]:
    """The rewards that there are. An unscored episode has none, which is not the same as zero."""
    return [episode.reward for group in groups for episode in group.episodes if episode.reward is not None]


def is_tied(group: Group) -> bool:
    """Some episode was scored, and none did better than another by more than rounding."""
    rewards = scores([group])
    return bool(rewards) and math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12)


def have_failed(groups: Sequence[Group], bounds: tuple[float, float] | None) -> list[Group]:
    """Those whose best reward is in the lower half of `bounds`, or else of the rewards that `groups` earned."""
    span = bounds or scores(groups) or [0.0]
    middle = (min(span) + max(span)) / 2
    return [group for group in groups if max(scores([group]), default=middle) < middle]


def with_advantages(groups: Sequence[Group], scale: RewardScale, size: int | None = None) -> list[Group]:
    """Each reward less its group's mean, over what `scale` names. A group that grew past `size` weighs no more."""
    batch_spread = _spread(scores(groups))

    def compare(group: Group) -> Group:
        rewards = scores([group])
        if not rewards:
            return group
        baseline = fmean(rewards)
        divisors = {"mean": _mean_above_lowest(rewards), "group": _spread(rewards), "batch": batch_spread, "none": 1}
        weight = size / len(group.episodes) if size else 1
        factor = 0.0 if is_tied(group) else weight / divisors[scale]
        episodes = (
            episode
            if episode.reward is None
            else replace(episode, advantage=(episode.reward - baseline) * factor + 0.0)
            for episode in group.episodes
        )
        return replace(group, episodes=tuple(episodes))

    return [compare(group) for group in groups]


def with_own_advantages(
    groups: Sequence[Group], function: Callable[[list[float]], list[float]], size: int
) -> list[Group]:
    """`function` gets the scores of a group that has any, tied or not."""

    def compare(group: Group) -> Group:
        rewards, weight = scores([group]), size / len(group.episodes)
        values = iter(function(rewards) if rewards else ())
        episodes = (e if e.reward is None else replace(e, advantage=weight * next(values)) for e in group.episodes)
        return replace(group, episodes=tuple(episodes))

    return [compare(group) for group in groups]


def _mean_above_lowest(rewards: list[float]) -> float:
    """For rewards of 0 and 1 this is the pass rate, so a prompt that is seldom solved weighs as much as any other.

    Measured from the group's lowest reward, it suits any sign and scale, and keeps advantages from -1 to the size of
    the group less 1.
    """
    lowest = min(rewards)
    return fmean(reward - lowest for reward in rewards)


def _spread(rewards: list[float]) -> float:
    return (stdev(rewards) if len(rewards) > 1 else 0.0) + 1e-4  # as TRL has it
