"""What the rest of pawl asks of anything that samples."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from pawl.episode import Tokens, Turn
from pawl.model.lora import Adapter

BASE_SLOT = "base"
"""Every stage keeps the base, with no adapter, in this slot."""


@dataclass(frozen=True)
class Decoding:
    """How to draw tokens and when to stop. Nothing here comes from the model's `generation_config.json`."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0
    """0 takes the likeliest token, and reports log-probabilities at temperature 1."""
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    alternatives: int = 0
    """How many of the likeliest tokens to report at each position."""


@dataclass(frozen=True)
class Request:
    prompt_ids: Tokens
    decoding: Decoding
    slot: str
    """Which adapter answers, by the name that `Sampler.update` gave it."""
    seed: int
    group: int | None = None
    """Requests of one group share their prompt, so they are best served from one cache."""
    conversation: Hashable | None = None
    """Set if a later turn may continue this one. Its cache is then worth keeping, until `Sampler.forget`."""


class Sampler(Protocol):
    replicas: int
    """How many copies of the model answer. Consecutive groups go to one after another."""

    async def sample(self, request: Request) -> Turn:
        """Concurrent calls are batched. A turn ends on the adapter that was in its slot when it was asked for."""

    async def update(self, slot: str, adapter: Adapter, version: int = 0) -> None:
        """Put a copy of `adapter` in `slot`, for the requests from now on."""

    def forget(self, conversation: Hashable) -> None:
        """It has had its last turn."""
