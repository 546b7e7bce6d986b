"""`vllm-colocate`: vLLM in this process and on the model's thread, asleep while the trainer needs the memory."""

import asyncio
import dataclasses
import gc
import itertools
import logging
import os
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import torch

from pawl.episode import Tokens, Turn
from pawl.errors import RunError
from pawl.sampling.sampler import Request
from pawl.sampling.vllm.completion import Completion
from pawl.sampling.vllm.modes import Mode
from pawl.sampling.vllm.sampler import Draw
from pawl.sampling.vllm.shelf import Shelved
from pawl.sampling.vllm.turns import Replica
from pawl.threads import Worker

log = logging.getLogger(__name__)

_Arrival = tuple[str, Tokens, dict[str, Any], Shelved | None]

_LEFT_ASLEEP: list[Any] = []
"""Engines that are kept from the collector, as freeing their tensors would unmap their memory again."""


class LocalVllm:
    """All that touches vLLM's library. Only the model's thread may call it."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        # By default vLLM starts a process, which would run the user's script again.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
        import vllm
        from vllm.platforms import current_platform

        self._can_sleep, self._is_asleep = current_platform.is_sleep_mode_available(), False
        sharing = {"enable_sleep_mode": self._can_sleep}
        if any(field.name == "enable_extensible_kv_cache" for field in dataclasses.fields(vllm.EngineArgs)):
            sharing["enable_extensible_kv_cache"] = False  # it would cap the trainer's memory too
        try:
            self._engine = vllm.LLM(**options, **sharing).llm_engine
        except (ValueError, RuntimeError) as error:
            fix = "If it lacks memory, change sampling.gpu_memory_utilization."
            raise RunError(f"vLLM could not start: {error}\n{fix}") from error
        self.context: int = self._engine.model_config.max_model_len
        self.sleep()

    def step(self, arrivals: list[_Arrival], abandoned: list[str]) -> dict[str, Completion]:
        """Returns those that ended."""
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        self._wake()
        for key, prompt, fields, adapter in arrivals:
            lora = LoRARequest(adapter.name, adapter.number, str(adapter.folder)) if adapter else None
            self._engine.add_request(key, {"prompt_token_ids": [*prompt]}, SamplingParams(**fields), lora_request=lora)
        if abandoned:
            self._engine.abort_request(abandoned)
        outputs = self._engine.step() if self._engine.has_unfinished_requests() else []
        return {output.request_id: _completion(output.outputs[0]) for output in outputs if output.finished}

    def sleep(self) -> None:
        """The weights move to main memory, and the cache is dropped."""
        if self._can_sleep and not self._is_asleep:
            self._engine.sleep(level=1)
            self._is_asleep = True

    def close(self) -> None:
        """It is woken first. Sleep unmaps its memory, and on CUDA a shutdown would unmap that a second time."""
        gc.collect()
        try:
            self._wake()
        except RuntimeError as error:  # raised, it would hide whatever ended the job
            log.warning("vLLM could not wake to be shut down, so it is left asleep: %s", error)
            _LEFT_ASLEEP.append(self._engine)
            return
        self._engine.engine_core.shutdown()
        del self._engine
        gc.collect()

    def _wake(self) -> None:
        if self._is_asleep:
            torch.cuda.empty_cache()  # what the trainer has freed is still held by PyTorch
            self._engine.wake_up()
            self._is_asleep = False


class Colocated:
    replicas = 1

    def __init__(self, vllm: LocalVllm, mode: Mode, worker: Worker) -> None:
        self._vllm, self._mode, self._worker = vllm, mode, worker
        self._keys = map(str, itertools.count())
        self._arrivals: list[_Arrival] = []
        self._abandoned: list[str] = []
        self._pending: dict[str, asyncio.Future[Completion]] = {}
        self._conversations: set[Hashable] = set()
        self._driver: asyncio.Task[None] | None = None
        self._stepped = asyncio.Event()
        self._failure: RunError | None = None

    async def run(self, draw: Draw, request: Request, adapter: Shelved | None) -> Turn:
        if request.conversation is not None:
            self._conversations.add(request.conversation)
        return await draw(Replica(partial(self._complete, adapter), self._mode, self._vllm.context))

    async def unload(self, adapter: Shelved) -> bool:
        """vLLM evicts it when it needs the room. Until it hears of abandoned requests, it may still read the files."""
        while self._abandoned and self._driver:
            await self._stepped.wait()
        await self._worker(lambda: None)
        return True

    def forget(self, conversation: Hashable) -> None:
        if conversation in self._conversations:
            self._conversations.remove(conversation)
            self._ensure_driver()

    async def aclose(self) -> None:
        if self._driver:
            self._driver.cancel()
        await self._worker(self._vllm.close)

    async def _complete(self, adapter: Shelved | None, prompt: Tokens, fields: dict[str, Any]) -> Completion:
        if self._failure:
            raise self._failure
        key = next(self._keys)
        self._pending[key] = completion = asyncio.get_running_loop().create_future()
        self._arrivals.append((key, prompt, fields, adapter))
        self._ensure_driver()
        try:
            return await completion
        finally:
            if self._pending.pop(key, None):
                self._abandoned.append(key)

    def _ensure_driver(self) -> None:
        if self._driver is None and self._failure is None:
            self._driver = asyncio.create_task(self._drive())

    async def _drive(self) -> None:
        try:
            while True:
                while self._pending or self._abandoned:
                    await self._step()
                if self._conversations:  # between two turns, it is not worth the time or the cache
                    return
                # This reaches the model's thread before whoever waited for the last answer can start to train.
                await self._worker(self._vllm.sleep)
                if not (self._pending or self._abandoned):
                    return
        except Exception as error:
            self._failure = RunError(f"vLLM failed: {error}")
            self._failure.__cause__ = error
            for completion in self._pending.values():
                if not completion.done():
                    completion.set_exception(self._failure)
        finally:
            self._driver = None
            self._announce_step()

    async def _step(self) -> None:
        news, self._arrivals, self._abandoned = (self._arrivals, self._abandoned), [], []
        self._announce_step()
        for key, ended in (await self._worker(self._vllm.step, *news)).items():
            if (completion := self._pending.pop(key, None)) and not completion.done():
                completion.set_result(ended)

    def _announce_step(self) -> None:
        self._stepped.set()
        self._stepped.clear()


def _completion(output: Any) -> Completion:
    tokens = list(output.token_ids)
    if not tokens:
        raise RunError(f"it ended an answer before its first token ({output.finish_reason}).")
    alternatives = [{token: entry.logprob for token, entry in position.items()} for position in output.logprobs]
    return Completion(tokens, [alternatives[n][token] for n, token in enumerate(tokens)], [*alternatives])
