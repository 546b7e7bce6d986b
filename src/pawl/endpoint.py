"""JSON over HTTP, with what every server that pawl calls needs: a key, limits, time-outs and retries."""

import asyncio
import ipaddress
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from time import time
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
    wait_random,
    wait_random_exponential,
)

from pawl.errors import InputError

T = TypeVar("T")
log = logging.getLogger(__name__)

MAX_REPLY_BYTES = 64 * 2**20
MAX_RETRY_AFTER = 300
_OUT_OF_CREDIT = re.compile(
    r"insufficient[ _](quota|balance|credit|funds)|credit balance|billing_hard_limit|API usage limits", re.IGNORECASE
)
_SHORTEST_REAL_KEY = 12  # a shorter one, such as EMPTY, may well occur in a reply by chance
_PASSING = (408, 409, 425, 429)
_BACK_OFF = wait_random_exponential(multiplier=0.5, min=0.1, max=30)
_RATE_LIMITED = wait_exponential(multiplier=2, max=60) + wait_random(0, 0.5)
"""Most limits are for a minute, which five of these pauses outlast."""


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
    code: str = ""
    """OpenAI's name for the cause."""

    def __str__(self) -> str:
        return f"HTTP {self.status}: {self.message}"

    @property
    def is_out_of_credit(self) -> bool:
        """OpenAI says so with the status of a rate limit, and Anthropic with that of a bad request."""
        return self.status == 402 or bool(_OUT_OF_CREDIT.search(f"{self.code} {self.message}"))

    @property
    def is_final(self) -> bool:
        """No other request would be answered either. OpenRouter answers 403 to a single prompt that it flags."""
        is_flagged = re.search("flagged|moderation", self.message)
        return (self.status in (401, 402, 403, 404) and not is_flagged) or self.is_out_of_credit


def secret(variable: str | None) -> str | None:
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(f"The environment variable {variable} holds no key. Set it, or remove api_key_env.")
    return key


def without_key(reply: bytes, key: str | None) -> bytes:
    """A gateway can put it even in a model's reply."""
    return reply.replace(key.encode(), b"***") if key and len(key) >= _SHORTEST_REAL_KEY else reply


def shown(reply: Any, key: str | None) -> str:
    """For a message. Some servers repeat the key that they refuse."""
    text = reply if isinstance(reply, str) else json.dumps(reply, default=repr)
    return " ".join((text.replace(key, "***") if key else text)[:300].split())


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def retrying(retries: int) -> AsyncRetrying:
    """Tries again on `Unavailable`, after a growing pause or the one that the server asked for."""

    def pause(state: RetryCallState) -> float:
        failure = state.outcome.exception() if state.outcome else None
        assert isinstance(failure, Unavailable)
        return max((_RATE_LIMITED if failure.status == 429 else _BACK_OFF)(state), failure.retry_after)

    stop = stop_after_attempt(retries + 1)
    return AsyncRetrying(retry=retry_if_exception_type(Unavailable), stop=stop, wait=pause, reraise=True)


class Endpoint:
    """It connects on first use, and after `close` it can serve another event loop."""

    def __init__(self, url: str, api_key_env: str | None, timeout: float | None) -> None:
        self.url, self._key, self._timeout = url, secret(api_key_env), timeout
        self._client: httpx.AsyncClient | None = None

    async def call(self, path: str, body: Any = None, *, read: Callable[[Any], T], retries: int = 0) -> T:
        """POST `body`, or GET without one. `read` gets the reply's JSON or its text, and raises if it is garbage."""
        client = self._client = self._client or self._connect()

        async def attempt() -> T:
            reply = await self._send(client, path, body)
            try:
                return read(reply)
            except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
                raise Unavailable(f"the reply was not in the expected form: {self._shown(reply)}") from None

        return await retrying(retries)(attempt)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    def _connect(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=None,  # httpx's own would let a server drip one byte at a time for ever
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=3),
            trust_env=not is_loopback(urlsplit(self.url).hostname),
        )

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
        reply, status = _parsed(without_key(bytes(content), self._key)), response.status_code
        if status < 300:
            return reply
        refusal = Refused(status, self._shown(_complaint(reply)), _code(reply))
        if (status in _PASSING or status >= 500) and not refusal.is_out_of_credit:
            raise Unavailable(str(refusal), _retry_after(response.headers), status)
        raise refusal

    def _shown(self, reply: Any) -> str:
        return shown(reply, self._key)


_ABOUT_A_FIELD = re.compile("unsupported|not support|unknown|unrecognized|not permitted|deprecated", re.IGNORECASE)


class ChatEndpoint(Endpoint):
    """OpenAI's chat API. Servers differ in the optional fields that they take, and name the one that they refuse."""

    def __init__(
        self, name: str, url: str, api_key_env: str | None, timeout: float | None, optional: Collection[str] = ()
    ) -> None:
        """`optional` are further fields that a request can do without."""
        address = urlsplit(url)
        path = address.path.removesuffix("/chat/completions") or "/v1"
        super().__init__(address._replace(path=path).geturl(), api_key_env, timeout)
        self._name, self._optional = name, {"max_tokens", "temperature", "top_p", "seed", *optional}
        self._left_out = {"max_completion_tokens"}

    async def models(self) -> list[str]:
        return await self.call("/models", read=lambda reply: [str(model["id"]) for model in reply["data"] or ()])

    async def complete(self, fields: Mapping[str, Any], read: Callable[[Any], T], retries: int) -> T:
        fields = {**fields, "max_completion_tokens": fields["max_tokens"]}
        while True:
            body = {field: value for field, value in fields.items() if field not in self._left_out}
            try:
                return await self.call("/chat/completions", body, read=read, retries=retries)
            except Refused as refusal:
                named = {field for field in self._optional & body.keys() if field in refusal.message}
                if "cannot both" in refusal.message:  # Anthropic's models take temperature or top_p
                    named &= {"top_p"}
                elif not _ABOUT_A_FIELD.search(refusal.message):
                    raise
                if not named:
                    raise
                for field in sorted(named & {"temperature", "top_p"} - self._left_out):
                    log.warning("%s: the server refuses `%s`, so its own default applies.", self._name, field)
                self._left_out |= named
                if "max_tokens" in named:
                    self._left_out.discard("max_completion_tokens")


def _parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return content.decode(errors="replace")


def _complaint(reply: Any) -> Any:
    reply = reply[0] if isinstance(reply, list) and len(reply) == 1 else reply  # as Gemini wraps it
    for key in ("error", "message", "detail"):
        if isinstance(reply, dict) and reply.get(key):
            reply = reply[key]
    return reply


def _code(reply: Any) -> str:
    match reply:
        case {"error": {"code": str(code)}}:
            return code
    return ""


def _retry_after(headers: httpx.Headers) -> float:
    """In seconds. OpenAI and Azure have a header of their own beside the standard one."""
    for name, read, unit in (("Retry-After-Ms", float, 1e-3), ("Retry-After", float, 1), ("Retry-After", _until, 1)):
        with suppress(KeyError, ValueError, OverflowError):
            return min(max(0.0, read(headers[name]) * unit), MAX_RETRY_AFTER)
    return 0.0


def _until(date: str) -> float:
    """One of HTTP's forms of date names no zone, and means UTC."""
    moment = parsedate_to_datetime(date)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time()
