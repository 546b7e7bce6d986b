"""`sampling.engine`: which sampler a stage gets."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from pawl.jobs.blueprint import Blueprint
from pawl.model.policy import Policy
from pawl.sampling.builtin import BuiltinSampler
from pawl.sampling.sampler import Sampler
from pawl.threads import Worker


def builtin_sampler(blueprint: Blueprint, policy: Policy, worker: Worker) -> BuiltinSampler:
    return BuiltinSampler(policy, worker, blueprint.limits(policy.footprint), blueprint.prompter.renderer.decode)


@asynccontextmanager
async def open_sampler(
    blueprint: Blueprint, policy: Policy, worker: Worker, scratch: Path | None, rank: int
) -> AsyncIterator[Sampler]:
    yield builtin_sampler(blueprint, policy, worker)
