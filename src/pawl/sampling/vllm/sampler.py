"""vLLM as a Sampler: a turn in vLLM's terms, what its log-probabilities mean, and its adapters' files."""

import asyncio
import itertools
import logging
import math
import secrets
import shutil
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

import torch

from pawl.config.schema import ModelConfig
from pawl.errors import RunError
from pawl.model.lora import BASE, Adapter, Lora, save_adapter
from pawl.model.renderer import Renderer
from pawl.sampling.sample import reason_to_stop
from pawl.seeds import derive_seed
from pawl.threads import ModelThread, cancel
from pawl.types import BASE_SLOT, ContextTooLong, Reported, Request, SamplingParams, StopReason, Tokens, Turn

log = logging.getLogger(__name__)


_FILTERED_OUT = -9999.0
_MOST_STOP_STRINGS = 4
FOR_GRAMMARS = "For tool_choice and response_format, start it with --structured-outputs-config.backend guidance."


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[Mapping[int, float]]
    """For each token. They include the token itself, and are padded with tokens that could not be drawn."""


Complete = Callable[[Tokens, dict[str, Any]], Awaitable[Completion]]
"""Given a prompt and `sampling_fields`. The completion has at least one token."""


def sampling_fields(params: SamplingParams, seed: int) -> dict[str, Any]:
    """Every field is sent, because one that is left out takes its value from the model's `generation_config.json`."""
    is_greedy = params.temperature == 0
    return {
        "n": 1,
        "seed": seed,
        "max_tokens": params.max_tokens,
        "min_tokens": params.min_tokens,
        "temperature": params.temperature,
        # A filter cannot change the likeliest token, but it could change what is reported of the others.
        "top_p": 1.0 if is_greedy else params.top_p,
        "top_k": 0 if is_greedy else params.top_k,
        "min_p": 0.0 if is_greedy else params.min_p,
        "repetition_penalty": params.repetition_penalty,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "ignore_eos": True,
        "stop_token_ids": sorted(params.stop_ids),
        "stop": list(params.stop_strings[:_MOST_STOP_STRINGS]),
        "logprobs": params.top_logprobs,
        **({"structured_outputs": {"grammar": params.grammar}} if params.grammar else {}),
    }


def likeliest(top_logprobs: Mapping[int, float], count: int) -> dict[int, float]:
    ranked = sorted(top_logprobs.items(), key=lambda entry: -entry[1])
    return {token: logprob for token, logprob in ranked[:count] if logprob > _FILTERED_OUT}


Mode = Literal["raw", "tempered", "processed"]
"""Before temperature; after it alone, which is what the trainer computes and `pawl serve` reports; after everything."""

_PROMPT = (11, 12, 13)
_ASKED = 5


async def find_mode(complete: Complete) -> Mode | None:
    """Ask for one token with all others filtered out, at two temperatures. None if the values are logits."""

    async def first_values(temperature: float) -> list[float]:
        params = SamplingParams(max_tokens=1, temperature=temperature, top_k=1, top_logprobs=_ASKED)
        completion = await complete(_PROMPT, sampling_fields(params, seed=0))
        return list(likeliest(completion.top_logprobs[0], _ASKED).values())

    plain = await first_values(1.0)
    mass = sum(math.exp(min(value, 1.0)) for value in plain)
    if len(plain) < _ASKED:
        return "processed" if math.isclose(mass, 1, abs_tol=0.01) else None
    if mass > 1.01:
        return None
    warm = await first_values(2.0)
    return "tempered" if warm[0] - warm[-1] < 0.75 * (plain[0] - plain[-1]) else "raw"


def reported(mode: Mode, params: SamplingParams) -> Reported:
    """A greedy draw has no temperature and no filter, so there the modes agree."""
    if mode == "processed" and (_is_filtered(params) or not is_correctable(mode, params)):
        return "filtered"
    return "untempered" if mode == "raw" and params.temperature not in (0, 1) else "exact"


def is_correctable(mode: Mode, params: SamplingParams) -> bool:
    """The learner can apply a filter as the sampler did, but not a penalty or a minimum length."""
    return mode != "processed" or (params.repetition_penalty == 1 and not params.min_tokens)


def best_mode(params: SamplingParams) -> Mode:
    """Of vLLM's two: the one that needs no correction, or else the one that suits every setting."""
    return "processed" if params.temperature != 1 and reported("processed", params) == "exact" else "raw"


def _is_filtered(params: SamplingParams) -> bool:
    return params.temperature > 0 and (params.top_k > 0 or params.top_p < 1 or params.min_p > 0)


@dataclass(frozen=True)
class Replica:
    """One copy of the model, under one adapter."""

    complete: Complete
    mode: Mode
    context: int


async def sample_turn(replica: Replica, request: Request, version: int, decode: Callable[[list[int]], str]) -> Turn:
    """vLLM's own stops only save work. It takes four stop strings, finds them in text of its own, and counts the
    minimum length differently. So an answer is cut where it ran on, and continued where it ended early.
    """
    params = replace(request.params, max_tokens=_room(request, replica.context))
    sampled: list[int] = []
    logprobs: list[float] = []
    top_logprobs: list[dict[int, float]] = []
    reason: StopReason | None = None
    while reason is None:
        left = params.max_tokens - len(sampled)
        rest = replace(params, max_tokens=left, min_tokens=min(left, max(0, params.min_tokens - len(sampled))))
        seed = derive_seed(request.seed, len(sampled)) if sampled else request.seed
        more = await replica.complete((*request.prompt_ids, *sampled), sampling_fields(rest, seed))
        for token, logprob, others in zip(more.tokens, more.logprobs, more.top_logprobs, strict=True):
            sampled.append(token)
            logprobs.append(logprob)
            if params.top_logprobs:
                top_logprobs.append(likeliest(others, params.top_logprobs))
            if reason := reason_to_stop(sampled, params, decode):
                break
    kind = reported(replica.mode, params)
    return Turn(request.prompt_ids, tuple(sampled), tuple(logprobs), version, reason, tuple(top_logprobs), kind)


def _with_masks(turn: Turn, masks: tuple[bytes, ...]) -> Turn:
    """vLLM does not say what it allowed. With the same library, the same grammar allows the same tokens here."""
    if not all(mask[token // 8] >> token % 8 & 1 for token, mask in zip(turn.sampled_ids, masks, strict=True)):
        raise RunError(f"vLLM did not keep to a grammar. {FOR_GRAMMARS}")
    return replace(turn, allowed=masks)


def _room(request: Request, context: int) -> int:
    """vLLM would shorten an answer without a word. A frozen model may be cut off, but not the one being measured."""
    prompt, wanted = len(request.prompt_ids), request.params.max_tokens
    if prompt + wanted <= context:
        return wanted
    if request.slot != BASE_SLOT:
        raise RunError(
            f"A prompt of {prompt:,} tokens and an answer of {wanted:,} do not fit vLLM's context of {context:,}. "
            f"Give vLLM a longer context, or set env.max_total_tokens: {context}."
        )
    if prompt >= context:
        raise ContextTooLong(f"its prompt has {prompt:,} tokens, and vLLM's context holds {context:,}")
    return context - prompt


@dataclass(frozen=True)
class LoraRequest:
    """vLLM keys its caches by these three and not by the weights, so none of them is ever used twice."""

    number: int
    name: str
    folder: Path


class AdapterFolder:
    """Several jobs can share a folder, and a server."""

    def __init__(self, folder: Path, model: Any, base: ModelConfig) -> None:
        """`model` is the base, or its meta model."""
        self.folder, self._model, self._base = folder.resolve(), model, base
        self._job, self._numbers = secrets.token_hex(6), itertools.count(1)
        self._made = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        self.held: set[LoraRequest] = set()

    @torch.no_grad()
    def put(self, adapter: Adapter, version: int, dtype: torch.dtype) -> LoraRequest:
        number = next(self._numbers)
        name = f"pawl-{self._job}-{number}-v{version}"
        lora_request = LoraRequest(number, name, self.folder / name)
        self.held.add(lora_request)
        lora_request.folder.mkdir(parents=True)
        # Older vLLM gives every layer the same scale, so the scales go into the weights.
        unscaled = {
            path: Lora(lora.down.to(dtype), (lora.up * lora.scale).to(dtype), lora.rank)
            for path, lora in adapter.items()
        }
        save_adapter(unscaled, lora_request.folder, self._model, self._base, only_for_vllm=True)
        return lora_request

    def remove(self, lora_request: LoraRequest) -> None:
        """Only once no engine can ask for it: a request for an adapter whose files are gone kills vLLM."""
        shutil.rmtree(lora_request.folder, ignore_errors=True)
        self.held.discard(lora_request)

    def close(self) -> None:
        for folder in self._made:
            with suppress(OSError):  # it is in use
                folder.rmdir()


SampleOn = Callable[[Replica], Awaitable[Turn]]


class Backend(Protocol):
    """Where vLLM runs."""

    replicas: int

    async def run(self, draw: SampleOn, request: Request, adapter: LoraRequest | None) -> Turn:
        """Call `draw` with a replica that has `adapter`, and again with another if that one fails."""

    async def unload(self, adapter: LoraRequest) -> bool:
        """Whether it is now certain that nothing will read the adapter's files."""

    def forget(self, conversation: Hashable) -> None: ...


class VllmSampler:
    def __init__(
        self,
        backend: Backend,
        adapter_folder: AdapterFolder,
        model_thread: ModelThread,
        dtype: torch.dtype,
        renderer: Renderer,
        for_the_base: Adapter = BASE,
    ) -> None:
        """`for_the_base` is sent in place of no adapter, and must change nothing."""
        self._backend, self._adapter_folder, self._model_thread = backend, adapter_folder, model_thread
        self._dtype, self._renderer, self._for_the_base = dtype, renderer, for_the_base
        self.replicas = backend.replicas
        self._slots: dict[str, tuple[LoraRequest | None, int]] = {}
        self._users: Counter[LoraRequest | None] = Counter()
        """An adapter's slot, and the requests that began on it."""
        self._retiring: set[asyncio.Task[None]] = set()

    async def sample(self, request: Request) -> Turn:
        adapter, version = self._slots[request.slot]
        self._users[adapter] += 1
        try:
            draw = partial(sample_turn, request=request, version=version, decode=self._renderer.decode)
            turn = await self._backend.run(draw, request, adapter)
        finally:
            self._release(adapter)
        if not request.params.grammar:
            return turn
        return _with_masks(turn, self._renderer.grammars().masks(request.params.grammar, turn.sampled_ids))

    async def update(self, slot: str, adapter: Adapter, version: int = 0) -> None:
        """This only writes the files. A replica loads them when it gets its first request for them."""
        adapter = adapter or self._for_the_base
        lora_request = (
            await self._model_thread(self._adapter_folder.put, adapter, version, self._dtype) if adapter else None
        )
        self._users[lora_request] += 1
        replaced, self._slots[slot] = self._slots.get(slot), (lora_request, version)
        if replaced:
            self._release(replaced[0])

    def forget(self, conversation: Hashable) -> None:
        self._backend.forget(conversation)

    async def aclose(self) -> None:
        await cancel(list(self._retiring))
        held = await self._model_thread(
            self._adapter_folder.held.copy
        )  # behind a write that was cancelled too late to stop it
        await asyncio.gather(*map(self._retire, held))
        if self._adapter_folder.held:
            log.warning(
                "A server did not answer, so the adapters that it had were left in %s.", self._adapter_folder.folder
            )
        self._adapter_folder.close()

    def _release(self, adapter: LoraRequest | None) -> None:
        self._users[adapter] -= 1
        if adapter and not self._users[adapter]:
            del self._users[adapter]
            task = asyncio.create_task(self._retire(adapter))
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)

    async def _retire(self, adapter: LoraRequest) -> None:
        if await self._backend.unload(adapter):
            await asyncio.to_thread(self._adapter_folder.remove, adapter)
