"""An episode on a server that gives the same problem for the same seed, and the rules for when a server fails."""

import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import TypeVar

from pawl.config.envs import ServerEnv
from pawl.endpoint import Unavailable, retrying
from pawl.envs.remote.tasks import (
    Action,
    ProbedTask,
    Rejected,
    Server,
    Session,
    StepResult,
    json_action,
    tool_actions,
    tool_message,
)
from pawl.errors import InputError, RunError
from pawl.types import Env, EnvFailure, Message, Row, Step

T = TypeVar("T")


OUTAGES = 3
"""Failures in a row, each after all of its retries, that stop a run. Those that overlap in time count as one."""
NO_REWARD = "the server ended the episode without a reward. It must send a finite number, even if that is 0"


class Connection:
    def __init__(self, server: Server, settings: ServerEnv, is_sole_reward: bool) -> None:
        self.server, self.settings, self._is_sole_reward = server, settings, is_sole_reward
        self._outages, self._last_outage = 0, 0.0

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try until `env.retries` runs out, and then raise EnvFailure; or RunError, if the server seems to be gone."""
        began = time.monotonic()
        try:
            return await retrying(self.settings.retries)(attempt)
        except Unavailable as failure:
            raise self.given_up(failure, began) from None

    def given_up(self, failure: Unavailable, began: float) -> EnvFailure | RunError:
        if failure.status != 500 and began >= self._last_outage:  # an environment that raises is still there
            self._outages, self._last_outage = self._outages + 1, time.monotonic()
        if self._outages < OUTAGES:
            return EnvFailure(f"the server failed: {failure}")
        fix = "Start it again, or raise env.timeout or env.retries."
        return RunError(f"The server at {self.settings.url} has stopped answering: {failure}. {fix}")

    def answered(self) -> None:
        """Call it after a step: a server can be stuck although it still resets."""
        self._outages = 0

    async def reset(self, session: Session, task: ProbedTask, seed: int | None) -> Row:
        try:
            result = await session.reset(task.templates.reset, seed if task.sends_seed else None)
            return task.row(result.observation, seed)
        except Rejected as refusal:
            raise EnvFailure(f"the server refused the reset: {refusal}") from None
        except InputError as error:
            raise EnvFailure(str(error).rstrip(".")) from None

    def invalid(self, refusal: Rejected, earned: float = 0.0) -> Step:
        """It ends the episode: to a server of one-step problems, a second try would be a second guess."""
        reward = earned + self.settings.invalid_action_reward
        return Step(reward=reward, done=True, notes={"env/invalid_action": str(refusal)})

    def last(self, task: ProbedTask, result: StepResult, reward: float | None, was_paid: bool = False) -> Step:
        """A missing reward is not 0, unless the server has given no sign of paying and other rewards are set."""
        if reward is None and not was_paid and (task.pays or self._is_sole_reward or self.settings.use == "http"):
            raise EnvFailure(NO_REWARD)
        return Step(reward=reward, done=True, notes={"env/observation": result.observation})


class SeededEpisode(Env):
    """It takes a session only once it has an action, so a server with room for one does not hold up sampling."""

    def __init__(self, connection: Connection, task: ProbedTask) -> None:
        self._connection, self._task, self._open = connection, task, AsyncExitStack()
        self._session: Session | None = None
        self._history: list[tuple[Action, StepResult]] = []
        self._is_in_step = False
        """Whether the server's episode is where this one is."""

    async def reset(self, row: Row) -> tuple[Message, ...]:
        self._row = row
        return row.messages

    async def step(self, message: Message) -> Step:
        results: list[StepResult] = []
        try:
            actions = tool_actions(message, self._task.tools) if self._task.tools else [json_action(message)]
            if not (actions or self._history):
                raise Rejected("the answer calls no tool")
            for action in actions:
                results.append(await self._act(action))
                if results[-1].done:
                    break
        except Rejected as refusal:
            return self._connection.invalid(refusal, _total(results) or 0.0)
        if not results:
            return Step(done=True)
        if results[-1].done:
            was_paid = _total([result for _, result in self._history]) is not None
            return self._connection.last(self._task, results[-1], _total(results), was_paid)
        return Step(tuple(map(self._shown, results)), _total(results))

    async def close(self) -> None:
        await self._open.aclose()

    async def _act(self, action: Action) -> StepResult:
        session = self._session = self._session or await self._open.enter_async_context(
            self._connection.server.session()
        )

        async def attempt() -> StepResult:
            # A step that failed may have been taken all the same, so it is never simply sent again.
            was_in_step, self._is_in_step = self._is_in_step, False
            if not was_in_step:
                await self._replay(session)
            result = await session.step(action)
            self._is_in_step = True
            return result

        try:
            result = await self._connection.patiently(attempt)
        except Rejected:
            self._connection.answered()
            raise
        self._connection.answered()
        self._history.append((action, result))
        return result

    async def _replay(self, session: Session) -> None:
        """Bring a fresh episode to where this one is, and check that it shows all that the policy was shown."""
        if (await self._connection.reset(session, self._task, self._row.values["seed"])).messages != self._row.messages:
            raise EnvFailure("its seed now gives another problem. Has the server changed, or has it another client?")
        for action, before in self._history:
            try:
                now = await session.step(action)
            except Rejected:
                now = None
            if not now or (now.reward, now.done, self._shown(now)) != (before.reward, False, self._shown(before)):
                raise EnvFailure("the server failed part-way, and the episode went another way when it was replayed")

    def _shown(self, result: StepResult) -> Message:
        if self._task.tools:
            return tool_message(result.observation)
        return self._task.templates.later(result.observation, self._row.place)


def _total(results: list[StepResult]) -> float | None:
    rewards = [result.reward for result in results if result.reward is not None]
    return sum(rewards) if rewards else None
