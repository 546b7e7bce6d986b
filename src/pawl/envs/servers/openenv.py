"""`use: openenv`: a pool of sockets that shrinks to what the server has room for."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from pawl.config.envs import ServerEnv
from pawl.endpoint import Endpoint, Refused, Unavailable
from pawl.envs.servers.schema import simplest
from pawl.envs.servers.session import Action, Rejected, Result, Session
from pawl.envs.servers.sockets import Full, Socket, address

log = logging.getLogger(__name__)

IDLE_SECONDS = 5
"""An idle socket spares the server a new environment, but takes a place that another process may be waiting for."""


class OpenEnvServer:
    def __init__(self, settings: ServerEnv) -> None:
        self.settings, self.limit = settings, settings.concurrency
        self.places = asyncio.Semaphore(self.limit)
        self._http = Endpoint(address(settings.url, "http"), settings.api_key_env, settings.timeout)
        self._idle: dict[Socket, asyncio.TimerHandle] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        await self.places.acquire()
        session = _Session(self)
        try:
            yield session
        finally:
            self.put_back(session.socket)
            if session.has_place:
                self.places.release()

    async def example_action(self) -> Action:
        try:
            return await self._http.call("/schema", read=lambda schemas: dict(simplest(schemas["action"])))
        except (Unavailable, Refused):
            return {}

    async def check_isolation(self, arguments: Mapping[str, Any], action: Action) -> None:
        """If playing in one session shows in another, go on with one at a time. Call it while none is in use."""
        await self.close()
        mine, other = Socket(self.settings), Socket(self.settings)

        async def play(meddle: bool) -> tuple[bool, float | None]:
            await mine.play("reset", {"seed": 0, **arguments})
            before = await _state(mine)
            if meddle:
                await other.play("reset", {"seed": 1, **arguments})
                await _reward(other, action)
            return await _state(mine) == before, await _reward(mine, action)

        try:
            with suppress(Full, Unavailable, Rejected):  # the last two are reported once there is more to say
                if self.limit > 1 and (alone := await play(False)) != await play(True) and alone == await play(False):
                    log.warning("The server's sessions share their state, so pawl uses one at a time.")
                    self.limit = 1
        finally:
            self._hang_up(mine)
            self._hang_up(other)
            await self.close()

    async def close(self) -> None:
        for socket in list(self._idle):
            self._hang_up(socket)
        self.places = asyncio.Semaphore(self.limit)
        await asyncio.gather(*self._closing)
        await self._http.close()

    def take(self) -> Socket:
        while self._idle:
            socket, timer = self._idle.popitem()
            timer.cancel()
            if socket.is_usable:
                return socket
            self._hang_up(socket)
        return Socket(self.settings)

    def put_back(self, socket: Socket | None) -> None:
        if socket and socket.is_usable:
            self._idle[socket] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._hang_up, socket)
        elif socket:
            self._hang_up(socket)

    def _hang_up(self, socket: Socket) -> None:
        if timer := self._idle.pop(socket, None):
            timer.cancel()
        self._closing.add(task := asyncio.create_task(socket.close()))
        task.add_done_callback(self._closing.discard)


class _Session:
    def __init__(self, server: OpenEnvServer) -> None:
        self._server, self.has_place = server, True
        self.socket: Socket | None = None

    async def reset(self, arguments: Mapping[str, Any], seed: int | None) -> Result:
        server, waiting_since = self._server, time.monotonic()
        while True:
            server.put_back(self.socket)
            self.socket = server.take()
            try:
                return await self.socket.play("reset", {**({} if seed is None else {"seed": seed}), **arguments})
            except Full as full:
                if server.limit > full.capacity:  # this place is given up for good, and the session queues for another
                    server.limit, self.has_place = server.limit - 1, False
                    await server.places.acquire()
                    self.has_place, waiting_since = True, time.monotonic()
                elif time.monotonic() - waiting_since < server.settings.timeout:
                    await asyncio.sleep(random.uniform(0.05, 0.5))
                else:
                    raise Unavailable(f"other clients hold its sessions, of which it has {full.capacity}") from None

    async def step(self, action: Action) -> Result:
        assert self.socket, "reset comes first"
        return await self.socket.play("step", action)


async def _state(socket: Socket) -> Any:
    try:
        return await socket.ask({"type": "state"})
    except Unavailable:
        return None


async def _reward(socket: Socket, action: Action) -> float | None:
    try:
        return (await socket.play("step", action)).reward
    except (Rejected, Unavailable):
        return None
