"""From a request to its prompt, and to any grammar that its answer must keep to. Training and serving share this."""

import inspect
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from pawl.errors import InputError
from pawl.model.renderer import Renderer
from pawl.server.protocol import ChatBody, ChatMessage, CompletionBody, ContextFull, Refusal, ToolCall
from pawl.text import json_object
from pawl.types import Message, SamplingParams, Tokens

_CHARACTERS_PER_TOKEN = 32
"""More than any real text has. Past this, a prompt is refused without being tokenized."""


@dataclass(frozen=True)
class Prompt:
    ids: Tokens
    grammar: str | None = None

    def held(self, params: SamplingParams) -> SamplingParams:
        return replace(params, grammar=self.grammar, min_tokens=0, stop_strings=()) if self.grammar else params


class Prompts:
    def __init__(self, renderer: Renderer, context: int) -> None:
        self._renderer, self._context = renderer, context
        self._encoded = lru_cache(maxsize=64)(self._encode)
        """The episodes of a group often ask the same."""

    def of_completion(self, body: CompletionBody) -> list[Prompt]:
        """Text is taken as it is, control tokens included."""
        self._require_short(max((len(prompt) for prompt in body.prompt if isinstance(prompt, str)), default=0))
        encode = self._renderer.tokenizer.encode
        grammar = body.structured_outputs.grammar if body.structured_outputs else None
        prompts = [encode(prompt, verbose=False) if isinstance(prompt, str) else prompt for prompt in body.prompt]
        return [self._checked(Prompt(tuple(ids), grammar)) for ids in prompts]

    def of_chat(self, body: ChatBody) -> Prompt:
        tools = [tool.model_dump() for tool in body.tools]
        asked = json.dumps([messages_of(body), tools, body.chat_template_kwargs], ensure_ascii=False)
        self._require_short(len(asked))
        try:
            prompt = Prompt(self._encoded(asked))
            if body.must_call or body.answer_schema:
                is_parallel = body.parallel_tool_calls and not body.tool_choice.is_named
                grammar = self._renderer.grammar(prompt.ids, body.answer_schema, body.functions, is_parallel)
                prompt = Prompt(prompt.ids, grammar)
        except InputError as error:
            raise Refusal(str(error), param="messages") from None
        return self._checked(prompt)

    def _encode(self, asked: str) -> Tokens:
        messages, tools, variables = json.loads(asked)
        if not variables:
            return self._renderer.encode(messages, tools)
        parameters = inspect.signature(self._renderer.tokenizer.apply_chat_template).parameters
        if reserved := sorted(parameters.keys() & variables.keys()):
            raise Refusal(f"chat_template_kwargs cannot set {reserved[0]}.", param="chat_template_kwargs")
        return self._renderer.with_variables(variables).encode(messages, tools)

    def _checked(self, prompt: Prompt) -> Prompt:
        if not prompt.ids:
            raise Refusal("The prompt is empty.", param="prompt")
        if len(prompt.ids) >= self._context:
            raise ContextFull(f"{len(prompt.ids)} tokens", self._context)
        try:
            if prompt.grammar:
                self._renderer.grammars().matcher(prompt.grammar)
        except InputError as error:
            raise Refusal(str(error), param="response_format") from None
        return prompt

    def _require_short(self, characters: int) -> None:
        if characters > _CHARACTERS_PER_TOKEN * self._context:
            raise ContextFull(f"{characters} characters", self._context)


def messages_of(body: ChatBody) -> list[Message]:
    """As chat templates take them."""
    names: dict[str, str] = {}
    messages = []
    for given in body.messages:
        names |= {call.id: call.function.name for call in given.tool_calls}
        messages.append(as_message(given))
        if given.role == "tool":
            messages[-1] |= {"tool_call_id": given.tool_call_id, "name": names.get(given.tool_call_id, "")}
    if body.continue_final_message:
        last = messages.pop()
        messages += [last | {"prefix": True}] if last["content"] else []
    return messages


def chat_fields(body: ChatBody, messages: Sequence[Message]) -> dict[str, Any]:
    """What another server needs to answer the same request."""
    fields: dict[str, Any] = {"messages": messages, "tools": [tool.model_dump() for tool in body.tools]}
    if body.must_call:
        fields |= {"tools": [tool for tool in fields["tools"] if tool["function"]["name"] in body.functions]}
        fields |= {"tool_choice": "required"}
    elif body.answer_schema:
        described = {"name": "answer", "schema": body.answer_schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": described}
    return fields | ({"chat_template_kwargs": body.chat_template_kwargs} if body.chat_template_kwargs else {})


def as_message(given: ChatMessage) -> Message:
    message: Message = {"role": given.role.replace("developer", "system"), "content": given.content}
    if given.reasoning:
        message["reasoning_content"] = given.reasoning
    if given.tool_calls:
        message["tool_calls"] = list(map(_call, given.tool_calls))
    return message


def _call(call: ToolCall) -> Message:
    arguments = json_object(call.function.arguments or "{}")
    if arguments is None:
        raise Refusal(f"The arguments of a call of {call.function.name[:128]} are no JSON object.", param="messages")
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
