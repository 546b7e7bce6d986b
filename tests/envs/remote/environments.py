"""Environments on the real `openenv` package."""

import asyncio
import random
import uuid

from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    ListToolsAction,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
    serialization,
)
from pydantic import field_validator

from tests.envs.remote.hosts import Host


class Pick(Action):
    pick: int

    @field_validator("pick")
    @classmethod
    def _not_negative(cls, pick):
        if pick < 0:
            raise ValueError("negative")
        return pick


class Case(Observation):
    case: int | str
    nonce: str = ""


class Cases(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, offset=0):
        self.case, self.steps = seed + offset, 0
        return Case(case=self.case)

    def step(self, action):
        if action.pick == 666:
            raise RuntimeError("an unlucky pick")
        return Case(case=self.case, reward=None if action.pick == 667 else action.pick == self.case, done=True)

    @property
    def state(self):
        return State()


class WithNonce(Cases):
    def reset(self, seed=None):
        return Case(case=super().reset(seed).case, nonce=uuid.uuid4().hex)


class Unseeded(Cases):
    def reset(self):
        return super().reset(random.randrange(1000, 10**9))


class Sums(Cases):
    """Three turns. It shows the sum of the picks so far, and pays it at the end."""

    def step(self, action):
        self.case, self.steps = self.case + action.pick, self.steps + 1
        return Case(case=self.case, reward=self.case if self.steps == 3 else None, done=self.steps == 3)


class NoisySums(Sums):
    def step(self, action):
        self.case = random.randrange(10**9)
        return super().step(action)


class UnseededSums(Unseeded, Sums):
    pass


class HiddenSums(Sums):
    def reset(self, seed=None):
        super().reset(seed)
        return Case(case="Guess.")


class Vault(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools = FastMCP("vault")

        @tools.tool
        def peek() -> str:
            """Read the code."""
            return f"The code is {self.code}."

        @tools.tool
        def enter(code: int) -> str:
            """Try a code."""
            self.entered = code
            return "Click."

        super().__init__(tools)

    def reset(self, seed=None):
        self.code, self.entered = seed + 100, None
        return Case(case=seed)

    def step(self, action, **options):
        return self._paid(super().step(action, **options))

    async def step_async(self, action, **options):
        if hasattr(MCPEnvironment, "_async_handle_call_tool"):
            return self._paid(await super().step_async(action, **options))
        return await asyncio.to_thread(self.step, action)  # early releases have no asynchronous path

    def _paid(self, observation):
        if self.entered is not None:
            observation.reward, observation.done = float(self.entered == self.code), True
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError

    @property
    def state(self):
        return State()


def hosted(factory, capacity=4):
    return Host(create_fastapi_app(factory, Pick, Case, max_concurrent_envs=capacity))


def hosted_vault():
    class Either(CallToolAction):
        """Early releases validate `list_tools` against the action's class."""

        @classmethod
        def model_validate(cls, data):
            return (ListToolsAction if data.get("type") == "list_tools" else CallToolAction).model_validate(data)

    action = CallToolAction if hasattr(serialization, "_MCP_ACTION_TYPES") else Either
    return Host(create_fastapi_app(Vault, action, CallToolObservation, max_concurrent_envs=4))
