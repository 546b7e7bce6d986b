"""JSON over HTTP, with what every server that pawl calls needs: a key, limits, time-outs and retries."""

import asyncio
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from time import time
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from pawl.errors import InputError

T = TypeVar("T")

MAX_REPLY_BYTES = 64 * 2**20
MAX_RETRY_AFTER = 300
_SHORTEST_REAL_KEY = 12  # a shorter one, such as EMPTY, may well occur in a reply by chance
_PASSING = (408, 409, 425, 429)
_BACK_OFF = wait_random_exponential(multiplier=0.5, min=0.1, max=30)


@dataclass
class Unavailable(Exception):
    """The request failed in a way that another try may not."""

    reason: str
    retry_after: float = 0.0
    status: int | None = None

    def __str__(self) -> str:
        return self.reason


@dataclass
class Refused(Exception):
    """The server understood, and said no."""

    status: int
    message: str

    def __str__(self) -> str:
        return f"HTTP {self.status}: {self.message}"


def secret(variable: str | None) -> str | None:
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(f"The environment variable {variable} holds no key. Set it, or remove api_key_env.")
    return key


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def retrying(retries: int) -> AsyncRetrying:
    """Tries again on `Unavailable`, after a growing pause or the one that the server asked for."""

    def pause(state: RetryCallState) -> float:
        failure = state.outcome.exception() if state.outcome else None
        return max(_BACK_OFF(state), failure.retry_after if isinstance(failure, Unavailable) else 0)

    stop = stop_after_attempt(retries + 1)
    return AsyncRetrying(retry=retry_if_exception_type(Unavailable), stop=stop, wait=pause, reraise=True)


class Endpoint:
    """It connects on first use, and after `close` it can serve another event loop."""

    def __init__(
        self, url: str, api_key_env: str | None, timeout: float | None, concurrency: int | None = None
    ) -> None:
        self.url, self._key, self._timeout, self._concurrency = url, secret(api_key_env), timeout, concurrency
        self._open: tuple[httpx.AsyncClient, asyncio.Semaphore] | None = None

    async def call(self, path: str, body: Any = None, *, read: Callable[[Any], T], retries: int = 0) -> T:
        """POST `body`, or GET without one. `read` gets the reply's JSON, or else its text, and raises if it is garbage.

        A request keeps its place among the concurrent ones while it waits to try again, so a busy server gets fewer.
        """
        client, places = self._connect()

        async def attempt() -> T:
            reply = await self._send(client, path, body)
            try:
                return read(reply)
            except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
                raise Unavailable(f"the reply was not in the expected form: {self._shown(reply)}") from None

        async with places:
            return await retrying(retries)(attempt)

    async def close(self) -> None:
        opened, self._open = self._open, None
        if opened:
            await opened[0].aclose()

    def _connect(self) -> tuple[httpx.AsyncClient, asyncio.Semaphore]:
        if self._open is None:
            client = httpx.AsyncClient(
                headers={"Content-Type": "application/json"}
                | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
                timeout=None,  # httpx's own would let a server drip one byte at a time for ever
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=3),
                trust_env=not is_loopback(self.url),
            )
            self._open = client, asyncio.Semaphore(self._concurrency or 2**31)
        return self._open

    async def _send(self, client: httpx.AsyncClient, path: str, body: Any) -> Any:
        address = urlsplit(self.url)
        url = address._replace(path=address.path + path).geturl()
        request = {"method": "GET"} if body is None else {"method": "POST", "content": json.dumps(body)}
        content = bytearray()
        try:
            async with asyncio.timeout(self._timeout), client.stream(url=url, **request) as response:  # type: ignore[arg-type]
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        raise Unavailable(f"the reply was over {MAX_REPLY_BYTES >> 20} MB")
        except TimeoutError:
            raise Unavailable(f"there was no reply within {self._timeout:g} s") from None
        except httpx.HTTPError as error:
            raise Unavailable(f"the connection failed ({self._shown(str(error) or type(error).__name__)})") from None
        if self._key and len(self._key) >= _SHORTEST_REAL_KEY:  # a gateway can put it even in a model's reply
            content = content.replace(self._key.encode(), b"***")
        reply, status = _parsed(content), response.status_code
        if status in _PASSING or status >= 500:
            raise Unavailable(f"HTTP {status}: {self._shown(_complaint(reply))}", _retry_after(response), status)
        if status >= 300:
            raise Refused(status, self._shown(_complaint(reply)))
        return reply

    def _shown(self, reply: Any) -> str:
        """Some servers repeat the key that they refuse."""
        text = reply if isinstance(reply, str) else json.dumps(reply)
        return " ".join((text.replace(self._key, "***") if self._key else text)[:300].split())


def _parsed(content: bytearray) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return content.decode(errors="replace")


def _complaint(reply: Any) -> Any:
    for key in ("error", "message", "detail"):
        if isinstance(reply, dict) and reply.get(key):
            reply = reply[key]
    return reply


def _retry_after(response: httpx.Response) -> float:
    """The header holds seconds or a date."""
    header = response.headers.get("Retry-After", "0")
    for read in (float, lambda date: parsedate_to_datetime(date).timestamp() - time()):
        try:
            return min(max(0.0, read(header)), MAX_RETRY_AFTER)
        except (ValueError, OverflowError):
            continue
    return 0.0
