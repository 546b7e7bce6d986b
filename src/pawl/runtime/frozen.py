"""The frozen models of a job, judges and counterparts: on a server, or loaded in this process."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pawl.config.schema import ModelConfig, SamplingConfig
from pawl.config.section import ChatSettings
from pawl.errors import InputError
from pawl.model.renderer import Renderer
from pawl.rewards.llm import BudgetedChat, ServerChat
from pawl.runtime.model import ModelRuntime
from pawl.runtime.spec import ModelSpec
from pawl.seeds import derive_seed
from pawl.types import BASE_SLOT, Chat, ChatReply, ChatRequest, ContextTooLong, Request, Sampler, SamplingParams

_SHORTEST_REPLY = 64


class SamplerChat:
    def __init__(
        self, identity: str, renderer: Renderer, context: int, sampler: Callable[[], Awaitable[Sampler]]
    ) -> None:
        """`sampler` may load the weights, so it is called only once there is a question."""
        self.identity, self._renderer, self._context, self._sampler = identity, renderer, context, sampler

    async def reply(self, request: ChatRequest) -> ChatReply:
        renderer = self._renderer
        prompt = renderer.encode(request.messages)
        room = self._context - len(prompt)
        if room < min(request.max_tokens, _SHORTEST_REPLY):
            raise ContextTooLong(f"its prompt has {len(prompt):,} tokens, and its context holds {self._context:,}")
        params = SamplingParams(
            max_tokens=min(request.max_tokens, room),
            temperature=0.0 if request.top_logprobs else request.temperature,
            top_p=request.top_p,
            stop_ids=renderer.stop_ids,
            top_logprobs=request.top_logprobs,
        )
        turn = await (await self._sampler()).sample(Request(prompt, params, BASE_SLOT, request.seed, _group(request)))
        first_tokens: dict[str, float] = {}
        if turn.top_logprobs:
            for token, logprob in turn.top_logprobs[0].items():
                text = renderer.decode([token])
                first_tokens[text] = first_tokens.get(text, 0.0) + math.exp(logprob)
        spent = len(prompt) + len(turn.sampled_ids)
        return ChatReply(
            renderer.answer(prompt, turn.sampled_ids), turn.stop_reason == "length", spent, first_tokens or None
        )


def _group(request: ChatRequest) -> int:
    """A conversation is known by its opening, so its turns go to the copy of the model that holds its history."""
    if request.group is not None:
        return request.group
    first_said = next((index for index, message in enumerate(request.messages) if message["role"] == "user"), 0)
    return derive_seed(*(message["content"] for message in request.messages[: first_said + 1]))


class FrozenModels:
    """Chats are handed out before any weights load. The local ones can answer while a runtime is `attached`."""

    def __init__(self, base: ModelSpec) -> None:
        self._base = base
        self._meters: list[BudgetedChat] = []
        self._servers: list[tuple[ServerChat, ChatSettings]] = []
        self._runtime: ModelRuntime | None = None
        self._samplers: dict[str, asyncio.Task[Sampler]] = {}
        self.local: dict[str, ModelSpec] = {}
        """The models that will be loaded beside the policy, by name."""

    def open_chat(self, name: str, settings: ChatSettings) -> Chat:
        if settings.url:
            server = ServerChat(name, settings)
            self._servers.append((server, settings))
        meter = BudgetedChat(name, settings, server if settings.url else self._local(name, settings))
        self._meters.append(meter)
        return meter

    def usage(self) -> dict[str, int]:
        """So far in this command. Cached replies cost nothing."""
        usage: dict[str, int] = {}
        for meter in self._meters:
            for key, spent in ((f"calls/{meter.name}", meter.calls), (f"tokens/{meter.name}", meter.tokens)):
                usage[key] = usage.get(key, 0) + spent
        return usage

    @property
    def needs_weights(self) -> bool:
        return len(self._meters) > len(self._servers)

    async def check(self) -> None:
        for server, settings in self._servers:
            await server.check(needs_probabilities=getattr(settings, "mode", None) == "probability")

    async def close(self) -> None:
        for server, _ in self._servers:
            await server.close()

    @contextmanager
    def attached(self, runtime: ModelRuntime) -> Iterator[None]:
        self._runtime = runtime
        try:
            yield
        finally:
            self._runtime, self._samplers = None, {}

    def _local(self, name: str, settings: ChatSettings) -> SamplerChat:
        policy = self._base.settings.model_copy(update={"adapter": None})
        is_base = settings.model in (None, policy.name)
        model = policy if is_base else ModelConfig(name=settings.model or "", device=policy.device, dtype=policy.dtype)
        if settings.chat_template_kwargs is not None:
            model = model.model_copy(update={"chat_template_kwargs": settings.chat_template_kwargs})
        if model.chat_template == "none":  # that is for the policy's prompts, which the user has rendered
            model = model.model_copy(update={"chat_template": "auto"})
        try:
            spec = ModelSpec.of(model, SamplingConfig(max_completion_length=1), now=self._base.renderer.now)
        except InputError as error:
            raise InputError(str(error).removeprefix("model.name  "), name) from error
        if not is_base:
            self.local[model.name] = spec
        written = max((file.stat().st_mtime_ns for file in Path(model.name).glob("*.*")), default=0)
        identity = json.dumps([spec.base.model_dump(exclude={"adapter"}), str(spec.dtype), written])
        encoder = spec.encoder
        return SamplerChat(identity, encoder.renderer, encoder.context, partial(self._sampler, spec))

    async def _sampler(self, spec: ModelSpec) -> Sampler:
        """The runtime's own, if it has these weights. It may not: the gate can be given any candidate."""
        runtime, name = self._runtime, spec.settings.name
        assert runtime is not None, "no runtime is attached"
        if runtime.spec.settings.name == name and runtime.spec.settings.revision == spec.settings.revision:
            return runtime.sampler
        if name not in self._samplers:
            self._samplers[name] = asyncio.create_task(runtime.sampler_for(spec))
        return await asyncio.shield(self._samplers[name])
