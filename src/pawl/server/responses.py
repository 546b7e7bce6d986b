"""OpenAI's Responses API, as another form of a chat completion."""

import itertools
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, field_validator

from pawl.server.protocol import Body, ChatBody, Refusal, Text, parse
from pawl.server.reader import Piece

Json = dict[str, Any]

_MOST_STORED = 1024
_EMPTY: dict[str, tuple[Json, Json]] = {
    "message": ({"role": "assistant"}, {"type": "output_text", "annotations": [], "logprobs": []}),
    "reasoning": ({"summary": []}, {"type": "reasoning_text"}),
}
"""An item that holds text, and its one part."""


class Item(Body):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: str = "user"
    content: Text = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Text = ""


class TextSettings(Body):
    format: Json = Field({"type": "text"})


class ResponsesBody(Body):
    unsupported = ("conversation", "prompt", "background")

    model: str = ""
    input: list[Item] = Field([], max_length=4096, fail_fast=True)
    instructions: str = ""
    previous_response_id: str = ""
    store: bool = True
    tools: list[Json] = Field([])
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float = 1.0
    top_p: float = 1.0
    stream: bool = False
    chat_template_kwargs: Json = Field({})

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"content": given}] if isinstance(given, str) else given


class Store:
    """The latest conversations, in memory, for `previous_response_id`."""

    def __init__(self) -> None:
        self._items: dict[str, list[Item]] = {}

    def items(self, body: ResponsesBody) -> list[Item]:
        """The whole conversation that `body` asks to go on with."""
        earlier = self._items.get(body.previous_response_id) if body.previous_response_id else []
        if earlier is None:
            raise Refusal("No response has this id. Send the whole conversation.", 404, "previous_response_id")
        return [*earlier, *body.input]

    def keep(self, identifier: str, items: list[Item]) -> None:
        self._items[identifier] = items
        if len(self._items) > _MOST_STORED:
            del self._items[next(iter(self._items))]


def as_chat(body: ResponsesBody, items: Sequence[Item]) -> ChatBody:
    if other := next((tool for tool in body.tools if tool.get("type") != "function"), None):
        raise Refusal(f"Only tools of the type function are supported, not {other.get('type')!r:.60}.", param="tools")
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    chat = body.model_dump(
        include={"model", "parallel_tool_calls", "temperature", "top_p", "stream", "chat_template_kwargs"}
    )
    chat |= {
        "messages": system + _messages(items),
        "tools": [{"function": tool} for tool in body.tools],
        "tool_choice": body.tool_choice,
        "response_format": {"type": body.text.format.get("type"), "json_schema": body.text.format},
        "max_completion_tokens": body.max_output_tokens,
    }
    return parse(ChatBody, chat)


def _messages(items: Sequence[Item]) -> list[Json]:
    """An assistant's reasoning, text and calls are items of their own, and one message."""
    messages: list[Json] = []
    for item in items:
        last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "reasoning":
            messages.append({"role": "assistant", "reasoning": item.content})
        elif item.type == "function_call":
            if last is None:
                messages.append(last := {"role": "assistant"})
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            last.setdefault("tool_calls", []).append(call)
        elif item.role == "assistant" and last is not None and "content" not in last:
            last["content"] = item.content
        else:
            messages.append({"role": item.role, "content": item.content})
    return messages


class Response:
    """To one request. A whole reply is what the events of a stream add up to."""

    def __init__(self, body: ResponsesBody, items: list[Item], model: str, store: Store) -> None:
        self._body, self._items, self._store = body, items, store
        self._output: list[Json] = []
        self._tokens, self._numbers = 0, itertools.count()
        self._json: Json = body.model_dump(include={"tools", "tool_choice", "parallel_tool_calls", "text"}) | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
        }

    def whole(self, pieces: Sequence[Piece]) -> Json:
        for piece in pieces:
            list(self._take(piece))
        return self._json

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        yield self._event("created", response=self._json) + self._event("in_progress", response=self._json)
        try:
            async for piece in pieces:
                if events := "".join(self._take(piece)):
                    yield events
        except Refusal as refusal:
            failure = {"status": "failed", "error": {"code": "server_error", "message": str(refusal)}}
            yield self._event("failed", response=self._json | failure)

    def _take(self, piece: Piece) -> Iterator[str]:
        self._tokens += len(piece.tokens)
        if piece.reasoning:
            yield from self._write("reasoning", piece.reasoning)
        if piece.text or (piece.finish_reason and not piece.calls):
            yield from self._write("message", piece.text)
        for call in piece.calls:
            yield from self._open(
                {"type": "function_call", "call_id": call.id, "name": call.function.name, "arguments": ""}
            )
            self._output[-1]["arguments"] = arguments = call.function.arguments
            yield self._event("function_call_arguments.delta", **self._place(), delta=arguments)
            yield self._event(
                "function_call_arguments.done", **self._place(), name=call.function.name, arguments=arguments
            )
        if piece.finish_reason:
            yield from self._close()
            yield self._finish(piece)

    def _write(self, kind: str, text: str) -> Iterator[str]:
        if not self._output or self._output[-1]["type"] != kind:
            item, part = _EMPTY[kind]
            yield from self._open({"type": kind, "content": [], **item})
            self._output[-1]["content"].append({**part, "text": ""})
            yield self._event("content_part.added", **self._place(), content_index=0, part={**part, "text": ""})
        (written,) = self._output[-1]["content"]
        written["text"] += text
        yield self._event(f"{written['type']}.delta", **self._place(), content_index=0, delta=text, logprobs=[])

    def _open(self, item: Json) -> Iterator[str]:
        yield from self._close()
        prefix = {"message": "msg", "reasoning": "rs", "function_call": "fc"}[item["type"]]
        self._output.append(item | {"id": _new_id(prefix), "status": "in_progress"})
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close(self) -> Iterator[str]:
        for item in self._output[-1:]:
            item["status"] = "completed"
            for part in item.get("content", ()):
                yield self._event(
                    f"{part['type']}.done", **self._place(), content_index=0, text=part["text"], logprobs=[]
                )
                yield self._event("content_part.done", **self._place(), content_index=0, part=part)
            yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, piece: Piece) -> str:
        is_cut_off = piece.finish_reason == "length"
        self._json |= {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "usage": {
                "input_tokens": len(piece.prompt),
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": self._tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": len(piece.prompt) + self._tokens,
            },
        }
        if self._body.store:
            self._store.keep(self._json["id"], [*self._items, *map(Item.model_validate, self._output)])
        return self._event(self._json["status"], response=self._json)

    def _place(self) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}

    def _event(self, name: str, /, **fields: Any) -> str:
        event = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
