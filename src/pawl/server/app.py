"""The routes: the part of vLLM's HTTP API that pawl uses, and OpenAI's chat completions."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from pawl.server.access import admit, read_body
from pawl.server.answers import Answerer, Piece
from pawl.server.bodies import ChatBody, CompletionBody, LoadBody, UnloadBody
from pawl.server.catalog import Catalog
from pawl.server.prompts import Prompts
from pawl.server.refusal import Refusal
from pawl.server.replies import Replies
from pawl.threads import cancel
from pawl.version import __version__

Handler = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Service:
    catalog: Catalog
    prompts: Prompts
    answerer: Answerer
    tokenizer: Any

    async def models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": self.catalog.cards()})

    async def load(self, request: Request) -> Response:
        await self.catalog.load(body := await read_body(request, LoadBody))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload(self, request: Request) -> Response:
        self.catalog.unload(name := (await read_body(request, UnloadBody)).lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    async def completions(self, request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        snapshot, prompts = self.catalog.find(body.model), self.prompts.of_completion(body)
        sequences = self.answerer.plan(prompts, body, body.max_tokens, body.logprobs or 0, snapshot)
        return await self._respond(request, body, self.answerer.pieces(sequences, body, is_chat=False))

    async def chat(self, request: Request) -> Response:
        body = await read_body(request, ChatBody)
        snapshot, prompts = self.catalog.find(body.model), self.prompts.of_chat(body)
        max_tokens, alternatives = body.max_completion_tokens or body.max_tokens, body.top_logprobs * body.logprobs
        sequences = self.answerer.plan(prompts, body, max_tokens, alternatives, snapshot)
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
