"""The records that flow through pawl.

    Row -> environment + sampler -> Episode (of Turns) -> rewards -> Group -> advantages -> learner

Each stage returns a copy with its own fields filled in.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
"""A chat message, with at least `role` and `content`."""

Tokens = tuple[int, ...]

StopReason = Literal["eos", "stop_string", "length"]


@dataclass(frozen=True, slots=True)
class Row:
    """One problem."""

    values: Mapping[str, Any]
    """The columns, exactly as the user wrote them."""
    place: str
    """Where it came from, for messages: `train.csv:212`."""
    messages: tuple[Message, ...]
    """The prompt with the templates applied, system message included."""
    is_text: bool
    """The prompt was written as a string, so rewards are handed strings and not message lists."""


@dataclass(frozen=True, slots=True)
class Turn:
    """One stretch of sampling. These ids are what is trained: they are never decoded and encoded again."""

    prompt_ids: Tokens
    """The whole context that the turn was sampled in."""
    sampled_ids: Tokens
    """Includes the end-of-turn token, if one was sampled."""
    logprobs: tuple[float, ...]
    """One per sampled id: after temperature, over the whole vocabulary, before any filter or penalty."""
    policy_version: int
    """The number of training steps that the sampling adapter had taken."""
    stop_reason: StopReason


@dataclass(frozen=True, slots=True)
class Episode:
    """One attempt at a row."""

    opening: tuple[Message, ...]
    """What the environment said before the policy's first turn."""
    replies: tuple[Message, ...]
    """Everything after that: the policy's messages, and the environment's between them."""
    turns: tuple[Turn, ...]
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    """By name, before weighting. None is a failure to score; a reward that does not apply has no entry."""
    reward: float | None = None
    """The weighted sum. None means unscored, which is not zero: the episode is left out of baseline and loss."""
    advantage: float | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What the rewards had to say about this episode, for `rollouts.jsonl`."""

    @property
    def answer(self) -> str:
        """The policy's last message."""
        return next(message["content"] for message in reversed(self.replies) if message["role"] == "assistant")

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)

    @property
    def stop_reason(self) -> StopReason:
        return self.turns[-1].stop_reason


@dataclass(frozen=True, slots=True)
class Group:
    """Attempts at one row, which are compared with each other."""

    draw: int
    """How many rows the run had drawn before this one. Seeds derive from it."""
    row: Row
    episodes: tuple[Episode, ...]
    metrics: Mapping[str, float] = field(default_factory=dict)
    """What the rewards reported through `log_metric`."""
