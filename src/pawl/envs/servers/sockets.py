"""One WebSocket to an OpenEnv server, which owns one environment there. Each frame gets one reply, in order."""

import asyncio
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from websockets import ConnectionClosed, InvalidStatus, State, WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from pawl.config.envs import ServerEnv
from pawl.endpoint import MAX_REPLY_BYTES, Unavailable, is_loopback, secret, shown, without_key
from pawl.envs.servers.session import Rejected, Result, as_reward
from pawl.errors import RunError

_CLOSE_SECONDS = 2
_LIBRARY_LOG = logging.getLogger(f"{__name__}.websockets")
_LIBRARY_LOG.setLevel(logging.WARNING)  # at DEBUG it would write out the key


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """None is followed: older `websockets` would take the key along to any host."""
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

    async def play(self, kind: str, data: Mapping[str, Any]) -> Result:
        reply = await self.ask({"type": kind, "data": data})
        if "observation" not in reply:
            raise Unavailable(f"the reply was not in the expected form: {self._shown(reply)}")
        observation = reply["observation"]
        if isinstance(observation, dict) and reply.get("metadata"):
            observation = {**observation, "metadata": reply["metadata"]}
        return Result(observation, as_reward(reply.get("reward")), bool(reply.get("done")))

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
            if (status := refusal.response.status_code) == 429 or (status >= 500 and status != 501):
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
    secure = "s" * (parts.scheme in ("https", "wss"))
    return parts._replace(scheme=scheme + secure, path=parts.path.removesuffix("/ws") + path).geturl()
