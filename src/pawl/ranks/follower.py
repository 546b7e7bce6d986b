"""What a rank other than 0 does when it is called."""

from collections.abc import Awaitable, Callable, Hashable
from typing import Any

import torch

from pawl.config.settings import Config
from pawl.episode import Turn
from pawl.learn.backprop import FILLER, Lesson, LocalBackprop, Tally
from pawl.model.lora import tensors
from pawl.model.policy import Policy
from pawl.ranks.tensors import Outline, receive_adapter, sum_gradients
from pawl.sampling.sampler import Request, Sampler
from pawl.threads import Worker


class Follower:
    """Each method that joins a collective goes straight to the model's thread, so that they keep rank 0's order."""

    def __init__(self, worker: Worker, load: Callable[..., Awaitable[tuple[Policy, Sampler]]]) -> None:
        self._worker, self._load = worker, load

    async def load(self, *arguments: Any) -> None:
        self._policy, self._sampler = await self._load(*arguments)
        self._backprop = LocalBackprop(self._policy)

    async def sample(self, request: Request) -> Turn:
        return await self._sampler.sample(request)

    async def update(self, outline: Outline, slot: str, version: int) -> None:
        await self._sampler.update(slot, await self._worker(receive_adapter, outline, self._policy.device), version)

    async def forget(self, conversation: Hashable) -> None:
        self._sampler.forget(conversation)

    async def prepare(self, outline: Outline, config: Config) -> None:
        reference = await self._worker(receive_adapter, outline, self._policy.device)
        self._backprop.prepare(config, reference if config.train.beta else None)

    async def begin(self, lesson: Lesson) -> None:
        await self._worker(self._backprop.begin, lesson)

    async def run(self, outline: Outline, loss_scale: float) -> Tally:
        def run() -> Tally:
            self._adapter = receive_adapter(outline, self._policy.device)
            for tensor in tensors(self._adapter):
                tensor.requires_grad_()
            return self._backprop.run(self._adapter, loss_scale)

        return await self._worker(run)

    async def sum_gradients(self) -> None:
        await self._worker(sum_gradients, self._adapter)

    async def keep_pace(self) -> None:
        await self._worker(torch.no_grad()(self._policy.states), [FILLER])
