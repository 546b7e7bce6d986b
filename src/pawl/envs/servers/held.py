"""A server that takes no seed: its episode is held while a group is sampled, and each action is a step of it."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pawl.endpoint import Unavailable
from pawl.envs.env import Env, EnvFailure, Problem, Step
from pawl.envs.servers.actions import json_action
from pawl.envs.servers.dealer import Dealer
from pawl.envs.servers.link import Link
from pawl.envs.servers.session import Action, Rejected, Result, Session
from pawl.envs.servers.tasks import ProbedTask
from pawl.episode import Message, Row
from pawl.errors import RunError

MUST_REPEAT = (
    "pawl cannot then score each answer of a group on the problem that it was shown. Change the server so that its "
    "reset takes `seed` and draws the problem from it, or so that a step only scores, and leaves the episode as it is."
)
TRUSTED_AFTER = 3
"""Groups whose rewards differed and yet repeated. After these, one that does not is taken for an accident."""

_LOST = (None, 502, 504)


class HeldTask:
    def __init__(self, link: Link, task: ProbedTask, dealer: Dealer) -> None:
        self.link, self.task, self._dealer, self.sound_groups = link, task, dealer, 0

    @asynccontextmanager
    async def pose(self, row: Row) -> AsyncIterator[Problem]:
        async with self.link.server.session() as session:

            async def reset() -> Row:
                return await self.link.reset(session, self.task, None)

            group = _Group(self, session)
            try:
                row = await self._dealer.deal(row, lambda: self.link.patiently(reset))
            except EnvFailure as failure:
                group.failure = str(failure)
            yield Problem(row, lambda _: group)
            if not group.failure and len({step.reward for step in group.accepted}) > 1:
                self.sound_groups += 1


class _Group(Env):
    """The environment of every episode in a group, since they have one turn and so no state of their own.

    After each new action the best so far is sent again, and must earn what it did. The start-up probe cannot show
    as much: its action is seldom right, and a wrong action earns the same on any problem.
    """

    def __init__(self, held: HeldTask, session: Session) -> None:
        self._held, self._link, self._session, self._turn = held, held.link, session, asyncio.Lock()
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
            return self._link.invalid(refusal)
        async with self._turn:
            if (key := json.dumps(action)) not in self._steps:
                self._steps[key] = await self._score(action)
            return self._steps[key]

    async def _score(self, action: Action) -> Step:
        result = await self._send(action)
        if isinstance(result, Result) and result.reward is not None:
            self._best = max(self._best or (result.reward, action), (result.reward, action), key=lambda pair: pair[0])
        if self._best:
            await self._confirm(*self._best)
        if isinstance(result, Rejected):
            return self._link.invalid(result)
        self.accepted.append(step := self._link.last(self._held.task, result, result.reward))
        return step

    async def _confirm(self, reward: float, action: Action) -> None:
        again: Result | Exception
        try:
            again = await self._send(action)
        except EnvFailure as failure:
            if self.failure:
                raise
            again = failure
        if isinstance(again, Result) and again.reward == reward:
            return
        then = again.reward if isinstance(again, Result) else f"nothing ({again})"
        self.failure = f"after one reset the same action earned {reward} and then {then}"
        trust, self._held.sound_groups = self._held.sound_groups, 0
        if trust < TRUSTED_AFTER:
            cause = f"The server takes no seed, and {self.failure}."
            raise RunError(f"{self._place}  {cause} {MUST_REPEAT} No other client may use it meanwhile.")
        raise EnvFailure(self.failure)

    async def _send(self, action: Action) -> Result | Rejected:
        async def attempt() -> Result | Rejected:
            try:
                return await self._session.step(action)
            except Rejected as refusal:
                return refusal
            except Unavailable as failure:
                if failure.status in _LOST:  # a server that has restarted would score another problem
                    self.failure = f"the server failed: {failure}"
                    raise self._link.given_up(failure, began) from None
                raise

        if self.failure:
            raise EnvFailure(self.failure)
        began = time.monotonic()
        result = await self._link.patiently(attempt)
        self._link.answered()
        return result
