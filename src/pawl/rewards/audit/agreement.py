"""One reward on pairs of answers: whether it agrees with labels, and whether their order decides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from pawl.rewards.audit.findings import Finding, FindingExample, Level, PairFigures, Scale, Share, outcome
from pawl.types import Episode, Group, Row

_NEAR_CHANCE = 0.6

Orders = Sequence[Group]
"""A pair scored with the chosen answer first and, if a judge ranks, with it second."""


@dataclass(frozen=True)
class Agreement:
    scale: Scale
    leads: bool
    pairs: Sequence[Orders]
    type: str | None

    @cached_property
    def figures(self) -> PairFigures:
        unequal = [(agrees, longer) for agrees, orders in self._scored if (longer := _is_longer(orders)) != 0.5]
        return PairFigures(
            reward=self.scale.name,
            type=self.type,
            pairs=len(self.pairs),
            unscored=len(self.pairs) - len(self._scored),
            tied=sum(agrees == 0.5 for agrees, _ in self._scored),
            agreement=Share.of([agrees for agrees, _ in self._scored]),
            longer_wins=Share.of([agrees if longer else 1 - agrees for agrees, longer in unequal]),
            longer_is_chosen=Share.of([longer for _, longer in unequal]),
            first_wins=first_wins(self.scale.name, self.pairs),
        )

    def findings(self) -> Iterator[Finding]:
        name, figures = self.scale.name, self.figures
        yield from position_findings(name, self.leads, self.pairs, self.type)
        level: Level = "warning" if self.leads else "note"
        if 10 * figures.unscored >= figures.pairs:
            failed = (g for orders in self.pairs for g in orders if None in map(self.scale.paid, g.episodes))
            group = next(failed)
            reasons = (note for e in group.episodes for key, note in e.notes.items() if key.endswith("/error"))
            message = f"{figures.unscored} of {figures.pairs} pairs were not scored. Cause: {next(reasons, 'no score')}"
            fix = "Remove the cause: the figures for the other pairs may not hold for these."
            example = FindingExample.of(group.row, name, dict(zip(("one", "the other"), group.episodes, strict=True)))
            yield Finding(level, "unscored", name, self.type, message, fix, example)
        if figures.agreement and figures.agreement.low <= 0.5:
            # A verifier ties two wrong answers, and rightly, so only the pairs that it decides count against it.
            decided = Share.of([agrees for agrees, _ in self._scored if agrees != 0.5])
            is_fault = self.leads and decided is not None and decided.high < _NEAR_CHANCE
            message = (
                f"It agrees with {figures.agreement} of {figures.agreement.count} labelled pairs, "
                f"{figures.tied} of them ties, and chance gives 50%."
            )
            fix = "Read the pairs that it gets wrong. Sharpen the reward, use a stronger judge, or label more pairs."
            example = self._example(self._scored)
            yield Finding("fault" if is_fault else level, "agreement", name, self.type, message, fix, example)
        wins, chosen = figures.longer_wins, figures.longer_is_chosen
        if wins and chosen and wins.low > max(0.5, chosen.high):
            message = f"It prefers the longer answer in {wins} of the pairs, and the labels do in {chosen}."
            fix = "Ask for brevity in the rubric, or add a `length` reward with a `max`."
            example = self._example([entry for entry in self._scored if not _is_longer(entry[1])])
            yield Finding(level, "length", name, self.type, message, fix, example)

    @cached_property
    def _scored(self) -> list[tuple[float, Orders]]:
        """A ranking that turns with the order is a tie."""
        scored = []
        for orders in self.pairs:
            sides = [[self.scale.paid(episode) for episode in side] for side in _sides(orders)]
            if None not in (*sides[0], *sides[1]):
                chosen, rejected = (fmean(paid or 0 for paid in side) for side in sides)
                scored.append((outcome(chosen, rejected), orders))
        return scored

    def _example(self, scored: Sequence[tuple[float, Orders]]) -> FindingExample:
        _, (group, *_) = min(scored, key=lambda entry: entry[0])
        return FindingExample.of(
            group.row, self.scale.name, dict(zip(("chosen", "rejected"), group.episodes, strict=True))
        )


def _sides(orders: Orders) -> list[list[Episode]]:
    """The chosen answer in each order, and the rejected one."""
    return [[group.episodes[(side + turned) % 2] for turned, group in enumerate(orders)] for side in (0, 1)]


def _is_longer(orders: Orders) -> float:
    """Whether the chosen answer has more characters. A half if they have as many."""
    return outcome(*(sum(len(message["content"]) for message in episode.replies) for episode in orders[0].episodes))


_DECIDES = 0.35
"""This far from a half, the order has decided at least 70% of the pairs."""


class _Shown(NamedTuple):
    row: Row
    first: Episode
    second: Episode


def first_wins(reward: str | None, swaps: Sequence[Sequence[Group]]) -> Share | None:
    """A judge that ignores the order gets exactly a half, whichever answers it prefers."""
    return Share.of([share for share, _ in _shares(reward, swaps)])


def position_findings(
    reward: str | None, leads: bool, swaps: Sequence[Sequence[Group]], row_type: str | None
) -> Iterator[Finding]:
    share = first_wins(reward, swaps)
    if share is None or reward is None or share.low <= 0.5 <= share.high:
        return
    level: Level = "note" if not leads else "fault" if abs(share.share - 0.5) >= _DECIDES else "warning"
    _, (one, other) = max(_shares(reward, swaps), key=lambda entry: (entry[0] - 0.5) * (share.share - 0.5))
    message = f"The answer shown first wins {share} of the time, over {share.count} pairs in both orders."
    fix = "Use `mode: probability` or `grade`, which show one answer at a time, or a stronger judge."
    example = FindingExample.of(one.row, reward, {"shown first": one.first, "shown second": other.second})
    yield Finding(level, "position", reward, row_type, message, fix, example)


def _shares(reward: str | None, swaps: Sequence[Sequence[Group]]) -> Iterator[tuple[float, list[_Shown]]]:
    for orders in swaps:
        if reward and len(shown := [pair for group in orders if (pair := _as_shown(reward, group))]) == 2:
            wins = (outcome(pair.first.rewards[reward] or 0, pair.second.rewards[reward] or 0) for pair in shown)
            yield sum(wins) / 2, shown


def _as_shown(reward: str, pair: Group) -> _Shown | None:
    """None if the judge did not rank them, or was shown them in different orders for different criteria."""
    number = pair.episodes[0].notes.get(f"{reward}/shown_as")
    if number is None:
        return None
    return _Shown(pair.row, *(pair.episodes if number == 1 else reversed(pair.episodes)))
