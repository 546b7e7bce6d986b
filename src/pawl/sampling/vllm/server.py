"""One server with vLLM's HTTP API: what it serves, which adapters it has, and its completions."""

import asyncio
import math
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pawl.config.settings import SamplingConfig
from pawl.endpoint import Endpoint, Refused, Unavailable
from pawl.episode import Tokens
from pawl.sampling.sampler import Decoding
from pawl.sampling.vllm.completion import Completion, sampling_fields
from pawl.sampling.vllm.modes import Mode, find_mode
from pawl.sampling.vllm.shelf import Shelved
from pawl.sampling.vllm.turns import Replica
from pawl.threads import cancel

T = TypeVar("T")

_AT_ONCE = 256
_BRIEF_TIMEOUT = 30
"""Seconds, for what does not wait behind other people's answers."""


class Unsuitable(Unavailable):
    """The server answers, but was not started as this job needs."""


@dataclass(frozen=True)
class Offer:
    name: str
    """What the server calls the base."""
    context: int
    mode: Mode


class Server:
    """After any failure nothing is assumed of it: it may have been restarted, and with other options."""

    def __init__(self, url: str, model: str, settings: SamplingConfig) -> None:
        self.url, self._model = url.removesuffix("/v1"), model
        self._endpoint = Endpoint(self.url, settings.api_key_env, settings.timeout)
        self._brief = Endpoint(self.url, settings.api_key_env, min(settings.timeout, _BRIEF_TIMEOUT))
        # Requests wait here and not in the server's queue, where their time would run out.
        self._places = asyncio.Semaphore(_AT_ONCE if settings.max_batch_size == "auto" else settings.max_batch_size)
        self._offer: asyncio.Task[Offer] | None = None
        self._loads: dict[Shelved, asyncio.Task[None]] = {}
        self._known: dict[Shelved, bool] = {}
        """Each adapter that it was sent, and whether a request for it was left without an answer."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._absences = 0
        """How often it could not say what it offers. One failed request does not count."""

    async def offer(self) -> Offer:
        self._offer = self._offer or self._shared(self._ask())
        return await asyncio.shield(self._offer)

    async def replica(self, adapter: Shelved | None) -> Replica:
        offer = await self.offer()
        if adapter:
            if adapter not in self._loads:
                self._known.setdefault(adapter, False)
                self._loads[adapter] = self._shared(self._load(adapter))
            await asyncio.shield(self._loads[adapter])
        complete = partial(self._complete_with, adapter) if adapter else partial(self._complete, offer.name)
        return Replica(complete, offer.mode, offer.context)

    async def unload(self, adapter: Shelved) -> bool:
        """Whether it is now certain not to read the adapter's files."""
        if adapter not in self._known:
            return True
        if (loading := self._loads.get(adapter)) and not (await asyncio.wait([loading], timeout=_BRIEF_TIMEOUT))[0]:
            return False
        self._loads.pop(adapter, None)
        try:
            with suppress(Refused):  # it has been restarted, or never took the adapter
                await self._brief.call("/v1/unload_lora_adapter", {"lora_name": adapter.name}, read=str)
            if self._known.get(adapter):  # once a later request is through, the abandoned ones have been dropped
                await self._post(self._brief, None, (0,), sampling_fields(Decoding(max_tokens=1), seed=0))
        except (Unavailable, Refused):
            return False
        self._known.pop(adapter, None)
        return True

    async def close(self) -> None:
        await cancel(list(self._tasks))
        await self._endpoint.close()
        await self._brief.close()

    def _start_afresh(self) -> None:
        self._offer, self._loads = None, {}

    def _shared(self, job: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Many requests wait for it, and it outlives any that are cancelled."""

        def done(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                self._absences += task is self._offer
                self._start_afresh()

        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(done)
        return task

    async def _ask(self) -> Offer:
        try:
            bases = await self._brief.call("/v1/models", read=_bases)
            if not (found := [base for base in bases if self._is_the_model(*base[:2])]):
                raise Unsuitable(
                    f"it serves {', '.join(base[0] for base in bases[:5]) or 'no model'}, not {self._model}. If those "
                    "are the same weights, give vLLM the second name with --served-model-name"
                )
            name, _, context = found[0]
            mode = await find_mode(partial(self._post, self._endpoint, name))
        except Refused as refusal:
            fix = ". Name the variable that holds its key in sampling.api_key_env" * (refusal.status in (401, 403))
            raise Unsuitable(f"it refuses requests ({refusal}){fix}") from None
        if mode is None:
            raise Unsuitable("it reports logits in place of log-probabilities")
        return Offer(name, context, mode)

    def _is_the_model(self, *names: str) -> bool:
        folder = Path(self._model)
        return self._model in names or (folder.is_dir() and any(Path(n).resolve() == folder.resolve() for n in names))

    async def _load(self, adapter: Shelved) -> None:
        body = {"lora_name": adapter.name, "lora_path": str(adapter.folder)}
        try:
            await self._endpoint.call("/v1/load_lora_adapter", body, read=str)
        except Refused as refusal:
            if "already been loaded" in refusal.message:
                return
            if refusal.status == 404 and refusal.message == "Not Found":
                raise Unsuitable("it does not load adapters while it runs") from None
            raise Unsuitable(f"it must be able to read adapters in {adapter.folder.parent} ({refusal})") from None
        except Unavailable as failure:
            if failure.status == 500:  # which is how vLLM says that the rank is too high
                raise Unsuitable(f"it cannot load the adapter ({failure})") from None
            raise

    async def _complete_with(self, adapter: Shelved, prompt: Tokens, fields: dict[str, Any]) -> Completion:
        try:
            return await self._complete(adapter.name, prompt, fields)
        except BaseException:
            self._known[adapter] = True
            raise

    async def _complete(self, model: str, prompt: Tokens, fields: dict[str, Any]) -> Completion:
        absences = self._absences
        async with self._places:
            if absences != self._absences:  # or each wave of the queue would wait out a time-out of its own
                raise Unavailable("it stopped answering while this request was waiting")
            await self.offer()
            assumed = self._offer
            try:
                return await self._post(self._endpoint, model, prompt, fields)
            except (Unavailable, Refused) as failure:
                if isinstance(failure, Refused) and failure.status != 404:
                    raise
                if assumed is self._offer:
                    self._start_afresh()
                if isinstance(failure, Refused):
                    raise Unavailable(f"it no longer has {model}") from None
                raise

    @staticmethod
    async def _post(endpoint: Endpoint, model: str | None, prompt: Tokens, fields: dict[str, Any]) -> Completion:
        body = {"model": model, "prompt": prompt, "return_token_ids": True, "return_tokens_as_token_ids": True} | fields
        body["watermarking"] = False  # a server that is set up for it would bias every draw
        return await endpoint.call("/v1/completions", body, read=_completion)


def _bases(reply: Any) -> list[tuple[str, str, int]]:
    """The name, the path and the context length of each model that is not an adapter."""
    bases = [model for model in reply["data"] if not model.get("parent")]
    return [(str(base["id"]), str(base["root"]), int(base["max_model_len"])) for base in bases]


def _completion(reply: Any) -> Completion:
    choice = reply["choices"][0]
    tokens = [int(token) for token in choice["token_ids"]]
    logprobs = [float(logprob) for logprob in choice["logprobs"]["token_logprobs"]]
    alternatives = [
        {int(key.removeprefix("token_id:")): float(logprob) for key, logprob in (position or {}).items()}
        for position in choice["logprobs"]["top_logprobs"]
    ]
    if not (0 < len(tokens) == len(logprobs) == len(alternatives) and all(map(math.isfinite, logprobs))):
        raise ValueError
    return Completion(tokens, logprobs, [*alternatives])
