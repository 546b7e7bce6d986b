"""Runs the user's agent, and is the API that it calls: one server on loopback, with a key for each episode."""

import asyncio
import os
import secrets
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from functools import cache, partial
from typing import Any

import httpx2
import openai
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from pawl.agents.episode import AgentEpisode, Gathering, Outcome
from pawl.errors import RunError
from pawl.rollout import Actor
from pawl.server.http import ChatModel, app_of, bind, chat_routes, listening, route
from pawl.server.prompts import Prompts
from pawl.server.protocol import Refusal
from pawl.threads import DaemonPool
from pawl.types import AgentGroup, Episode, Row

Agent = Callable[[openai.AsyncOpenAI, dict[str, Any]], Awaitable[Any]]

_MODEL = "policy"
_OPEN_FILES = 10_240
_CROSSED = (
    "The agent called with the client of another episode. Episodes run side by side, so hand `client` to the agent "
    "or its model, and do not keep it in a global or set it as a library's default."
)
_playing: ContextVar[str | None] = ContextVar("playing", default=None)
"""The key of the episode that a task of the agent's belongs to."""


class AgentEndpoint:
    is_repeatable = True

    def __init__(self, agent: Agent) -> None:
        self._agent, self._server = agent, AsyncExitStack()
        self._url: str | None = None
        self._models: dict[str, ChatModel] = {}
        """By the keys of the episodes that are under way."""
        self._gathering, self._prompts_for = Gathering(), cache(Prompts)
        self._app = app_of([*chat_routes(self._admit), route("/v1/models", self._list_models, "GET")])
        self._tls = httpx2.create_ssl_context()  # or each client would take 20 ms to load its own

    @asynccontextmanager
    async def open_group(self, row: Row, seed: int) -> AsyncIterator[AgentGroup]:
        if self._url is None:
            _allow_many_connections()
            bound = self._server.enter_context(bind("127.0.0.1", 0))
            self._url = await self._server.enter_async_context(listening(self._app, bound))
        yield AgentGroup(row, partial(self._play, row))

    async def close(self) -> None:
        self._url = None
        await self._server.aclose()

    async def _play(self, row: Row, actor: Actor, draw: int, member: int) -> Episode:
        prompts = self._prompts_for(actor.encoder.renderer, actor.encoder.context)
        episode, key = AgentEpisode(actor, row, draw, member, prompts, self._gathering), f"pawl-{secrets.token_hex(16)}"
        self._models[key] = ChatModel(episode.answer, lambda asked: asked or _MODEL, actor.encoder.renderer.tokenizer)
        transport = _Transport(self._app, key, episode)
        running = asyncio.run_coroutine_threadsafe(self._run(row, key, transport), _agents_loop())
        try:
            return await episode.follow(asyncio.wrap_future(running))
        finally:
            del self._models[key]

    async def _run(self, row: Row, key: str, transport: "_Transport") -> Outcome:
        _playing.set(key)
        http = openai.DefaultAsyncHttpxClient(mounts={str(self._url): transport}, verify=self._tls, trust_env=False)
        # No timeout or retries: a call waits its turn in the sampler's queue, and a second try would be a second turn.
        async with openai.AsyncOpenAI(
            base_url=f"{self._url}/v1", api_key=key, http_client=http, timeout=None, max_retries=0
        ) as client:
            try:
                return Outcome(await self._agent(client, deepcopy(dict(row.values))))
            except BaseException as error:  # also its cancellation: nobody waits for an agent that pawl has ended
                return Outcome(error=error)

    def _admit(self, request: Request) -> ChatModel:
        model = self._models.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if model is None:
            raise Refusal("This key belongs to no episode that is under way.", 401)
        return model

    async def _list_models(self, request: Request) -> Response:
        card = {"id": self._admit(request).name_for(""), "object": "model", "created": 0, "owned_by": "pawl"}
        return JSONResponse({"object": "list", "data": [card]})


class _Transport(httpx2.ASGITransport):
    """The episode's own client reaches the server's routes with no socket, which saves a third of a call's cost."""

    def __init__(self, app: Starlette, key: str, episode: AgentEpisode) -> None:
        super().__init__(app)
        self._key, self._episode, self._loop = key, episode, asyncio.get_running_loop()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if _playing.get() not in (None, self._key):
            self._loop.call_soon_threadsafe(self._episode.abort, RunError(_CROSSED))
            raise RunError(_CROSSED)
        answering = asyncio.run_coroutine_threadsafe(super().handle_async_request(request), self._loop)
        return await asyncio.wrap_future(answering)


@cache
def _agents_loop() -> asyncio.AbstractEventLoop:
    """Apart from pawl's, so that an agent which blocks while it calls the policy is still answered.

    It lasts as long as the process, as do the locks and clients that an agent's module has tied to it.
    """
    loop = asyncio.new_event_loop()
    loop.set_default_executor(DaemonPool())

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # from any task, they end `run_forever` as well as that task
                loop.run_forever()

    threading.Thread(target=run, name="pawl-agents", daemon=True).start()
    return loop


def _allow_many_connections() -> None:
    """An agent with a client of its own holds both ends of one, and macOS starts a process with room for 256 files."""
    if os.name == "posix":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            if 0 <= soft < _OPEN_FILES:
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES) if hard > 0 else _OPEN_FILES, hard))
