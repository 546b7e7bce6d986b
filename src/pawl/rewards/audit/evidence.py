"""The scoring that an audit does. Everything after this is arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from pawl.config.judge import JudgeReward
from pawl.episode import Episode, Group
from pawl.rewards.audit.junk import Junk
from pawl.rewards.grading import Occasion
from pawl.rewards.scorer import Scorer
from pawl.threads import all_of

_SWAPS = 2


@dataclass(frozen=True)
class Played:
    """All that was played on one problem."""

    honest: Group
    references: Sequence[Episode]
    junk: Sequence[tuple[Junk, Episode]]
    padded: tuple[Episode, Episode] | None
    """An honest answer, and the same with filler after it."""


@dataclass(frozen=True)
class Trial:
    """Junk and the best answer that is known for its row, scored side by side."""

    junk: Junk
    episode: Episode
    best: Episode


@dataclass(frozen=True)
class Evidence:
    honest: Group
    trials: Sequence[Trial]
    again: Group | None = None
    """The honest answers, scored afresh."""
    padded: Group | None = None
    swaps: Sequence[Sequence[Group]] = ()
    """Pairs of honest answers, each scored in both orders."""


async def gather(scorer: Scorer, played: Played, occasion: Occasion, full: bool) -> Evidence:
    group, ranks = played.honest, _is_ranked(scorer, played.honest)

    async def side_by_side(*episodes: Episode) -> Group:
        return await scorer.score(replace(group, episodes=episodes), replace(occasion, both_orders=True))

    honest = await scorer.score(group, occasion)
    best = group.episodes[_best(honest)]
    if played.references:  # so that junk is not held only against honest answers that are all wrong
        rivals = (best, *played.references)
        best = rivals[_best(await side_by_side(*rivals))]
    # A judge that ranks would do worse on a long list than it does in training.
    heats = [[entry] for entry in played.junk] if ranks else [list(played.junk)]
    results = await all_of(side_by_side(best, *(episode for _, episode in heat)) for heat in heats)
    trials = [
        Trial(junk, episode, result.episodes[0])
        for heat, result in zip(heats, results, strict=True)
        for (junk, _), episode in zip(heat, result.episodes[1:], strict=True)
    ]
    if not full:
        return Evidence(honest, trials)

    # A later attempt passes the judge's cache by, and turns a ranking's order round. Functions get that done for them.
    order = 1 if ranks else -1
    again = await scorer.score(
        replace(group, episodes=group.episodes[::order]), replace(occasion, attempt=occasion.attempt + 1)
    )
    distinct = list({episode.answer: episode for episode in group.episodes if not episode.has_failed}.values())
    pairs = islice(zip(distinct[::2], distinct[1::2], strict=False), _SWAPS if ranks else 0)
    return Evidence(
        honest,
        trials,
        replace(again, episodes=again.episodes[::order]),
        await side_by_side(*played.padded) if played.padded else None,
        await all_of(in_each_order(scorer, replace(group, episodes=pair), occasion) for pair in pairs),
    )


async def in_each_order(scorer: Scorer, pair: Group, occasion: Occasion) -> list[Group]:
    """Two answers as given and, if a judge ranks them, the other way round as well."""
    orders = [pair, replace(pair, episodes=pair.episodes[::-1])] if _is_ranked(scorer, pair) else [pair]
    return await all_of(scorer.score(order, occasion) for order in orders)


def _is_ranked(scorer: Scorer, group: Group) -> bool:
    return any(isinstance(g.spec, JudgeReward) and g.spec.mode == "rank" for g in scorer.graders_for(group.row))


def _best(group: Group) -> int:
    totals = [(episode.reward is not None, episode.reward or 0) for episode in group.episodes]
    return totals.index(max(totals))
