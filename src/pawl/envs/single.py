"""One prompt, one answer; and the builder for every environment whose problem is all in its row."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from pawl.types import Env, EnvGroup, Message, Row, Step


class Single(Env):
    async def reset(self, row: Row) -> tuple[Message, ...]:
        return row.messages

    async def step(self, message: Message) -> Step:
        return Step(done=True)


@dataclass
class RowEnvBuilder:
    """For rows that say all that there is to their problem."""

    new_env: Callable[[int, int], Env]
    """Given the seeds of the group and of the episode."""
    is_repeatable: bool = True

    @asynccontextmanager
    async def open_group(self, row: Row, seed: int) -> AsyncIterator[EnvGroup]:
        yield EnvGroup(row, lambda own_seed: self.new_env(seed, own_seed))

    async def close(self) -> None:
        return
