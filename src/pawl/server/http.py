"""What `pawl serve` and an agent's endpoint share: listening, reading a request, and the two routes for chat."""

import asyncio
import os
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from pawl.errors import InputError
from pawl.server import responses
from pawl.server.protocol import ChatBody, Parsed, Refusal, parse
from pawl.server.reader import Piece
from pawl.server.replies import Replies
from pawl.threads import cancel

MAX_BODY_BYTES = 4 * 2**20

Handler = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class ChatModel:
    answer: Callable[[ChatBody], AsyncGenerator[Piece]]
    """It refuses what it can before the first piece. Closing the pieces abandons the answer."""
    name_for: Callable[[str], str]
    """The model that answers, given the one that a request names."""
    tokenizer: Any
    store: responses.Store = field(default_factory=responses.Store)


def chat_routes(admit: Callable[[Request], ChatModel]) -> list[Route]:
    """`admit` gives the model that a request may use, or refuses it."""

    async def complete(request: Request) -> Response:
        model = admit(request)
        body = await read_body(request, ChatBody)
        replies = Replies(body, model.name_for(body.model), model.tokenizer)
        return await respond(request, model.answer(body), replies, body.stream)

    async def create_response(request: Request) -> Response:
        model = admit(request)
        body = await read_body(request, responses.ResponsesBody)
        items = model.store.items(body)
        reply = responses.Response(body, items, model.name_for(body.model), model.store)
        return await respond(request, model.answer(responses.as_chat(body, items)), reply, body.stream)

    return [route("/v1/chat/completions", complete), route("/v1/responses", create_response)]


def app_of(routes: Sequence[Route]) -> Starlette:
    async def absent(_: Request, error: Any) -> Response:
        return JSONResponse({"detail": error.detail}, error.status_code)

    return Starlette(routes=routes, exception_handlers={HTTPException: absent})


def route(path: str, handler: Handler, method: str = "POST") -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            return await handler(request)
        except Refusal as refusal:
            return JSONResponse(refusal.to_json(), refusal.status)
        except ClientDisconnect:
            return Response(status_code=499)

    return Route(path, endpoint, methods=[method])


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


class Reply(Protocol):
    def whole(self, pieces: Sequence[Piece]) -> dict[str, Any]: ...

    def events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]: ...


async def respond(request: Request, pieces: AsyncGenerator[Piece], reply: Reply, is_streamed: bool) -> Response:
    async def events() -> AsyncIterator[str]:
        async with aclosing(pieces):
            async for event in reply.events(pieces):
                yield event

    if is_streamed:
        return StreamingResponse(events(), media_type="text/event-stream")
    return JSONResponse(reply.whole(await _unless_disconnected(request, pieces)))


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
async def listening(app: Starlette, bound: socket.socket) -> AsyncIterator[str]:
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
