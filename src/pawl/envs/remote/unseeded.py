"""A server that takes no seed. Its episode is held while a group is sampled, and each action is a step of it.

A hash of each prompt decides which split may have it.
"""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from pawl.data.keys import prompt_key
from pawl.endpoint import Unavailable
from pawl.envs.remote.episode import Connection
from pawl.envs.remote.tasks import Action, ProbedTask, Rejected, Session, StepResult, json_action
from pawl.errors import RunError
from pawl.types import Env, EnvFailure, EnvGroup, Message, Row, Step

MAX_RESETS = 200
"""For one problem. A split that gets none from so many is taken to have no more."""

_EIGHTHS = ("confirm", "confirm", "watch", "train", "train", "train", "train", "train")


class HashSplitter:
    """For one task. Its rows are placeholders, each of which stands for a fresh problem from its own split."""

    def __init__(self, splits: Collection[str]) -> None:
        """`splits` are those that have rows."""
        self._sides = [side if side in splits else "train" for side in _EIGHTHS]
        self._given: dict[str, dict[str, bytes]] = defaultdict(dict)
        self._spent: set[str] = set()

    async def next_problem(self, placeholder: Row, reset: Callable[[], Awaitable[Row]]) -> Row:
        """A held-out problem is given once in each pass over the rows, since a repeat is no further evidence."""
        side, given = placeholder.values["split"], self._given[placeholder.values["split"]]
        if placeholder.place in given:
            given.clear()
            self._spent.discard(side)
        for _ in range(0 if side in self._spent else MAX_RESETS):
            row = await reset()
            key = prompt_key(row)
            if self._sides[key[0] % len(self._sides)] == side and key not in given.values():
                if side != "train":
                    given[placeholder.place] = key
                return replace(row, place=placeholder.place)
        self._spent.add(side)
        if side == "train":
            raise EnvFailure("the task has so few problems that all are held out. Set data.eval_size: 0")
        raise EnvFailure(f"the server has no further problem for it: {len(given)} fall to the {side} split")


def placeholder(example: Row, side: str, number: int) -> Row:
    """It carries `example`'s prompt, for `pawl check` to show and measure."""
    place = f"{example.place}, {side} problem {number}"
    values = {**example.values, "split": side, "observation": _NotYetShown()}
    return replace(example, values=values, place=place, identity=place, key=place)


class _NotYetShown(dict[str, Any]):
    """It has every field, so that a judge's template over the observation passes its check."""

    def __missing__(self, _: str) -> "_NotYetShown":
        return self


MUST_REPEAT = (
    "pawl cannot then score each answer of a group on the problem that it was shown. Change the server so that its "
    "reset takes `seed` and draws the problem from it, or so that a step only scores, and leaves the episode as it is."
)
TRUSTED_AFTER = 3
"""Groups whose rewards differed and yet repeated. After these, one that does not is taken for an accident."""

_LOST = (None, 502, 504)


class UnseededTask:
    def __init__(self, connection: Connection, task: ProbedTask, splitter: HashSplitter) -> None:
        self.connection, self.task, self._splitter, self.sound_groups = connection, task, splitter, 0

    @asynccontextmanager
    async def open_group(self, row: Row) -> AsyncIterator[EnvGroup]:
        async with self.connection.server.session() as session:

            async def reset() -> Row:
                return await self.connection.reset(session, self.task, None)

            group = _Group(self, session)
            try:
                row = await self._splitter.next_problem(row, lambda: self.connection.patiently(reset))
            except EnvFailure as failure:
                group.failure = str(failure)
            yield EnvGroup(row, lambda _: group)
            if not group.failure and len({step.reward for step in group.accepted}) > 1:
                self.sound_groups += 1


class _Group(Env):
    """The environment of every episode in a group, since they have one turn and so no state of their own.

    After each new action the best so far is sent again, and must earn what it did. The start-up probe cannot show
    as much: its action is seldom right, and a wrong action earns the same on any problem.
    """

    def __init__(self, held: UnseededTask, session: Session) -> None:
        self._held, self._connection, self._session, self._turn = held, held.connection, session, asyncio.Lock()
        self._steps: dict[str, Step] = {}
        self._best: tuple[float, Action] | None = None
        self.accepted: list[Step] = []
        self.failure: str | None = None
        """Why the server's episode can no longer be trusted."""

    async def reset(self, row: Row) -> tuple[Message, ...]:
        if self.failure:
            raise EnvFailure(self.failure)
        self._place = row.place
        return row.messages

    async def step(self, message: Message) -> Step:
        try:
            action = json_action(message)
        except Rejected as refusal:
            return self._connection.invalid(refusal)
        async with self._turn:
            key = json.dumps(action)
            if key not in self._steps:
                self._steps[key] = await self._score(action)
            return self._steps[key]

    async def _score(self, action: Action) -> Step:
        result = await self._send(action)
        if isinstance(result, StepResult) and result.reward is not None:
            self._best = max(self._best or (result.reward, action), (result.reward, action), key=lambda pair: pair[0])
        if self._best:
            await self._confirm(*self._best)
        if isinstance(result, Rejected):
            return self._connection.invalid(result)
        step = self._connection.last(self._held.task, result, result.reward)
        self.accepted.append(step)
        return step

    async def _confirm(self, reward: float, action: Action) -> None:
        again: StepResult | Exception
        try:
            again = await self._send(action)
        except EnvFailure as failure:
            if self.failure:
                raise
            again = failure
        if isinstance(again, StepResult) and again.reward == reward:
            return
        then = again.reward if isinstance(again, StepResult) else f"nothing ({again})"
        self.failure = f"after one reset the same action earned {reward} and then {then}"
        trust, self._held.sound_groups = self._held.sound_groups, 0
        if trust < TRUSTED_AFTER:
            cause = f"The server takes no seed, and {self.failure}."
            raise RunError(f"{self._place}  {cause} {MUST_REPEAT} No other client may use it meanwhile.")
        raise EnvFailure(self.failure)

    async def _send(self, action: Action) -> StepResult | Rejected:
        async def attempt() -> StepResult | Rejected:
            try:
                return await self._session.step(action)
            except Rejected as refusal:
                return refusal
            except Unavailable as failure:
                if failure.status in _LOST:  # a server that has restarted would score another problem
                    self.failure = f"the server failed: {failure}"
                    raise self._connection.given_up(failure, began) from None
                raise

        if self.failure:
            raise EnvFailure(self.failure)
        began = time.monotonic()
        result = await self._connection.patiently(attempt)
        self._connection.answered()
        return result
