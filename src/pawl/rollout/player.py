"""Playing episodes: the sampler and an environment take turns."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from pawl.envs.env import Env
from pawl.episode import Episode, Group, Message, Row, Turn
from pawl.rollout.prompter import Prompter
from pawl.rollout.seeds import derive_seed
from pawl.sampling.sampler import Decoding, Request, Sampler

T = TypeVar("T")


@dataclass(frozen=True)
class Player:
    sampler: Sampler
    prompter: Prompter
    new_env: Callable[[], Env]
    slot: str
    decoding: Decoding
    group_size: int
    seed: int

    async def play(self, row: Row, draw: int) -> Group:
        episodes = await all_of(self._episode(row, draw, member) for member in range(self.group_size))
        return Group(draw, row, tuple(episodes))

    async def _episode(self, row: Row, draw: int, member: int) -> Episode:
        env = self.new_env()
        opening = await env.reset(row)
        replies: tuple[Message, ...] = ()
        turns: tuple[Turn, ...] = ()
        while True:
            prompt = self.prompter.encode((*opening, *replies) if replies else opening)
            seed = derive_seed(self.seed, draw, member, len(turns))
            turn = await self.sampler.sample(Request(prompt, self.decoding, self.slot, seed))
            message = {"role": "assistant", "content": self.prompter.renderer.answer(prompt, turn.sampled_ids)}
            step = await env.step(message)
            replies, turns = (*replies, message, *step.messages), (*turns, turn)
            if step.done:
                return Episode(opening, replies, turns)


async def all_of(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure ends the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
    return [task.result() for task in tasks]
