"""`use: http`: POST /reset and POST /step. No request names its episode, so there is one session at a time."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from pawl.config.envs import ServerEnv
from pawl.endpoint import Endpoint, Refused
from pawl.envs.remote.tasks import Action, Rejected, Session, StepResult, as_reward
from pawl.errors import RunError

_WANTS_AN_ACTION_KEY = re.compile(r'"missing", "loc": \["body", "action"\]')


class FlatServer:
    def __init__(self, settings: ServerEnv) -> None:
        self._endpoint = Endpoint(settings.url, settings.api_key_env, settings.timeout)
        self._turn = asyncio.Lock()
        self._latest: asyncio.Task[StepResult] | None = None
        self._arguments: Mapping[str, Any] = {}
        self._has_stepped = False

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        async with self._turn:
            if self._latest:
                # The last session may have been cancelled with a request on its way, which must not land in this one.
                await asyncio.wait([self._latest])
            yield self

    async def reset(self, arguments: Mapping[str, Any], seed: int | None) -> StepResult:
        self._arguments = arguments
        return await self._post("/reset", {"payload": {}, **({} if seed is None else {"seed": seed}), **arguments})

    async def step(self, action: Action) -> StepResult:
        result = await self._post("/step", {**self._arguments, "payload": action})
        self._has_stepped = True  # so a 404 from now on is about the action, and not the route
        return result

    async def example_action(self) -> Action:
        return {}

    async def close(self) -> None:
        latest, self._latest, self._turn = self._latest, None, asyncio.Lock()
        if latest and not latest.done():
            latest.cancel()
            await asyncio.wait([latest])
        await self._endpoint.close()

    async def _post(self, path: str, body: Mapping[str, Any]) -> StepResult:
        self._latest = asyncio.create_task(self._endpoint.call(path, body, read=_result))
        self._latest.add_done_callback(lambda task: task.cancelled() or task.exception())  # nobody may be waiting
        try:
            return await asyncio.shield(self._latest)
        except Refused as refusal:
            if _WANTS_AN_ACTION_KEY.search(refusal.message):
                raise RunError(f"{self._endpoint.url} answers as OpenEnv does. Set env.use: openenv.") from None
            if refusal.status in (400, 413, 422) or (refusal.status == 404 and path == "/step" and self._has_stepped):
                raise Rejected(str(refusal)) from None
            fix = "env.api_key_env" if refusal.status in (401, 403) else "env.url and env.tasks"
            raise RunError(f"{self._endpoint.url}{path} answered {refusal}. Check {fix}.") from None


def _result(reply: Any) -> StepResult:
    """The observation is bare or under `observation`; the reward and `done` are beside it or in it."""
    observation = reply.get("observation", reply)
    inside = observation if isinstance(observation, dict) else {}
    reward, done = (inside.get(key) if reply.get(key) is None else reply[key] for key in ("reward", "done"))
    return StepResult(observation, as_reward(reward), done is None or bool(done))
