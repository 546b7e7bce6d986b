"""A model behind an OpenAI-compatible URL, in the place of a loaded one, so that what is served can be scored."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

from pawl.config.section import checked_address
from pawl.endpoint import ChatEndpoint, Endpoint, Refused, Unavailable
from pawl.envs.tools import CALL_OPENING, ToolCall, read_calls
from pawl.errors import InputError, RunError, did_you_mean
from pawl.model.chat_template import with_calls_as_text
from pawl.model.lora import Adapter
from pawl.rewards.llm import disarmed, read_reply
from pawl.runs.ollama import BuiltIn
from pawl.runtime.model import ModelRuntime
from pawl.runtime.spec import ModelSpec
from pawl.text import REASONING_OPENING, as_text, reasoning_closing, whole_characters
from pawl.types import ChatError, EnvFailure, Message, Request, SamplingParams, StopReason, Turn, prefill_of

T = TypeVar("T")

_AT_ONCE = 16
_FAILURES_IN_A_ROW = 8
_PREFILL_FIELDS = {"continue_final_message": True, "add_generation_prompt": False}
_OPTIONAL = ("top_k", "min_p", "repetition_penalty", "repeat_penalty", "chat_template_kwargs", *_PREFILL_FIELDS)


def is_url(name: object) -> bool:
    return "://" in str(name)


@dataclass(frozen=True)
class ServedModel:
    url: str
    name: str
    """Empty for the only model that the server has."""
    api_key_env: str | None

    @classmethod
    def at(cls, argument: str, api_key_env: str | None) -> Self:
        """`argument` is `URL` or `URL#NAME`."""
        url, _, name = argument.partition("#")
        try:
            url = checked_address(url)
        except ValueError as error:
            raise InputError(f"A model's URL {str(error).replace('api_key_env', '--api-key-env')}") from None
        if api_key_env and not (api_key_env.isidentifier() and api_key_env.isupper()):
            raise InputError("Give the name of the variable that holds the key, such as SERVER_KEY, and not the key.")
        return cls(url, name, api_key_env)


@dataclass(frozen=True)
class ServedRuntime:
    spec: ModelSpec
    """The config's model. Its tokenizer counts the answers' tokens."""
    sampler: "ServedSampler"

    def as_exported(self) -> Self:
        return self


Runtime = ModelRuntime | ServedRuntime


@asynccontextmanager
async def open_served(model: ServedModel, spec: ModelSpec) -> AsyncIterator[ServedRuntime]:
    """Raises InputError unless the server answers for this model."""
    endpoint = ChatEndpoint(model.url, model.url, model.api_key_env, spec.sampling.timeout, _OPTIONAL)
    try:
        name = await _checked_name(endpoint, model)
        built_in = await _shown_by_ollama(model, name, BuiltIn.shown)
        yield ServedRuntime(spec, ServedSampler(endpoint, name, built_in, spec))
    finally:
        await endpoint.close()


async def exported_from(model: ServedModel) -> str | None:
    """The name of the run that `pawl export --ollama` wrote into the model, if the server is Ollama."""
    endpoint, name = ChatEndpoint(model.url, model.url, model.api_key_env, 60, ()), model.name
    try:
        with suppress(Unavailable, Refused):  # opening the model will explain these
            name = name or next(iter(await endpoint.models()), "")
    finally:
        await endpoint.close()
    return await _shown_by_ollama(model, name, lambda reply: reply["model_info"].get("general.finetune"))


async def _checked_name(endpoint: ChatEndpoint, model: ServedModel) -> str:
    """Some servers answer under any name, so a slip in it would score another model."""
    offered = None
    try:
        with suppress(Refused):  # not all list their models
            offered = await endpoint.models()
        name = model.name or (offered[0] if offered and len(offered) == 1 else "")
        if offered and not {name.lower(), f"{name.lower()}:latest"} & {one.lower() for one in offered}:
            cause = f'There is no model "{name}" here.{did_you_mean(name, offered)}' if name else "Name the model."
            raise InputError(f"{cause} Write URL#NAME, with one of: {', '.join(offered[:10])}.", model.url)
        hello = {"model": name, "messages": [{"role": "user", "content": "Say yes."}], "max_tokens": 1}
        with suppress(ChatError):
            await endpoint.complete(hello, read_reply, retries=1)
    except Unavailable as failure:
        raise InputError(f"This does not answer: {failure}. Start the server, or correct the URL.", model.url) from None
    except Refused as refusal:
        fix = "Write the model as URL#NAME, where the URL usually ends in /v1."
        if offered == []:
            fix = "It has no models yet. For Ollama, run `ollama create` first."
        if refusal.status in (401, 403):
            variable = model.api_key_env
            fix = f"Check the key in {variable}." if variable else "Name the variable with its key in --api-key-env."
        raise InputError(f"This refuses the request. {refusal}\n{fix}", model.url) from None
    return name


async def _shown_by_ollama(model: ServedModel, name: str, read: Callable[[Any], T]) -> T | None:
    """None unless the server is Ollama."""
    address = urlsplit(model.url)
    path = address.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    root = Endpoint(address._replace(path=path).geturl(), model.api_key_env, 60)
    try:
        return await root.call("/api/show", {"model": name}, read=read)
    except (Unavailable, Refused):
        return None
    finally:
        await root.close()


@dataclass(frozen=True)
class _Reply:
    text: str
    reasoning: str
    is_cut_off: bool
    prompt_tokens: int


def _read(reply: Any) -> _Reply:
    plain, message = read_reply(reply), reply["choices"][0]["message"]
    reasoning = whole_characters(message.get("reasoning_content") or message.get("reasoning") or "")
    said = with_calls_as_text({"role": "assistant", "content": plain.text, "tool_calls": message.get("tool_calls")})
    return _Reply(said["content"], reasoning, plain.is_cut_off, plain.prompt_tokens)


class ServedSampler:
    """It sends a request's messages, and spells the reply in the config's tokens. It has no log-probabilities."""

    replicas = 1

    def __init__(self, endpoint: ChatEndpoint, name: str, built_in: BuiltIn | None, spec: ModelSpec) -> None:
        self.name = f"{name} at {endpoint.url}"
        self._endpoint, self._model, self._built_in, self._spec = endpoint, name, built_in, spec
        at_once = spec.sampling.max_batch_size
        self._places = asyncio.Semaphore(_AT_ONCE if at_once == "auto" else at_once)
        self._failures = 0
        self._counts: list[tuple[int, int]] = []
        """Each prompt's tokens, as the server counted them and as training would have."""

    @property
    def difference_in_prompts(self) -> str | None:
        differing = [(served, trained) for served, trained in self._counts if served != trained]
        if not differing:
            return None
        served, trained = max(differing, key=lambda counts: abs(counts[0] - counts[1]))
        return (
            f"The server read {len(differing):,} of {len(self._counts):,} prompts as other tokens than training would "
            f"({served:,} in place of {trained:,}, for one). Its chat template, tokenizer or context differs."
        )

    async def sample(self, request: Request) -> Turn:
        async with self._places:
            reply = await self._reply(self._body(request))
        if reply.prompt_tokens:
            self._counts.append((reply.prompt_tokens, len(request.prompt_ids)))
        renderer, text = self._spec.renderer, self._as_sampled(reply, request)
        reason: StopReason = "length" if reply.is_cut_off else "eos"
        if ends := [text.index(stop) + len(stop) for stop in request.params.stop_strings if stop in text]:
            text, reason = text[: min(ends)], "stop_string"
        ids = renderer.encode_content(text)
        if reason == "eos" or not ids:
            ids += tuple(sorted(renderer.stop_ids)[-1:])
        return Turn(request.prompt_ids, ids, (0.0,) * len(ids), 0, reason)

    async def update(self, slot: str, adapter: Adapter, version: int = 0) -> None:
        assert not adapter, "the server chooses its weights"

    def forget(self, conversation: Hashable) -> None:
        pass

    async def _reply(self, body: Mapping[str, Any]) -> _Reply:
        try:
            reply = await self._endpoint.complete(body, _read, self._spec.sampling.retries)
        except (Unavailable, Refused, ChatError) as failure:
            self._failures += 1
            if self._failures >= _FAILURES_IN_A_ROW or (isinstance(failure, Refused) and failure.is_final):
                raise RunError(f"{self.name} no longer answers: {failure}") from None
            raise EnvFailure(f"{self.name} gave no answer ({failure})") from None
        self._failures = 0
        return reply

    def _body(self, request: Request) -> dict[str, Any]:
        """Stop strings are applied here: a server would leave them out of the answer, and rewards may look for them."""
        messages = request.chat["messages"]
        offered = [tool["function"]["name"] for tool in request.chat["tools"]]
        body = {field: value for field, value in request.chat.items() if value} | _decoding(request.params)
        body |= {"model": self._model, "seed": request.seed % 2**31}
        if variables := {**self._spec.settings.chat_template_kwargs, **body.get("chat_template_kwargs", {})}:
            body["chat_template_kwargs"] = variables
        if prefill_of(messages):
            body |= _PREFILL_FIELDS
        if self._built_in:
            messages = self._built_in.left_to_send(messages)
            if request.params.stop_strings:  # in place of its Modelfile's
                body["stop"] = self._spec.renderer.tokenizer.convert_ids_to_tokens(sorted(request.params.stop_ids))
        return body | {"messages": _for_the_api(messages, offered)}

    def _as_sampled(self, reply: _Reply, request: Request) -> str:
        """What follows the prompt: with the reasoning that the server set apart, and less what the prompt wrote."""
        if prefill := prefill_of(request.chat["messages"]):
            return reply.text.removeprefix(prefill)
        opened = REASONING_OPENING.match(self._spec.renderer.answer(request.prompt_ids, ()))
        opening = opened[0] if opened else "<think>"
        closing, text = reasoning_closing(opening), reply.text
        if reply.reasoning:
            has_ended = text or not reply.is_cut_off
            text = f"{opening}\n{reply.reasoning}" + (f"\n{closing}\n\n{text}" if has_ended else "")
        elif opened and closing not in text and not reply.is_cut_off:
            text = f"{closing}\n\n{text}"
        return text.lstrip().removeprefix(opening) if opened else text


def _decoding(params: SamplingParams) -> dict[str, Any]:
    """llama.cpp has defaults of its own for the filters, and its own name for the penalty."""
    fields = {"max_tokens": params.max_tokens, "temperature": params.temperature, "top_p": params.top_p}
    if params.temperature:
        fields |= {"top_k": params.top_k, "min_p": params.min_p}
    if params.repetition_penalty != 1:
        fields |= dict.fromkeys(("repetition_penalty", "repeat_penalty"), params.repetition_penalty)
    return fields


def _for_the_api(messages: Sequence[Message], offered: Sequence[str]) -> list[Message]:
    """The API takes a tool's result only after a call that it can see, and with the id of that call."""
    sent: list[Message] = []
    unanswered: list[str] = []
    for index, message in enumerate(messages):
        role, content = message["role"], message["content"]
        calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        if role == "assistant" and not calls and [one["role"] for one in messages[index + 1 : index + 2]] == ["tool"]:
            calls = [vars(call) for call in read_calls(content, offered) if isinstance(call, ToolCall)]
            content = CALL_OPENING.split(content)[0] if CALL_OPENING.search(content) or not calls else ""
        sent.append({"role": role, "content": disarmed(content)})
        if calls:
            unanswered = [f"c{index:04}{number:04}" for number in range(len(calls))]  # nine characters, for Mistral
            sent[-1]["tool_calls"] = list(map(_call, unanswered, calls))
        elif role == "tool":
            sent[-1] |= {"tool_call_id": unanswered.pop(0)} if unanswered else {"role": "user"}
    return sent


def _call(identifier: str, function: Mapping[str, Any]) -> Message:
    arguments = as_text(function.get("arguments", {}))
    return {"id": identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
