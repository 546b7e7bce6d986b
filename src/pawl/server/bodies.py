"""What a request may hold. As in vLLM, an unknown field is ignored, and null stands for a field's default."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator, model_validator

from pawl.server.refusal import Refusal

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
        for name in _UNSUPPORTED if isinstance(fields, dict) else ():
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
