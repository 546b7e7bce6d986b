"""Sampling and gradients in data parallel: rank 0's side of each call, the workers' side, and the tensors."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from pawl.config.schema import Config
from pawl.errors import InputError, RunError
from pawl.model.lora import Adapter, Lora, tensors
from pawl.model.policy import Policy
from pawl.threads import ModelThread, all_of
from pawl.training.distributed.rpc import Workers
from pawl.training.losses import UserLoss
from pawl.training.packing import Example, pack, share_out
from pawl.training.step import FILLER, LocalBackprop, LossStats, TrainBatch
from pawl.types import Request, Sampler, Turn
from pawl.usercode import load_object

AdapterShapes = Mapping[str, tuple[torch.Size, torch.Size, float]]
"""An adapter less its numbers."""


def shapes_of(adapter: Adapter) -> AdapterShapes:
    return {path: (lora.down.shape, lora.up.shape, lora.alpha) for path, lora in adapter.items()}


def send_adapter(adapter: Adapter, device: torch.device) -> None:
    if adapter:
        dist.broadcast(
            torch.cat([tensor.detach().flatten() for tensor in tensors(adapter)]).to(device, torch.float32), 0
        )


def receive_adapter(shapes: AdapterShapes, device: torch.device) -> Adapter:
    if not shapes:
        return {}
    sizes = [size for down, up, _ in shapes.values() for size in (down, up)]
    flat = torch.empty(sum(size.numel() for size in sizes), device=device)
    dist.broadcast(flat, 0)
    parts = _parts(flat, sizes)
    return {path: Lora(next(parts), next(parts), alpha) for path, (*_, alpha) in shapes.items()}


def sum_gradients(adapter: Adapter) -> None:
    """Leaves the sum over all ranks on rank 0's `adapter`. A rank that had nothing to train adds zeros."""
    own = list(tensors(adapter))
    flat = torch.cat([(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad).flatten() for tensor in own])
    dist.reduce(flat, 0)
    for tensor, gradient in zip(own, _parts(flat, [tensor.shape for tensor in own]), strict=True):
        tensor.grad = gradient


def _parts(flat: Tensor, shapes: Sequence[torch.Size]) -> Iterator[Tensor]:
    parts = flat.split([shape.numel() for shape in shapes])
    return (part.view(shape).clone() for part, shape in zip(parts, shapes, strict=True))


class DataParallelSampler:
    """A group stays on one rank, where it shares its prompt."""

    def __init__(self, own: Sampler, workers: Workers, model_thread: ModelThread, device: torch.device) -> None:
        self._own, self._workers, self._model_thread, self._device = own, workers, model_thread, device
        self._conversations: dict[Hashable, int] = {}
        self.replicas = workers.size

    async def sample(self, request: Request) -> Turn:
        group = hash(request.prompt_ids) if request.group is None else request.group
        rank = group % self.replicas
        if not rank:
            return await self._own.sample(request)
        if request.conversation is not None:
            self._conversations[request.conversation] = rank
        return await asyncio.wrap_future(self._workers.call(rank, "sample", request))

    async def update(self, slot: str, adapter: Adapter, version: int = 0) -> None:
        calls = await self._model_thread(_call_with, adapter, self._device, self._workers, "update", slot, version)
        await all_of([self._own.update(slot, adapter, version), *map(asyncio.wrap_future, calls)])

    def forget(self, conversation: Hashable) -> None:
        if rank := self._conversations.pop(conversation, 0):
            with suppress(RunError):  # an episode that a lost rank has ended is forgotten too
                self._workers.call(rank, "forget", conversation)
        else:
            self._own.forget(conversation)


class DataParallelBackprop:
    """The other ranks keep nothing between steps, so that a run can resume on any number of them."""

    def __init__(self, policy: Policy, workers: Workers, is_sharded: bool) -> None:
        self._policy, self._workers, self._is_sharded = policy, workers, is_sharded
        self._own, self._is_running = LocalBackprop(policy), False
        if is_sharded:
            policy.decoder.register_forward_pre_hook(self._ask_for_layers, prepend=True)

    def prepare(self, config: Config, reference: Adapter | None, loss: UserLoss | None) -> None:
        self._own.prepare(config, reference, loss)
        uses = reference is not None, loss is not None
        _results(_call_with(reference or {}, self._policy.device, self._workers, "prepare", config, *uses))

    def forward_backward(self, batch: TrainBatch, adapter: Adapter, loss_scale: float, is_first: bool) -> LossStats:
        if is_first:
            self._share = self._share_out(batch)
        calls = _call_with(adapter, self._policy.device, self._workers, "forward_backward", loss_scale, is_first)
        self._is_running = True
        try:
            own = self._own.forward_backward(self._share, adapter, loss_scale, is_first)
            stats = [own, *_results(calls)]
        finally:
            self._is_running = False
        # Only now that all are known to be ready: a link notices a dead rank sooner than a collective does.
        self._workers.call_all("sum_gradients")
        sum_gradients(adapter)
        return {name: sum(one.get(name, 0.0) for one in stats) for name in set().union(*stats)}

    def first_logprobs(self) -> Mapping[Example, Tensor]:
        return self._own.first_logprobs()

    def _share_out(self, batch: TrainBatch) -> TrainBatch:
        """Returns rank 0's share. Each keeps the whole step's totals, so the sum of their gradients is the step's."""
        shares_prefixes = self._policy.shares_prefixes
        shares = share_out(batch.examples, self._workers.size, shares_prefixes)
        if self._is_sharded:
            most = max(len(pack(share, batch.token_budget, shares_prefixes)) for share in shares)
            batch = replace(batch, min_packs=most)
        for rank, share in enumerate(shares[1:], 1):
            self._workers.call(rank, "take_share", replace(batch, examples=share, seed=batch.seed + rank))
        return replace(batch, examples=shares[0])

    def _ask_for_layers(self, *_: Any) -> None:
        """Rank 0 also runs the model alone, as for the gate. The others have to join in with their slices."""
        if not self._is_running:
            self._workers.call_all("keep_pace")


def _call_with(
    adapter: Adapter, device: torch.device, workers: Workers, method: str, *arguments: Any
) -> list[Future[Any]]:
    calls = workers.call_all(method, shapes_of(adapter), *arguments)
    send_adapter(adapter, device)
    return calls


def _results(calls: Sequence[Future[Any]]) -> list[Any]:
    return [call.result() for call in calls]


class Worker:
    """Each method that joins a collective goes straight to the model's thread, so that they keep rank 0's order."""

    def __init__(self, model_thread: ModelThread, load: Callable[..., Awaitable[tuple[Policy, Sampler]]]) -> None:
        self._model_thread, self._load = model_thread, load

    async def load(self, *arguments: Any) -> None:
        self._policy, self._sampler = await self._load(*arguments)
        self._backprop = LocalBackprop(self._policy)

    async def sample(self, request: Request) -> Turn:
        return await self._sampler.sample(request)

    async def update(self, shapes: AdapterShapes, slot: str, version: int) -> None:
        await self._sampler.update(
            slot, await self._model_thread(receive_adapter, shapes, self._policy.device), version
        )

    async def forget(self, conversation: Hashable) -> None:
        self._sampler.forget(conversation)

    async def prepare(self, shapes: AdapterShapes, config: Config, has_reference: bool, has_loss: bool) -> None:
        reference = await self._model_thread(receive_adapter, shapes, self._policy.device)
        loss = UserLoss(load_object(str(config.train.loss)), config.train) if has_loss else None
        self._backprop.prepare(config, reference if has_reference else None, loss)

    async def take_share(self, batch: TrainBatch) -> None:
        self._share = batch

    async def forward_backward(self, shapes: AdapterShapes, loss_scale: float, is_first: bool) -> LossStats:
        def run() -> LossStats:
            self._adapter = receive_adapter(shapes, self._policy.device)
            for tensor in tensors(self._adapter):
                tensor.requires_grad_()
            return self._backprop.forward_backward(self._share, self._adapter, loss_scale, is_first)

        return await self._model_thread(run)

    async def sum_gradients(self) -> None:
        await self._model_thread(sum_gradients, self._adapter)

    async def keep_pace(self) -> None:
        await self._model_thread(torch.no_grad()(self._policy.states), [FILLER])


def shard(model: Any, device: torch.device) -> None:
    """FSDP2 over the frozen base, which is in main memory: only this rank's slice of each layer goes to `device`.

    The adapter is not among the model's parameters, so FSDP never sees a gradient. All that it asks is that every rank
    runs the same number of forward and backward passes. Embeddings and head stay whole.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard  # it takes a second to import

    decoder, mesh = model.get_decoder(), init_device_mesh(device.type, (dist.get_world_size(),))
    layers = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise InputError("This model's layers cannot be told apart, so it cannot be sharded.", "train.shard_base")
    for layer in layers:
        fully_shard(layer, mesh=mesh, ignored_params=_small_parameters(layer))
    model.to(device)
    whole = {parameter for parameter in decoder.parameters() if not hasattr(parameter, "device_mesh")}
    fully_shard(decoder, mesh=mesh, ignored_params=whole)  # as the root, which fetches the next layer ahead of time


def _small_parameters(layer: nn.Module) -> set[nn.Parameter]:
    """Norms, biases and convolutions stay whole, so that the fast path can read them once."""
    taps = {module.weight for module in layer.modules() if isinstance(module, nn.Conv1d)}
    return {parameter for parameter in layer.parameters() if parameter.ndim == 1 or parameter in taps}
