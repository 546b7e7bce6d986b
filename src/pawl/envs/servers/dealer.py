"""Keeping the splits apart on a server that takes no seed. A hash of each prompt decides which split may have it."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from typing import Any

from pawl.data.keys import prompt_key
from pawl.envs.env import EnvFailure
from pawl.episode import Row

MAX_RESETS = 200
"""For one problem. A split that gets none from so many is taken to have no more."""

_EIGHTHS = ("confirm", "confirm", "watch", "train", "train", "train", "train", "train")


class Dealer:
    """For one task. Its rows are only tickets, each good for a fresh problem from its own split."""

    def __init__(self, splits: Collection[str]) -> None:
        """`splits` are those that have rows."""
        self._sides = [side if side in splits else "train" for side in _EIGHTHS]
        self._dealt: dict[str, dict[str, bytes]] = defaultdict(dict)
        self._spent: set[str] = set()

    async def deal(self, ticket: Row, reset: Callable[[], Awaitable[Row]]) -> Row:
        """A held-out problem is dealt once in each pass over the tickets, since a repeat is no further evidence."""
        side, dealt = ticket.values["split"], self._dealt[ticket.values["split"]]
        if ticket.place in dealt:
            dealt.clear()
            self._spent.discard(side)
        for _ in range(0 if side in self._spent else MAX_RESETS):
            key = prompt_key(row := await reset())
            if self._sides[key[0] % len(self._sides)] == side and key not in dealt.values():
                if side != "train":
                    dealt[ticket.place] = key
                return replace(row, place=ticket.place)
        self._spent.add(side)
        if side == "train":
            raise EnvFailure("the task has so few problems that all are held out. Set data.eval_size: 0")
        raise EnvFailure(f"the server has no further problem for it: {len(dealt)} fall to the {side} split")


def ticket(example: Row, side: str, number: int) -> Row:
    """It carries `example`'s prompt, for `pawl check` to show and measure."""
    place = f"{example.place}, {side} problem {number}"
    values = {**example.values, "split": side, "observation": _NotYetShown()}
    return replace(example, values=values, place=place, identity=place)


class _NotYetShown(dict[str, Any]):
    """It has every field, so that a judge's template over the observation passes its check."""

    def __missing__(self, _: str) -> "_NotYetShown":
        return self
