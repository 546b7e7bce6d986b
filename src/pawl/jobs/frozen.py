"""The frozen models of a job, judges and counterparts, each backed as its settings say."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from pawl.chat.chat import Chat
from pawl.chat.metered import Metered
from pawl.chat.server import ServerChat
from pawl.config.chat import ChatSettings
from pawl.config.settings import ModelConfig, SamplingConfig
from pawl.errors import InputError
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.stage import Stage
from pawl.sampling.chat import SamplerChat
from pawl.sampling.sampler import Sampler


class FrozenModels:
    """Chats are handed out before any weights load. The local ones can answer while a stage is `attached`."""

    def __init__(self, base: Blueprint) -> None:
        self._base = base
        self._meters: list[Metered] = []
        self._servers: list[tuple[ServerChat, ChatSettings]] = []
        self._stage: Stage | None = None
        self._samplers: dict[str, asyncio.Task[Sampler]] = {}
        self.local: dict[str, Blueprint] = {}
        """The models that will be loaded beside the policy, by name."""

    def open_chat(self, name: str, settings: ChatSettings) -> Chat:
        if settings.url:
            self._servers.append((server := ServerChat(name, settings), settings))
        self._meters.append(meter := Metered(name, settings, server if settings.url else self._local(name, settings)))
        return meter

    def usage(self) -> dict[str, int]:
        """So far in this command. Cached replies cost nothing."""
        usage: dict[str, int] = {}
        for meter in self._meters:
            for key, spent in ((f"calls/{meter.name}", meter.calls), (f"tokens/{meter.name}", meter.tokens)):
                usage[key] = usage.get(key, 0) + spent
        return usage

    async def check(self) -> None:
        for server, settings in self._servers:
            try:
                await server.check(needs_probabilities=getattr(settings, "mode", None) == "probability")
            finally:
                await server.close()

    @asynccontextmanager
    async def attached(self, stage: Stage) -> AsyncIterator[None]:
        self._stage = stage
        try:
            yield
        finally:
            self._stage, self._samplers = None, {}
            for server, _ in self._servers:
                await server.close()

    def _local(self, name: str, settings: ChatSettings) -> SamplerChat:
        policy = self._base.settings.model_copy(update={"adapter": None})
        is_base = settings.model in (None, policy.name)
        model = policy if is_base else ModelConfig(name=settings.model or "", device=policy.device, dtype=policy.dtype)
        if settings.chat_template_kwargs is not None:
            model = model.model_copy(update={"chat_template_kwargs": settings.chat_template_kwargs})
        if model.chat_template == "none":  # that is for the policy's prompts, which the user has rendered
            model = model.model_copy(update={"chat_template": "auto"})
        try:
            blueprint = Blueprint.of(
                model, SamplingConfig(max_completion_length=1), now=self._base.prompter.renderer.now
            )
        except InputError as error:
            raise InputError(str(error).removeprefix("model.name  "), name) from error
        if not is_base:
            self.local[model.name] = blueprint
        written = max((file.stat().st_mtime_ns for file in Path(model.name).glob("*.*")), default=0)
        identity = json.dumps([blueprint.base.model_dump(exclude={"adapter"}), str(blueprint.dtype), written])
        prompter = blueprint.prompter
        return SamplerChat(identity, prompter.renderer, prompter.context, partial(self._sampler, blueprint))

    async def _sampler(self, blueprint: Blueprint) -> Sampler:
        """The stage's own, if it has these weights. It may not: the gate can be given any candidate."""
        stage, name = self._stage, blueprint.settings.name
        assert stage is not None, "no stage is attached"
        if (stage.blueprint.settings.name, stage.blueprint.settings.revision) == (name, blueprint.settings.revision):
            return stage.sampler
        if name not in self._samplers:
            self._samplers[name] = asyncio.create_task(stage.sampler_for(blueprint))
        return await asyncio.shield(self._samplers[name])
