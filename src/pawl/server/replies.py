"""The JSON of completions and chat completions, whole or streamed."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from pawl.server.protocol import ChatBody, CompletionBody, Refusal
from pawl.server.reader import Piece

_FLOOR = -9999.0
"""JSON has no infinity."""


class Replies:
    """To one request."""

    def __init__(self, body: ChatBody | CompletionBody, model: str, tokenizer: Any) -> None:
        self._body, self._tokenizer = body, tokenizer
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time())}
        self._head["model"] = model
        self._prompt_tokens = self._completion_tokens = 0

    def whole(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        return self._of(sorted(pieces, key=lambda piece: piece.index)) | self._usage()

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        try:
            async for piece in pieces:
                yield f"data: {json.dumps(self._of([piece]))}\n\n"
            if self._body.stream_options.include_usage:
                yield f"data: {json.dumps(self._of([]) | self._usage())}\n\n"
        except Refusal as refusal:
            yield f"data: {json.dumps(refusal.to_json())}\n\n"
        yield "data: [DONE]\n\n"

    def _of(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        for piece in pieces:
            self._prompt_tokens += len(piece.prompt) if piece.is_first and piece.index % self._body.n == 0 else 0
            self._completion_tokens += len(piece.tokens)
        return self._head | {"choices": [self._choice(piece) for piece in pieces]}

    def _usage(self) -> dict[str, Any]:
        """Of the pieces so far."""
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return {
            "usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        }

    def _choice(self, piece: Piece) -> dict[str, Any]:
        body = self._body
        choice: dict[str, Any] = {"index": piece.index, "finish_reason": piece.finish_reason}
        if isinstance(body, ChatBody):
            choice["delta" if body.stream else "message"] = _message(piece, body.stream)
            choice["logprobs"] = self._chat_logprobs(piece) if body.logprobs else None
        else:
            choice |= {"text": piece.text, "logprobs": None if body.logprobs is None else self._text_logprobs(piece)}
        if body.return_token_ids:
            choice |= {"token_ids": piece.tokens, "prompt_token_ids": piece.prompt if piece.is_first else None}
        return choice

    def _text_logprobs(self, piece: Piece) -> dict[str, Any]:
        names, logprobs = [*map(self._name, piece.tokens)], [max(logprob, _FLOOR) for logprob in piece.logprobs]
        top = [
            {self._name(token): max(value, _FLOOR) for token, value in others.items()} | {name: logprob}
            for name, logprob, others in zip(names, logprobs, piece.top_logprobs, strict=True)
        ]
        return {"tokens": names, "token_logprobs": logprobs, "top_logprobs": top}

    def _chat_logprobs(self, piece: Piece) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            name = self._name(token)
            return {
                "token": name,
                "logprob": max(logprob, _FLOOR),
                "bytes": None if "\ufffd" in name else [*name.encode()],
            }

        positions = zip(piece.tokens, piece.logprobs, piece.top_logprobs, strict=True)
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in others.items()]}
            for token, logprob, others in positions
        ]
        return {"content": content}

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self._tokenizer.decode([token])


def _message(piece: Piece, is_streamed: bool) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant"} if piece.is_first else {}
    message["content"] = (piece.text or None) if piece.calls else piece.text
    if piece.reasoning:
        message["reasoning_content"] = piece.reasoning
    if piece.calls:
        calls = [{"type": "function", **call.model_dump()} for call in piece.calls]
        message["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)] if is_streamed else calls
    return message
