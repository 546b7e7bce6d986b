"""What the episodes on one server share: the way to it, and the rules for when it fails or does not pay."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pawl.config.envs import ServerEnv
from pawl.endpoint import Unavailable, retrying
from pawl.envs.env import EnvFailure, Step
from pawl.envs.servers.session import Rejected, Result, Server, Session
from pawl.envs.servers.tasks import ProbedTask
from pawl.episode import Row
from pawl.errors import InputError, RunError

T = TypeVar("T")

OUTAGES = 3
"""Failures in a row, each after all of its retries, that stop a run. Those that overlap in time count as one."""
NO_REWARD = "the server ended the episode without a reward. It must send a finite number, even if that is 0"


class Link:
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
            result = await session.reset(task.wording.reset, seed if task.sends_seed else None)
            return task.row(result.observation, seed)
        except Rejected as refusal:
            raise EnvFailure(f"the server refused the reset: {refusal}") from None
        except InputError as error:
            raise EnvFailure(str(error).rstrip(".")) from None

    def invalid(self, refusal: Rejected, earned: float = 0.0) -> Step:
        """It ends the episode: to a server of one-step problems, a second try would be a second guess."""
        reward = earned + self.settings.invalid_action_reward
        return Step(reward=reward, done=True, notes={"env/invalid_action": str(refusal)})

    def last(self, task: ProbedTask, result: Result, reward: float | None, was_paid: bool = False) -> Step:
        """A missing reward is not 0, unless the server has given no sign of paying and other rewards are set."""
        if reward is None and not was_paid and (task.pays or self._is_sole_reward or self.settings.use == "http"):
            raise EnvFailure(NO_REWARD)
        return Step(reward=reward, done=True, notes={"env/observation": result.observation})
