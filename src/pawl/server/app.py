"""The routes: the part of vLLM's HTTP API that pawl uses, and OpenAI's chat completions."""

import asyncio
import json
import os
import secrets
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from pawl.endpoint import is_loopback
from pawl.errors import InputError
from pawl.server.generate import Catalog, Generator, Prompts
from pawl.server.protocol import ChatBody, CompletionBody, LoadBody, Parsed, Piece, Refusal, Replies, UnloadBody, parse
from pawl.threads import cancel
from pawl.version import __version__

MAX_BODY_BYTES = 4 * 2**20


def admit(request: Request, key: str | None) -> None:
    """With no key, the Host header keeps out web pages that have pointed a name of their own at this machine."""
    if key is None:
        if not is_loopback(request.url.hostname):
            raise Refusal("Without an API key, this server answers only at a loopback address.", 403)
    elif not secrets.compare_digest(request.headers.get("Authorization", "").encode(), f"Bearer {key}".encode()):
        raise Refusal("The API key is missing or wrong.", 401)


async def read_body(request: Request, kind: type[Parsed]) -> Parsed:
    """A web page can post to any address, but not with JSON's content type."""
    if request.headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal("Send JSON, with the header Content-Type: application/json.", 415)
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise Refusal(f"The request is too large: the limit is {MAX_BODY_BYTES >> 20} MB.", 413)
    return parse(kind, bytes(content))


KEY_VARIABLE = "PAWL_API_KEY"


def required_key(host: str) -> str | None:
    """A key that is set applies on loopback too."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The key in {KEY_VARIABLE} must be plain ASCII.")
    if not key and not is_loopback(host):
        fix = f"Put one in the environment variable {KEY_VARIABLE}, or leave out --host."
        raise InputError(f'Other machines could reach "{host}", so it needs an API key. {fix}', "--host")
    return key or None


def bind(host: str, port: int) -> socket.socket:
    """It does not listen yet. Until the model is ready, clients are refused and not kept waiting."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if os.name == "posix":  # so that a restart need not wait for old connections to expire
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host, port))
    except (OSError, OverflowError, TypeError) as error:
        bound.close()
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port.") from None
    return bound


@asynccontextmanager
async def listening(app: ASGIApp, bound: socket.socket) -> AsyncIterator[str]:
    """Yields the address. Requests that are under way at the end are cut off, and clients can send them elsewhere."""
    options = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_keep_alive=30)
    server = uvicorn.Server(options)
    bound.listen(options.backlog)
    running = asyncio.create_task(server.serve([bound]))
    host, port = bound.getsockname()[:2]
    try:
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        server.should_exit = True
        while not running.done():
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([running], timeout=0.05)
        running.result()


Handler = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Service:
    catalog: Catalog
    prompts: Prompts
    answerer: Generator
    tokenizer: Any

    async def models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": self.catalog.cards()})

    async def load(self, request: Request) -> Response:
        body = await read_body(request, LoadBody)
        await self.catalog.load(body)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload(self, request: Request) -> Response:
        name = (await read_body(request, UnloadBody)).lora_name
        self.catalog.unload(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    async def completions(self, request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        snapshot, prompts = self.catalog.find(body.model), self.prompts.of_completion(body)
        sequences = self.answerer.plan(prompts, body, body.max_tokens, body.logprobs or 0, snapshot)
        return await self._respond(request, body, self.answerer.pieces(sequences, body, is_chat=False))

    async def chat(self, request: Request) -> Response:
        body = await read_body(request, ChatBody)
        snapshot, prompts = self.catalog.find(body.model), self.prompts.of_chat(body)
        max_tokens, top_logprobs = body.max_completion_tokens or body.max_tokens, body.top_logprobs * body.logprobs
        sequences = self.answerer.plan(prompts, body, max_tokens, top_logprobs, snapshot)
        return await self._respond(request, body, self.answerer.pieces(sequences, body, is_chat=True))

    async def _respond(
        self, request: Request, body: ChatBody | CompletionBody, pieces: AsyncGenerator[Piece]
    ) -> Response:
        replies = Replies(body, body.model or self.catalog.default, self.tokenizer)
        if body.stream:
            events = _events(pieces, replies, body.stream_options.include_usage)
            return StreamingResponse(events, media_type="text/event-stream")
        whole = await _unless_disconnected(request, pieces)
        return JSONResponse(replies.of(sorted(whole, key=lambda piece: piece.index)) | replies.usage())


def build_app(service: Service, key: str | None) -> Starlette:
    def guarded(path: str, handler: Handler, method: str = "POST") -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                admit(request, key)
                return await handler(request)
            except Refusal as refusal:
                return JSONResponse(refusal.to_json(), refusal.status)
            except ClientDisconnect:
                return Response(status_code=499)

        return Route(path, endpoint, methods=[method])

    async def absent(_: Request, error: Any) -> Response:
        return JSONResponse({"detail": error.detail}, error.status_code)

    routes = [
        Route("/health", Response(), methods=["GET"]),
        Route("/version", JSONResponse({"version": __version__}), methods=["GET"]),
        guarded("/v1/models", service.models, "GET"),
        guarded("/v1/completions", service.completions),
        guarded("/v1/chat/completions", service.chat),
    ]
    if service.catalog.folder:
        routes += [guarded("/v1/load_lora_adapter", service.load), guarded("/v1/unload_lora_adapter", service.unload)]
    return Starlette(routes=routes, exception_handlers={HTTPException: absent})


async def _unless_disconnected(request: Request, pieces: AsyncGenerator[Piece]) -> list[Piece]:
    """The body has been read, so all that can still be received is that the client has left."""

    async def collect() -> list[Piece]:
        return [piece async for piece in pieces]

    answering, leaving = asyncio.create_task(collect()), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise ClientDisconnect
        return answering.result()
    finally:
        await cancel([answering, leaving])


async def _events(pieces: AsyncGenerator[Piece], replies: Replies, with_usage: bool) -> AsyncIterator[str]:
    try:
        async with aclosing(pieces):
            async for piece in pieces:
                yield f"data: {json.dumps(replies.of([piece]))}\n\n"
        if with_usage:
            yield f"data: {json.dumps(replies.of([]) | replies.usage())}\n\n"
    except Refusal as refusal:
        yield f"data: {json.dumps(refusal.to_json())}\n\n"
    yield "data: [DONE]\n\n"
