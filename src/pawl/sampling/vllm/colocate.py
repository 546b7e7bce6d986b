"""`vllm-colocate`: vLLM on the model's thread, asleep while the trainer works, and its share of the memory."""

import asyncio
import dataclasses
import gc
import itertools
import logging
import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch

from pawl.errors import InputError, RunError
from pawl.sampling.vllm.sampler import Completion, LoraRequest, Mode, Replica, SampleOn
from pawl.threads import ModelThread
from pawl.types import Request, Tokens, Turn

log = logging.getLogger(__name__)


_Arrival = tuple[str, Tokens, dict[str, Any], LoraRequest | None]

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
        import vllm
        from vllm.lora.request import LoRARequest
        from vllm.sampling_params import StructuredOutputsParams

        self._wake()
        for key, prompt, fields, adapter in arrivals:
            if "structured_outputs" in fields:
                fields = fields | {"structured_outputs": StructuredOutputsParams(**fields["structured_outputs"])}
            lora = LoRARequest(adapter.name, adapter.number, str(adapter.folder)) if adapter else None
            self._engine.add_request(
                key, {"prompt_token_ids": [*prompt]}, vllm.SamplingParams(**fields), lora_request=lora
            )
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

    def __init__(self, vllm: LocalVllm, mode: Mode, model_thread: ModelThread) -> None:
        self._vllm, self._mode, self._model_thread = vllm, mode, model_thread
        self._keys = map(str, itertools.count())
        self._arrivals: list[_Arrival] = []
        self._abandoned: list[str] = []
        self._pending: dict[str, asyncio.Future[Completion]] = {}
        self._conversations: set[Hashable] = set()
        self._driver: asyncio.Task[None] | None = None
        self._stepped = asyncio.Event()
        self._failure: RunError | None = None

    async def run(self, draw: SampleOn, request: Request, adapter: LoraRequest | None) -> Turn:
        if request.conversation is not None:
            self._conversations.add(request.conversation)
        return await draw(Replica(partial(self._complete, adapter), self._mode, self._vllm.context))

    async def unload(self, adapter: LoraRequest) -> bool:
        """vLLM evicts it when it needs the room. Until it hears of abandoned requests, it may still read the files."""
        while self._abandoned and self._driver:
            await self._stepped.wait()
        await self._model_thread(lambda: None)
        return True

    def forget(self, conversation: Hashable) -> None:
        if conversation in self._conversations:
            self._conversations.remove(conversation)
            self._ensure_driver()

    async def aclose(self) -> None:
        if self._driver:
            self._driver.cancel()
        await self._model_thread(self._vllm.close)

    async def _complete(self, adapter: LoraRequest | None, prompt: Tokens, fields: dict[str, Any]) -> Completion:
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
                await self._model_thread(self._vllm.sleep)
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
        for key, ended in (await self._model_thread(self._vllm.step, *news)).items():
            completion = self._pending.pop(key, None)
            if completion and not completion.done():
                completion.set_result(ended)

    def _announce_step(self) -> None:
        self._stepped.set()
        self._stepped.clear()


def _completion(output: Any) -> Completion:
    tokens = list(output.token_ids)
    if not tokens:
        raise RunError(f"it ended an answer before its first token ({output.finish_reason}).")
    top_logprobs = [{token: entry.logprob for token, entry in position.items()} for position in output.logprobs]
    return Completion(tokens, [top_logprobs[n][token] for n, token in enumerate(tokens)], [*top_logprobs])


_WORKSPACE = 2 * 2**30
"""vLLM's activations, logits, graphs and adapter slots. An allowance: vLLM measures them only once it has started."""
_SLACK = 2**30
"""For the trainer's kernels, and what its allocator cannot give back."""
_BESIDE_TRAINING = 0.35
"""The most of the free memory that vLLM takes if it may be awake during training, whose packs are sized to 0.6."""
_FEWEST_ANSWERS = 8


@dataclass(frozen=True)
class Memory:
    """Of the device that vLLM runs on, in bytes."""

    total: int
    free: int
    charged: int = 0
    """In use already, and counted against vLLM's share. On a CPU that is the whole process."""


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    weights: int
    """vLLM's copy."""
    least_cache: int
    """For one answer."""
    most_cache: int
    """For all answers at their longest. More would go unused."""
    state_per_answer: int
    """Of a hybrid model's linear-attention layers."""
    trainer: int
    """What the trainer has yet to allocate, and then keeps while vLLM is awake."""
    overlaps_training: bool

    @property
    def least(self) -> int:
        return self.weights + _WORKSPACE + self.least_cache


def vllm_device() -> torch.device:
    """vLLM takes the first visible GPU, wherever the trainer is."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def measure_memory(device: torch.device) -> Memory:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return Memory(total, free)
    system = psutil.virtual_memory()
    return Memory(system.total, system.available, charged=psutil.Process().memory_info().rss)


def require_room(needs: Needs, free: int) -> None:
    """`free` is what the trainer's weights leave."""
    room = _room(needs, free)
    if needs.least > room:
        raise InputError(
            f"vllm-colocate needs {needs.least / 1e9:.1f} GB, of which {needs.weights / 1e9:.1f} GB is a second copy "
            f"of the weights and {needs.least_cache / 1e9:.1f} GB the cache of one answer. The trainer leaves "
            f"{room / 1e9:.1f} GB. Use sampling.engine: builtin, which shares the trainer's weights, or shrink those "
            "with model.quantize. To try all the same, set a share such as 0.5.",
            "sampling.gpu_memory_utilization",
        )


def auto_share(needs: Needs, memory: Memory) -> float:
    """vLLM's `gpu_memory_utilization`, which is a share of the whole device and must be free when it starts."""
    require_room(needs, memory.free)
    size = min(needs.weights + _WORKSPACE + needs.most_cache, _room(needs, memory.free))
    if needs.overlaps_training:
        size = min(size, int(_BESIDE_TRAINING * memory.free))
    return min(1.0, (memory.charged + max(size, needs.least)) / memory.total)


def answers_at_once(answers: int, needs: Needs, memory: Memory, share: float) -> int:
    """vLLM's `max_num_seqs`. With a hybrid model, it refuses to start if that is more than its cache has blocks."""
    if not needs.state_per_answer:
        return answers
    cache = int(share * memory.total) - memory.charged - needs.weights - _WORKSPACE
    return min(answers, max(_FEWEST_ANSWERS, cache // needs.state_per_answer))


def state_per_answer(config: Any) -> int:
    """In bytes, taken as float32. `config` is a text model's."""
    layers = (getattr(config, "layer_types", None) or []).count("linear_attention")
    if not layers or not hasattr(config, "linear_num_value_heads"):
        return 0
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    recurrent = values * config.linear_key_head_dim
    convolution = (2 * keys + values) * (config.linear_conv_kernel_dim - 1)
    return 4 * layers * (recurrent + convolution)


def _room(needs: Needs, free: int) -> int:
    return max(0, free - needs.trainer - _SLACK)
