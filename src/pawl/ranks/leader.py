"""Rank 0's sampler and backward pass, spread over all ranks. `follower.py` has the other end of each call."""

import asyncio
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from pawl.config.settings import Config
from pawl.episode import Turn
from pawl.errors import RunError
from pawl.learn.backprop import Lesson, LocalBackprop, Tally
from pawl.learn.packing import pack, share_out
from pawl.model.lora import Adapter
from pawl.model.policy import Policy
from pawl.ranks.calls import Followers
from pawl.ranks.tensors import outline_of, send_adapter, sum_gradients
from pawl.sampling.sampler import Request, Sampler
from pawl.threads import Worker, all_of


class SpreadSampler:
    """A group stays on one rank, where it shares its prompt."""

    def __init__(self, own: Sampler, followers: Followers, worker: Worker, device: torch.device) -> None:
        self._own, self._followers, self._worker, self._device = own, followers, worker, device
        self._conversations: dict[Hashable, int] = {}
        self.replicas = followers.size

    async def sample(self, request: Request) -> Turn:
        group = hash(request.prompt_ids) if request.group is None else request.group
        if not (rank := group % self.replicas):
            return await self._own.sample(request)
        if request.conversation is not None:
            self._conversations[request.conversation] = rank
            request = replace(request, conversation=id(request.conversation))
        return await asyncio.wrap_future(self._followers.call(rank, "sample", request))

    async def update(self, slot: str, adapter: Adapter, version: int = 0) -> None:
        calls = await self._worker(_call_with, adapter, self._device, self._followers, "update", slot, version)
        await all_of([self._own.update(slot, adapter, version), *map(asyncio.wrap_future, calls)])

    def forget(self, conversation: Hashable) -> None:
        if rank := self._conversations.pop(conversation, 0):
            with suppress(RunError):  # an episode that a lost rank has ended is forgotten too
                self._followers.call(rank, "forget", id(conversation))
        else:
            self._own.forget(conversation)


class SpreadBackprop:
    """The other ranks keep nothing between steps, so that a run can resume on any number of them."""

    def __init__(self, policy: Policy, followers: Followers, is_sharded: bool) -> None:
        self._policy, self._followers, self._is_sharded = policy, followers, is_sharded
        self._own, self._is_running = LocalBackprop(policy), False
        if is_sharded:
            policy.decoder.register_forward_pre_hook(self._ask_for_layers, prepend=True)

    def prepare(self, config: Config, reference: Adapter | None) -> None:
        self._own.prepare(config, reference)
        _results(_call_with(reference or {}, self._policy.device, self._followers, "prepare", config))

    def begin(self, lesson: Lesson) -> None:
        """Every share keeps the whole step's totals, so that the sum of their gradients is the step's."""
        shares_prefixes = self._policy.shares_prefixes
        shares = share_out(lesson.examples, self._followers.size, shares_prefixes)
        if self._is_sharded:
            most = max(len(pack(share, lesson.token_budget, shares_prefixes)) for share in shares)
            lesson = replace(lesson, min_packs=most)
        for rank, share in enumerate(shares[1:], 1):
            self._followers.call(rank, "begin", replace(lesson, examples=share, seed=lesson.seed + rank))
        self._own.begin(replace(lesson, examples=shares[0]))

    def run(self, adapter: Adapter, loss_scale: float) -> Tally:
        calls = _call_with(adapter, self._policy.device, self._followers, "run", loss_scale)
        self._is_running = True
        try:
            tallies = [self._own.run(adapter, loss_scale), *_results(calls)]
        finally:
            self._is_running = False
        # Only now that all are known to be ready: a link notices a dead rank sooner than a collective does.
        self._followers.call_all("sum_gradients")
        sum_gradients(adapter)
        return Tally(*map(sum, zip(*tallies, strict=True)))

    def _ask_for_layers(self, *_: Any) -> None:
        """Rank 0 also runs the model alone, as for the gate. The others have to join in with their slices."""
        if not self._is_running:
            self._followers.call_all("keep_pace")


def _call_with(
    adapter: Adapter, device: torch.device, followers: Followers, method: str, *arguments: Any
) -> list[Future[Any]]:
    calls = followers.call_all(method, outline_of(adapter), *arguments)
    send_adapter(adapter, device)
    return calls


def _results(calls: Sequence[Future[Any]]) -> list[Any]:
    return [call.result() for call in calls]
