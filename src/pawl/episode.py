"""The records that flow through pawl.

    Row -> environment + sampler -> Episode (of Turns) -> rewards -> Group -> advantages -> learner

Each stage returns a copy with its own fields filled in.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

MAX_SCORE = 1e30
"""Sums and squares of larger scores overflow, so such an episode is unscored."""

Message = dict[str, Any]
"""A chat message, with at least `role` and `content`."""

Tokens = tuple[int, ...]

Tools = Sequence[Mapping[str, Any]]
"""Functions on offer, each as `{type: function, function: {name, description, parameters}}`."""

StopReason = Literal["eos", "stop_string", "length"]
"""Why a turn ended."""

Ending = Literal["max_turns", "max_total_tokens", "max_seconds", "env_error"]
"""Why an episode ended before its environment was done. The last two leave it unscored."""

Reported = Literal["exact", "untempered", "filtered"]
"""What a sampler's log-probabilities are: what the trainer computes; before temperature; or after top-k and its kin."""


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
    tools: Tools = ()
    identity: str | None = None
    """What makes it the problem that it is, where the prompt alone does not."""
    task: str | None = None
    """The kind of problem, by which metrics are split."""
    input_key: bytes | None = None
    """A hash of what its columns put into the prompt, whatever the templates' wording."""

    @property
    def has_prompt(self) -> bool:
        return any(message["role"] != "system" for message in self.messages)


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
    alternatives: tuple[Mapping[int, float], ...] = ()
    """If they were asked for: at each position, the log-probabilities of the likeliest tokens."""
    reported: Reported = "exact"
    """vLLM cannot always report what `logprobs` asks for. The learner makes up the difference."""


@dataclass(frozen=True, slots=True)
class Episode:
    """One attempt at a row."""

    opening: tuple[Message, ...]
    """What the environment said before the policy's first turn."""
    replies: tuple[Message, ...]
    """Everything after that: the policy's messages, and the environment's between them."""
    turns: tuple[Turn, ...]
    turn_rewards: tuple[float | None, ...] = ()
    """What the environment paid for each turn."""
    ending: Ending | None = None
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    """By name, before weighting. None is a failure to score; a reward that does not apply has no entry."""
    reward: float | None = None
    """The weighted sum. None means unscored, which is not zero: the episode is left out of baseline and loss."""
    advantage: float | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What the rewards had to say about this episode, for `rollouts.jsonl`."""

    @property
    def messages(self) -> tuple[Message, ...]:
        return (*self.opening, *self.replies)

    @property
    def answer(self) -> str:
        """The policy's last message."""
        return next((message["content"] for message in reversed(self.replies) if message["role"] == "assistant"), "")

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)

    @property
    def stop_reason(self) -> StopReason | Ending:
        return self.ending or self.turns[-1].stop_reason

    @property
    def is_truncated(self) -> bool:
        return self.ending == "max_total_tokens" or any(turn.stop_reason == "length" for turn in self.turns)

    @property
    def is_finished(self) -> bool:
        """The policy ended its last message itself."""
        return not self.turns or self.turns[-1].stop_reason != "length"

    @property
    def has_failed(self) -> bool:
        return self.ending in ("max_seconds", "env_error")


@dataclass(frozen=True, slots=True)
class Group:
    """Attempts at one row, which are compared with each other."""

    draw: int
    """How many rows the run had drawn before this one. Seeds derive from it."""
    row: Row
    episodes: tuple[Episode, ...]
    metrics: Mapping[str, float] = field(default_factory=dict)
    """What the rewards reported through `log_metric`."""
