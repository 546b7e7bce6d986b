"""Whether a judge that ranks goes by the order in which it is shown the answers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pawl.episode import Episode, Group, Row
from pawl.rewards.audit.findings import Example, Finding, Level, Share
from pawl.rewards.audit.scales import outcome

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
    example = Example.of(one.row, reward, {"shown first": one.first, "shown second": other.second})
    yield Finding(level, "position", reward, row_type, message, fix, example)


def _shares(reward: str | None, swaps: Sequence[Sequence[Group]]) -> Iterator[tuple[float, list[_Shown]]]:
    for orders in swaps:
        if reward and len(shown := [pair for group in orders if (pair := _as_shown(reward, group))]) == 2:
            wins = (outcome(pair.first.rewards[reward] or 0, pair.second.rewards[reward] or 0) for pair in shown)
            yield sum(wins) / 2, shown


def _as_shown(reward: str, pair: Group) -> _Shown | None:
    """None if the judge did not rank them, or was shown them in different orders for different criteria."""
    if (number := pair.episodes[0].notes.get(f"{reward}/shown_as")) is None:
        return None
    return _Shown(pair.row, *(pair.episodes if number == 1 else reversed(pair.episodes)))
