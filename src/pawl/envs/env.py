"""The Env seam. An environment plays one episode, and sees messages, never tokens."""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from pawl.episode import Message, Row
from pawl.text import whole_characters


@dataclass(frozen=True)
class Step:
    """The environment's response to one turn."""

    messages: tuple[Message, ...] = ()
    reward: float | None = None
    done: bool = False
    notes: Mapping[str, Any] = field(default_factory=dict)
    """For `rollouts.jsonl`."""


class EnvFailure(Exception):
    """The episode cannot go on, through no fault of the policy, so it is unscored. `RunError` stops the whole run."""


class Env(Protocol):
    async def reset(self, row: Row) -> tuple[Message, ...]:
        """The opening messages."""

    async def step(self, message: Message) -> Step: ...

    async def close(self) -> None:
        """Called however the episode ends."""
        return


@dataclass(frozen=True)
class Problem:
    row: Row
    new_env: Callable[[int], Env]
    """Given the episode's own seed."""


class World(Protocol):
    """Where a job's episodes come from."""

    is_repeatable: bool
    """Whether a row is the same problem each time. If not, models can be compared only inside one `pose`."""

    def pose(self, row: Row, seed: int) -> AbstractAsyncContextManager[Problem]:
        """Every episode inside the block gets the same problem."""

    async def close(self) -> None:
        """Drop its connections. It can be used again, under another event loop."""


@dataclass
class RowWorld:
    """The world in which a row says all that there is to its problem."""

    new_env: Callable[[int, int], Env]
    """Given the seeds of the group and of the episode."""
    is_repeatable: bool = True

    @asynccontextmanager
    async def pose(self, row: Row, seed: int) -> AsyncIterator[Problem]:
        yield Problem(row, lambda own_seed: self.new_env(seed, own_seed))

    async def close(self) -> None:
        return


def as_text(value: Any) -> str:
    """Anything else as JSON. Half of a character, which no tokenizer takes, becomes `?`."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return whole_characters(text)
