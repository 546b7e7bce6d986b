"""The JSON of requests and refusals. As in vLLM, an unknown field is ignored, and null is the default."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param
        self.code: int | str = status

    def to_json(self) -> dict[str, object]:
        kind = {404: "NotFoundError", 500: "InternalServerError"}.get(self.status, "BadRequestError")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class ContextFull(Refusal):
    """Agent frameworks know it by OpenAI's code, and may then shorten their history."""

    def __init__(self, size: str, context: int) -> None:
        super().__init__(
            f"The prompt is too long: it has {size}, and this model's maximum context length is {context} tokens."
        )
        self.code = "context_length_exceeded"


MAX_ANSWERS = 128
"""In one request."""

_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
_UNSUPPORTED = ("echo", "suffix", "use_beam_search", "prompt_logprobs", "functions", "chat_template")


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[tuple[str, ...]] = ()
    """To ignore one of these would give a different answer from the one asked for."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name in cls.unsupported:
            if fields.get(name) and fields[name] != {"type": "text"}:
                raise Refusal(f"pawl does not support {name} here.", param=name)
        return {name: value for name, value in fields.items() if value is not None}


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
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, float] = Field({})
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    stop_token_ids: _Ids = Field([], max_length=128)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class StructuredOutputs(Body):
    grammar: str = Field(min_length=1)


class CompletionBody(SamplingBody):
    unsupported = (*_UNSUPPORTED, "tools", "response_format")

    structured_outputs: StructuredOutputs | None = None
    prompt: list[str | _Ids] = Field(min_length=1, max_length=MAX_ANSWERS)
    max_tokens: int = Field(16, ge=1)
    logprobs: _Alternatives | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, prompt: Any) -> Any:
        return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


def joined(content: Any) -> Any:
    """Content may come in parts."""
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text is supported")
    return "\n".join(part["text"] for part in content)


Text = Annotated[str, BeforeValidator(joined)]


class Function(Body):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ToolChoice(Body):
    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[Function] | None = None
    """Those that may be called, if not all."""
    is_named: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_any_form(cls, choice: Any) -> Any:
        """The Responses API has the same forms, less a level of nesting."""
        if not isinstance(choice, dict):
            return {"mode": choice}
        if choice.get("type") != "allowed_tools":
            return {"mode": "required", "tools": [choice.get("function", choice)], "is_named": True}
        return choice.get("allowed_tools", choice)

    @field_validator("tools", mode="before")
    @classmethod
    def _unnested(cls, tools: Any) -> Any:
        if not isinstance(tools, list):
            return tools
        return [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]


class FunctionCall(Body):
    name: str
    arguments: str = ""


class ToolCall(Body):
    id: str = ""
    function: FunctionCall


class JsonSchema(Body):
    value: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema = JsonSchema()


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning", "reasoning_content"))
    tool_calls: list[ToolCall] = Field([])
    tool_call_id: str = ""


class ChatBody(SamplingBody):
    unsupported = (*_UNSUPPORTED, "structured_outputs")

    messages: list[ChatMessage] = Field(min_length=1, max_length=2048, fail_fast=True)
    tools: list[Tool] = Field([], max_length=256, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice.model_construct()
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    continue_final_message: bool = False
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    chat_template_kwargs: dict[str, bool | int | Annotated[str, Field(max_length=1024)]] = Field({}, max_length=16)

    @property
    def functions(self) -> dict[str, dict[str, Any]]:
        """Those that the answer may call, with their parameters."""
        offered, choice = {tool.function.name: tool.function.parameters for tool in self.tools}, self.tool_choice
        allowed = offered.keys() if choice.tools is None else {function.name for function in choice.tools}
        return {name: parameters for name, parameters in offered.items() if name in allowed and choice.mode != "none"}

    @property
    def must_call(self) -> bool:
        return self.tool_choice.mode == "required"

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """What an answer that makes no call must fit."""
        asked = self.response_format
        if asked.type == "text" or self.must_call:
            return None
        return asked.json_schema.value or {"type": "object"}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.must_call and not self.functions:
            raise Refusal("tool_choice asks for a function that is not among the tools.", param="tool_choice")
        if self.response_format.type == "json_schema" and self.response_format.json_schema.value is None:
            raise Refusal("A format of the type json_schema needs json_schema.schema.", param="response_format")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise Refusal("continue_final_message needs the assistant's message last.", param="messages")
        if self.continue_final_message and (self.must_call or self.answer_schema):
            raise Refusal("continue_final_message goes with no response_format or tool_choice.", param="messages")
        return self


Parsed = TypeVar("Parsed", bound=Body)


def parse(kind: type[Parsed], content: bytes | dict[str, Any]) -> Parsed:
    try:
        return kind.model_validate_json(content) if isinstance(content, bytes) else kind.model_validate(content)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        place = [str(part) for part in problem["loc"] if str(part).isidentifier() or isinstance(part, int)]
        raise Refusal(f"{'.'.join(place) or 'The request'}: {problem['msg']}.", param=next(iter(place), None)) from None
