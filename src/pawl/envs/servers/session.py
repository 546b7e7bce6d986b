"""What the two dialects have in common. A failure that another try may mend is `Unavailable` in both."""

import math
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

Action = Mapping[str, Any]


@dataclass(frozen=True)
class Result:
    observation: Any
    reward: float | None
    done: bool


class Rejected(Exception):
    """The server does not accept these arguments, or this action."""


class Session(Protocol):
    """One episode at a time. After a lost connection, `step` fails until the next `reset`."""

    async def reset(self, arguments: Mapping[str, Any], seed: int | None) -> Result: ...

    async def step(self, action: Action) -> Result: ...


class Server(Protocol):
    def session(self) -> AbstractAsyncContextManager[Session]:
        """Waits until the server has room."""

    async def example_action(self) -> Action:
        """For the probes, which run before there is a model. The server may well reject it."""

    async def close(self) -> None:
        """It can be used again, under another event loop."""


def as_reward(value: Any) -> float | None:
    """None for anything that is not a finite number."""
    try:
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
    except OverflowError:
        return None
