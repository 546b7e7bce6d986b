"""The Env seam. An environment plays one episode, and sees messages, never tokens."""

from dataclasses import dataclass
from typing import Protocol

from pawl.episode import Message, Row


@dataclass(frozen=True)
class Step:
    """The environment's response to one turn."""

    messages: tuple[Message, ...] = ()
    done: bool = False


class Env(Protocol):
    async def reset(self, row: Row) -> tuple[Message, ...]:
        """The opening messages."""

    async def step(self, message: Message) -> Step: ...
