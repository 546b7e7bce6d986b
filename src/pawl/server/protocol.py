"""The JSON of requests, replies and refusals. As in vLLM, an unknown field is ignored, and null is the default."""

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator, model_validator

from pawl.types import Tokens


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def to_json(self) -> dict[str, object]:
        kind = {404: "NotFoundError", 500: "InternalServerError"}.get(self.status, "BadRequestError")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}


MAX_ANSWERS = 128
"""In one request."""

_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
_UNSUPPORTED = (
    *("presence_penalty", "frequency_penalty", "logit_bias", "echo", "suffix", "use_beam_search", "prompt_logprobs"),
    *("tools", "functions", "response_format", "structured_outputs", "chat_template", "continue_final_message"),
)
"""To ignore one of these would give a different answer from the one asked for."""


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else fields


class UnloadBody(Body):
    lora_name: str = Field(min_length=1, max_length=256)


class LoadBody(UnloadBody):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False


class StreamOptions(Body):
    include_usage: bool = False


class SamplingBody(Body):
    model: str = ""
    n: int = Field(1, ge=1, le=MAX_ANSWERS)
    seed: int = Field(-1, ge=-(2**63), lt=2**63)
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    stop_token_ids: _Ids = Field([], max_length=128)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            for name in _UNSUPPORTED:
                if fields.get(name) and fields[name] != {"type": "text"}:
                    raise Refusal(f"pawl serve does not support {name}.", param=name)
        return fields

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionBody(SamplingBody):
    prompt: list[str | _Ids] = Field(min_length=1, max_length=MAX_ANSWERS)
    max_tokens: int = Field(16, ge=1)
    logprobs: _Alternatives | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, prompt: Any) -> Any:
        return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only text is supported")
        return "\n".join(part["text"] for part in content)


class ChatBody(SamplingBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=2048, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    chat_template_kwargs: dict[str, bool | int | Annotated[str, Field(max_length=1024)]] = Field({}, max_length=16)


Parsed = TypeVar("Parsed", bound=Body)


def parse(kind: type[Parsed], content: bytes) -> Parsed:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        field = str(problem["loc"][0]) if problem["loc"] else None
        raise Refusal(f"{field or 'The request'}: {problem['msg']}.", param=field) from None


_FLOOR = -9999.0
"""JSON has no infinity."""


@dataclass(frozen=True)
class Piece:
    """What an answer has gained since its last piece."""

    index: int
    prompt: Tokens
    text: str
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[Mapping[int, float]]
    is_first: bool
    finish_reason: str | None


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

    def of(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        for piece in pieces:
            self._prompt_tokens += len(piece.prompt) if piece.is_first and piece.index % self._body.n == 0 else 0
            self._completion_tokens += len(piece.tokens)
        return self._head | {"choices": [self._choice(piece) for piece in pieces]}

    def usage(self) -> dict[str, Any]:
        """Of the pieces so far."""
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return {
            "usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        }

    def _choice(self, piece: Piece) -> dict[str, Any]:
        body = self._body
        choice: dict[str, Any] = {"index": piece.index, "finish_reason": piece.finish_reason}
        if isinstance(body, ChatBody):
            message = ({"role": "assistant"} if piece.is_first else {}) | {"content": piece.text}
            choice["delta" if body.stream else "message"] = message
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
