"""A job under `torchrun`: rank 0 runs it, and the others wait for its calls."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from pawl import threads
from pawl.config.settings import ModelConfig, SamplingConfig
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.engines import builtin_sampler
from pawl.jobs.stage import explaining_out_of_memory, load_policy
from pawl.model.policy import Policy
from pawl.ranks.calls import Followers, answer_calls, explain
from pawl.ranks.environment import is_follower, is_launched
from pawl.ranks.follower import Follower
from pawl.ranks.launch import joined
from pawl.sampling.sampler import Sampler

T = TypeVar("T")

log = logging.getLogger(__name__)


def on_first_rank(job: Callable[[Followers | None], T]) -> T:
    """Every rank returns the job's result. Without a launcher, this is the only one."""
    if not is_launched():
        return job(None)
    with joined() as group:
        if is_follower():
            with _deaf_to_signals():
                return threads.run(_follow(group))
        followers = Followers(group, dist.get_world_size())
        log.info("Running on %d ranks.", followers.size)
        try:
            result = job(followers)
        except BaseException as error:
            followers.dismiss(failure=explain(error))
            raise
        followers.dismiss(result)
        return result


@contextmanager
def _deaf_to_signals() -> Iterator[None]:
    """A launcher signals every rank, and rank 0 needs the others until it has ended its step and saved it."""
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        yield


async def _follow(group: Any) -> Any:
    async def load(model: ModelConfig, sampling: SamplingConfig, is_sharded: bool) -> tuple[Policy, Sampler]:
        blueprint = await worker(Blueprint.of, model, sampling)
        policy = await worker(load_policy, blueprint, is_sharded)
        return policy, builtin_sampler(blueprint, policy, worker)

    with threads.Worker() as worker, explaining_out_of_memory():
        return await answer_calls(group, Follower(worker, load))
