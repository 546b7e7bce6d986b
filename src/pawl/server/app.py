"""The routes of `pawl serve`: the part of vLLM's HTTP API that pawl uses, and OpenAI's for chat."""

import os
import secrets
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from pawl.endpoint import is_loopback
from pawl.errors import InputError
from pawl.server.generate import Catalog, Generator
from pawl.server.http import ChatModel, Handler, app_of, chat_routes, read_body, respond, route
from pawl.server.prompts import Prompts
from pawl.server.protocol import ChatBody, CompletionBody, LoadBody, Refusal, UnloadBody
from pawl.server.reader import Piece
from pawl.server.replies import Replies
from pawl.version import __version__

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


def admit(request: Request, key: str | None) -> None:
    """With no key, the Host header keeps out web pages that have pointed a name of their own at this machine."""
    if key is None:
        if not is_loopback(request.url.hostname):
            raise Refusal("Without an API key, this server answers only at a loopback address.", 403)
    elif not secrets.compare_digest(request.headers.get("Authorization", "").encode(), f"Bearer {key}".encode()):
        raise Refusal("The API key is missing or wrong.", 401)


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
        replies = Replies(body, self.catalog.name_for(body.model), self.tokenizer)
        return await respond(request, self.answerer.pieces(sequences, body), replies, body.stream)

    def chat(self, body: ChatBody) -> AsyncGenerator[Piece]:
        snapshot, prompt = self.catalog.find(body.model), self.prompts.of_chat(body)
        max_tokens, top_logprobs = body.max_completion_tokens or body.max_tokens, body.top_logprobs * body.logprobs
        return self.answerer.pieces(self.answerer.plan([prompt], body, max_tokens, top_logprobs, snapshot), body)


def build_app(service: Service, key: str | None) -> Starlette:
    model = ChatModel(service.chat, service.catalog.name_for, service.tokenizer)

    def admitted(request: Request) -> ChatModel:
        admit(request, key)
        return model

    def guarded(path: str, handler: Handler, method: str = "POST") -> Route:
        async def checked(request: Request) -> Response:
            admit(request, key)
            return await handler(request)

        return route(path, checked, method)

    always = [
        Route("/health", Response(), methods=["GET"]),
        Route("/version", JSONResponse({"version": __version__}), methods=["GET"]),
        guarded("/v1/models", service.models, "GET"),
        guarded("/v1/completions", service.completions),
        *chat_routes(admitted),
    ]
    adapters = [guarded("/v1/load_lora_adapter", service.load), guarded("/v1/unload_lora_adapter", service.unload)]
    return app_of(always + adapters if service.catalog.folder else always)
