"""`vllm-server`: a client for each server, and which of them answers a request."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Coroutine, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pawl.config.schema import SamplingConfig
from pawl.endpoint import Endpoint, Refused, Unavailable
from pawl.errors import RunError
from pawl.sampling.vllm.sampler import (
    FOR_GRAMMARS,
    Completion,
    LoraRequest,
    Mode,
    Replica,
    SampleOn,
    find_mode,
    sampling_fields,
)
from pawl.threads import cancel
from pawl.types import Request, SamplingParams, Tokens, Turn

T = TypeVar("T")

log = logging.getLogger(__name__)


_AT_ONCE = 256
_BRIEF_TIMEOUT = 30
"""Seconds, for what does not wait behind other people's answers."""


class Unsuitable(Unavailable):
    """The server answers, but was not started as this job needs."""


@dataclass(frozen=True)
class ServerInfo:
    name: str
    """What the server calls the base."""
    context: int
    mode: Mode


class VllmClient:
    """After any failure nothing is assumed of it: it may have been restarted, and with other options."""

    def __init__(self, url: str, model: str, settings: SamplingConfig) -> None:
        self.url, self._model = url.removesuffix("/v1"), model
        self._endpoint = Endpoint(self.url, settings.api_key_env, settings.timeout)
        self._brief = Endpoint(self.url, settings.api_key_env, min(settings.timeout, _BRIEF_TIMEOUT))
        # Requests wait here and not in the server's queue, where their time would run out.
        self._places = asyncio.Semaphore(_AT_ONCE if settings.max_batch_size == "auto" else settings.max_batch_size)
        self._info: asyncio.Task[ServerInfo] | None = None
        self._loads: dict[LoraRequest, asyncio.Task[None]] = {}
        self._known: dict[LoraRequest, bool] = {}
        """Each adapter that it was sent, and whether a request for it was left without an answer."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._absences = 0
        """How often it could not say what it offers. One failed request does not count."""

    async def info(self) -> ServerInfo:
        self._info = self._info or self._shared(self._ask())
        return await asyncio.shield(self._info)

    async def replica(self, adapter: LoraRequest | None) -> Replica:
        info = await self.info()
        if adapter:
            if adapter not in self._loads:
                self._known.setdefault(adapter, False)
                self._loads[adapter] = self._shared(self._load(adapter))
            await asyncio.shield(self._loads[adapter])
        complete = partial(self._complete_with, adapter) if adapter else partial(self._complete, info.name)
        return Replica(complete, info.mode, info.context)

    async def unload(self, adapter: LoraRequest) -> bool:
        """Whether it is now certain not to read the adapter's files."""
        if adapter not in self._known:
            return True
        loading = self._loads.get(adapter)
        if loading and not (await asyncio.wait([loading], timeout=_BRIEF_TIMEOUT))[0]:
            return False
        self._loads.pop(adapter, None)
        try:
            with suppress(Refused):  # it has been restarted, or never took the adapter
                await self._brief.call("/v1/unload_lora_adapter", {"lora_name": adapter.name}, read=str)
            if self._known.get(adapter):  # once a later request is through, the abandoned ones have been dropped
                await self._post(self._brief, None, (0,), sampling_fields(SamplingParams(max_tokens=1), seed=0))
        except (Unavailable, Refused):
            return False
        self._known.pop(adapter, None)
        return True

    async def close(self) -> None:
        await cancel(list(self._tasks))
        await self._endpoint.close()
        await self._brief.close()

    def _start_afresh(self) -> None:
        self._info, self._loads = None, {}

    def _shared(self, job: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Many requests wait for it, and it outlives any that are cancelled."""

        def done(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                self._absences += task is self._info
                self._start_afresh()

        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    async def _ask(self) -> ServerInfo:
        try:
            bases = await self._brief.call("/v1/models", read=_bases)
            found = [base for base in bases if self._is_the_model(*base[:2])]
            if not found:
                raise Unsuitable(
                    f"it serves {', '.join(base[0] for base in bases[:5]) or 'no model'}, not {self._model}. If those "
                    "are the same weights, give vLLM the second name with --served-model-name"
                )
            name, _, context = found[0]
            mode = await find_mode(partial(self._post, self._endpoint, name))
        except Refused as refusal:
            fix = ""
            if refusal.status in (401, 403):
                fix = ". Name the variable that holds its key in sampling.api_key_env"
            raise Unsuitable(f"it refuses requests ({refusal}){fix}") from None
        if mode is None:
            raise Unsuitable("it reports logits in place of log-probabilities")
        return ServerInfo(name, context, mode)

    def _is_the_model(self, *names: str) -> bool:
        folder = Path(self._model)
        return self._model in names or (folder.is_dir() and any(Path(n).resolve() == folder.resolve() for n in names))

    async def _load(self, adapter: LoraRequest) -> None:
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

    async def _complete_with(self, adapter: LoraRequest, prompt: Tokens, fields: dict[str, Any]) -> Completion:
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
            await self.info()
            assumed = self._info
            try:
                return await self._post(self._endpoint, model, prompt, fields)
            except (Unavailable, Refused) as failure:
                if isinstance(failure, Refused) and failure.status != 404:
                    raise
                if assumed is self._info:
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
    top_logprobs = [
        {int(key.removeprefix("token_id:")): float(logprob) for key, logprob in (position or {}).items()}
        for position in choice["logprobs"]["top_logprobs"]
    ]
    if not (0 < len(tokens) == len(logprobs) == len(top_logprobs) and all(map(math.isfinite, logprobs))):
        raise ValueError
    return Completion(tokens, logprobs, [*top_logprobs])


FIRST_PAUSE, LONGEST_PAUSE = 2.0, 60.0
"""In seconds. vLLM takes a minute or more to restart."""


class ClientPool:
    def __init__(self, servers: Sequence[VllmClient], retries: int) -> None:
        self._servers, self._retries = servers, retries
        self.replicas = len(servers)
        self._busy: Counter[VllmClient] = Counter()
        self._down: dict[VllmClient, asyncio.Task[None]] = {}
        """Each with the task that waits for it to come back."""

    async def run(self, draw: SampleOn, request: Request, adapter: LoraRequest | None) -> Turn:
        failures: dict[VllmClient, Unavailable] = {}
        for attempt in range(self._retries + 1):
            if attempt:
                await asyncio.sleep(min(FIRST_PAUSE * 2 ** min(attempt - 1, 16), LONGEST_PAUSE))
            failures = {}
            while untried := [server for server in self._servers if server not in failures]:
                server = self._choose(untried, request.group)
                self._busy[server] += 1
                try:
                    return await draw(await server.replica(adapter))
                except Unavailable as failure:
                    failures[server] = failure
                    self._set_aside(server, failure)
                except Refused as refusal:
                    raise RunError(f"{server.url} refuses a request. {refusal}") from None
                finally:
                    self._busy[server] -= 1
        reasons = "".join(f"\n  {server.url}: {failure}." for server, failure in failures.items())
        if request.params.grammar:
            reasons += f"\nvLLM may have failed on a grammar. {FOR_GRAMMARS}"
        raise RunError(f"No server in sampling.urls answers, after {self._retries} more tries.{reasons}")

    async def unload(self, adapter: LoraRequest) -> bool:
        return all(await asyncio.gather(*(server.unload(adapter) for server in self._servers)))

    def forget(self, conversation: Hashable) -> None:
        """A server keeps its own cache."""

    async def aclose(self) -> None:
        await cancel(list(self._down.values()))
        for server in self._servers:
            await server.close()

    def _choose(self, untried: list[VllmClient], group: int | None) -> VllmClient:
        """A group has a home, which holds its prompt and its earlier turns. The homeless are spread over the rest."""
        candidates = [server for server in untried if server not in self._down] or untried
        if group is None:
            return min(candidates, key=self._busy.__getitem__)
        lap, home = divmod(group, len(self._servers))
        return self._servers[home] if self._servers[home] in candidates else candidates[lap % len(candidates)]

    def _set_aside(self, server: VllmClient, failure: Unavailable) -> None:
        if server not in self._down:
            log.warning("%s is not sampling: %s.", server.url, failure)
            self._down[server] = asyncio.create_task(self._await_return(server))

    async def _await_return(self, server: VllmClient) -> None:
        pause = FIRST_PAUSE
        while True:
            await asyncio.sleep(pause)
            try:
                await server.info()
            except Unavailable:
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                log.info("%s answers again.", server.url)
                del self._down[server]
                return
