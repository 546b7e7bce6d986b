"""`use: openenv`: WebSockets, each of which owns one environment, in a pool that shrinks to the server's room."""

import asyncio
import json
import logging
import random
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from websockets import ConnectionClosed, InvalidStatus, State, WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from pawl.config.envs import ServerEnv
from pawl.endpoint import MAX_REPLY_BYTES, Endpoint, Refused, Unavailable, is_loopback, secret, shown, without_key
from pawl.envs.remote.tasks import Action, Rejected, Session, StepResult, as_reward
from pawl.errors import RunError

log = logging.getLogger(__name__)


_CLOSE_SECONDS = 2
_LIBRARY_LOG = logging.getLogger(f"{__name__}.websockets")
_LIBRARY_LOG.setLevel(logging.WARNING)  # at DEBUG it would write out the key


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """None is followed, so the key goes to no other host."""
        return exc


class Full(Exception):
    """The server has no room for another environment."""

    def __init__(self, capacity: Any) -> None:
        self.capacity = capacity if isinstance(capacity, int) and capacity > 0 else 1


class Socket:
    """It connects on first use, and never again: a second connection would be another environment."""

    def __init__(self, settings: ServerEnv) -> None:
        self._settings, self._key = settings, secret(settings.api_key_env)
        self._connection: ClientConnection | None = None
        self._is_spent = False

    @property
    def is_usable(self) -> bool:
        return not self._is_spent and (self._connection is None or self._connection.state is State.OPEN)

    async def play(self, kind: str, data: Mapping[str, Any]) -> StepResult:
        reply = await self.ask({"type": kind, "data": data})
        if "observation" not in reply:
            raise Unavailable(f"the reply was not in the expected form: {self._shown(reply)}")
        observation = reply["observation"]
        if isinstance(observation, dict) and reply.get("metadata"):
            observation = {**observation, "metadata": reply["metadata"]}
        return StepResult(observation, as_reward(reply.get("reward")), bool(reply.get("done")))

    async def ask(self, frame: Mapping[str, Any]) -> dict[str, Any]:
        if not self.is_usable:
            raise Unavailable("the connection was lost")
        self._is_spent = True  # if this is cut short, the next frame would get this one's reply
        text = await self._exchange(json.dumps(frame))
        try:
            reply = json.loads(text)
            is_error, data = reply["type"] == "error", dict(reply["data"])
        except (LookupError, TypeError, ValueError, RecursionError):
            raise Unavailable(f"the reply was not in the expected form: {self._shown(text)}") from None
        self._is_spent = is_error and data.get("code") not in ("VALIDATION_ERROR", "EXECUTION_ERROR")
        if is_error:
            raise self._failure(data)
        return data

    async def close(self) -> None:
        """Saying so first lets the server free the place before the connection ends."""
        was_usable, self._is_spent = self.is_usable, True
        if connection := self._connection:
            try:
                with suppress(ConnectionClosed, TimeoutError):
                    async with asyncio.timeout(_CLOSE_SECONDS):
                        await (connection.send('{"type": "close"}') if was_usable else connection.close())
                        await connection.wait_closed()
            finally:
                connection.transport.abort()

    async def _exchange(self, frame: str) -> str:
        url, timeout = self._settings.url, self._settings.timeout
        try:
            async with asyncio.timeout(timeout):
                self._connection = self._connection or await self._connect()
                with suppress(ConnectionClosed):  # a full server says so unasked, and hangs up
                    await self._connection.send(frame)
                reply = await self._connection.recv(decode=False)
                return without_key(reply, self._key).decode(errors="replace")
        except TimeoutError:
            raise Unavailable(f"there was no reply within {timeout:g} s") from None
        except InvalidStatus as refusal:
            status = refusal.response.status_code
            if status == 429 or (status >= 500 and status != 501):
                raise Unavailable(f"the connection failed (HTTP {status})") from None
            fix = "Check env.url and env.api_key_env. For a server with only /reset and /step, set env.use: http."
            raise RunError(f"{url} refused a WebSocket at /ws (HTTP {status}). {fix}") from None
        except (OSError, WebSocketException) as error:
            raise Unavailable(f"the connection failed ({self._shown(str(error) or type(error).__name__)})") from None

    async def _connect(self) -> ClientConnection:
        return await _Connect(
            address(self._settings.url, "ws", "/ws"),
            additional_headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            proxy=None if is_loopback(urlsplit(self._settings.url).hostname) else True,
            max_size=MAX_REPLY_BYTES,
            logger=_LIBRARY_LOG,
            open_timeout=None,
            ping_interval=None,  # a server that is busy with a step may not answer them
        )

    def _failure(self, error: Mapping[str, Any]) -> Exception:
        message = self._shown(error.get("errors") or error.get("message"))
        match error.get("code"):
            case "CAPACITY_REACHED":
                return Full(error.get("max_sessions"))
            case "VALIDATION_ERROR" | "INVALID_JSON":
                return Rejected(message)
            case "SESSION_ERROR" if "serialize unknown type" in message:  # the error of the action's own validator
                return Rejected("the action's own validator refused it")
            case "EXECUTION_ERROR":
                return Unavailable(f"the environment raised: {message}", status=500)
        return Unavailable(f"{self._shown(error.get('code'))}: {message}")

    def _shown(self, value: Any) -> str:
        return shown(value, self._key)


def address(url: str, scheme: str, path: str = "") -> str:
    """`env.url` may be written with either scheme, and with or without /ws."""
    parts = urlsplit(url)
    secure = "s" if parts.scheme in ("https", "wss") else ""
    return parts._replace(scheme=scheme + secure, path=parts.path.removesuffix("/ws") + path).geturl()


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
        task = asyncio.create_task(socket.close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)


class _Session:
    def __init__(self, server: OpenEnvServer) -> None:
        self._server, self.has_place = server, True
        self.socket: Socket | None = None

    async def reset(self, arguments: Mapping[str, Any], seed: int | None) -> StepResult:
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

    async def step(self, action: Action) -> StepResult:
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


_PLAIN = {"boolean": False, "null": None}
_MAX_PARTS = 1000


def simplest(schema: Any) -> Any:
    """A value with only the required fields. It may miss a pattern or a bound, and raises if `schema` is malformed."""
    parts = 0

    def build(part: Any, depth: int) -> Any:
        nonlocal parts
        parts = parts + 1
        if parts > _MAX_PARTS or depth > 20:
            raise ValueError("the schema requires too much")
        if "$ref" in part:
            return build(schema["$defs"][part["$ref"].rpartition("/")[2]], depth + 1)
        if "const" in part:
            return part["const"]
        if given := part.get("examples") or part.get("enum"):
            return given[0]
        if options := part.get("anyOf") or part.get("oneOf"):
            return build(options[0], depth + 1)
        match part.get("type", "object"):
            case "object":
                return {name: build(part["properties"][name], depth + 1) for name in part.get("required", ())}
            case "array":
                return [build(part["items"], depth + 1) for _ in range(part.get("minItems", 0))]
            case "string":
                return "a" * min(part.get("minLength", 1), _MAX_PARTS)
            case "integer" | "number":
                return int(part.get("minimum", 1))
        return _PLAIN[part["type"]]

    return build(schema, 0)
