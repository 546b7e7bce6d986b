"""The records that flow through pawl, and the four seams at which a part can be replaced.

    Row -> Env + Sampler -> Episode (of Turns) -> Rewards -> Group -> advantages -> loss -> adapter -> Sampler

Each stage returns a copy of a record with its own fields filled in. `training/loop.py` drives them.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from pawl.config.rewards import Range, RewardSettings
    from pawl.config.section import ChatSettings
    from pawl.model.lora import Adapter
    from pawl.rollout import Actor

MAX_SCORE = 1e30
"""Sums and squares of larger scores overflow, so such an episode is unscored."""

Message = dict[str, Any]
"""A chat message, with at least `role` and `content`."""


def prefill_of(messages: Sequence[Message]) -> str:
    """The start of the answer, if the prompt writes it: a last message that is marked `prefix`."""
    return messages[-1]["content"] if messages and messages[-1].get("prefix") else ""


Tokens = tuple[int, ...]

Tools = Sequence[Mapping[str, Any]]
"""Functions on offer, each as `{type: function, function: {name, description, parameters}}`."""

StopReason = Literal["eos", "stop_string", "length"]
"""Why a turn ended."""

Ending = Literal["max_turns", "max_total_tokens", "policy_error", "max_seconds", "env_error"]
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
    key: str = ""
    """Tells it from every other row of its job, even from one with the same content."""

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
    top_logprobs: tuple[Mapping[int, float], ...] = ()
    """If they were asked for: at each position, the log-probabilities of the likeliest tokens."""
    reported: Reported = "exact"
    """vLLM cannot always report what `logprobs` asks for. The learner makes up the difference."""
    allowed: tuple[bytes, ...] = ()
    """Under a grammar: at each position, a bit for each token. Log-probabilities are then over the allowed ones."""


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
    has_env_reward: bool = True
    """False if an agent returned None, which leaves the episode to the other rewards."""
    ending: Ending | None = None
    is_forfeited: bool = False
    """The policy kept an agent from finishing. No reward is asked, and it earns the lowest."""
    prefill: str = ""
    """What the prompt wrote of the first reply."""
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


@dataclass(frozen=True, slots=True)
class AutoRate:
    """What `learning_rate: auto` has found so far."""

    rate: float = 1e-4
    """The one that moves the policy by `train.target_kl`."""
    alignment: float = 0.15
    """A running mean of how far a step's gradient lies along those before it."""


# The Sampler: tokens in, a Turn out. `sampling/` has the built-in engine and vLLM.

BASE_SLOT = "base"
"""Every sampler keeps the base, with no adapter, under this name."""


@dataclass(frozen=True)
class SamplingParams:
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
    top_logprobs: int = 0
    """How many of the likeliest tokens to report at each position."""
    grammar: str | None = None
    """See `model/grammar.py`. It decides where an answer ends, so it goes with no `min_tokens` or `stop_strings`."""


@dataclass(frozen=True)
class Request:
    prompt_ids: Tokens
    params: SamplingParams
    slot: str
    """Which adapter answers, by the name that `Sampler.update` gave it."""
    seed: int
    group: int | None = None
    """Requests of one group share their prompt, so they are best served from one cache."""
    conversation: Hashable | None = None
    """Set if a later turn may continue this one. Its cache is then worth keeping, until `Sampler.forget`."""
    chat: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The same prompt as `messages` and `tools`, for a server that applies its own template."""


class Sampler(Protocol):
    replicas: int
    """How many copies of the model answer. Consecutive groups go to one after another."""

    async def sample(self, request: Request) -> Turn:
        """Concurrent calls are batched. A turn ends on the adapter that was in its slot when it was asked for."""

    async def update(self, slot: str, adapter: Adapter, version: int = 0) -> None:
        """Put a copy of `adapter` in `slot`, for the requests from now on."""

    def forget(self, conversation: Hashable) -> None:
        """It has had its last turn."""


# The Env: it plays one episode, and sees messages, never tokens. `envs/` has them, and `rollout.py` runs them.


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
class EnvGroup:
    """One problem, and environments that all start from it."""

    row: Row
    new_env: Callable[[int], Env]
    """Given the episode's own seed."""


@dataclass(frozen=True)
class AgentGroup:
    """One problem for an agent, which runs its own loop and calls the policy. `agents/` plays it."""

    row: Row
    play: Callable[[Actor, int, int], Awaitable[Episode]]
    """Given the draw, and the episode's number in its group."""


class EnvGroupBuilder(Protocol):
    is_repeatable: bool
    """Whether a row is the same problem each time. If not, models can be compared only inside one open group."""

    def open_group(self, row: Row, seed: int) -> AbstractAsyncContextManager[EnvGroup | AgentGroup]: ...

    async def close(self) -> None:
        """Drop its connections. It can be used again."""


# The Reward: a Group in, a score for each episode out. `rewards/scorer.py` builds them and sums them.


@dataclass(frozen=True, slots=True)
class TrainerState:
    """The fields of `transformers.TrainerState` that reward functions read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: float = 0.0
    num_input_tokens_seen: int = 0
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True


@dataclass(frozen=True, slots=True)
class RewardContext:
    """When and why a group is scored."""

    state: TrainerState = field(default_factory=TrainerState)
    both_orders: bool = False
    """A judge that compares answers is to see them in both orders, as at the gate."""
    is_held_out: bool = False
    """The scores are compared with another model's, and not with each other."""
    attempt: int = 0
    """Above 0, the same answers are being scored afresh."""


@dataclass(frozen=True, slots=True)
class Scores:
    """One reward's, for each episode of a group."""

    values: Sequence[float | None]
    """None is unscored, here and everywhere after."""
    notes: Sequence[Mapping[str, Any]]
    metrics: Sequence[tuple[str, float]] = ()
    abstains: Collection[int] = ()
    """The episodes, by index, that the reward has nothing to say about, so that the others make up the total."""


class Reward(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def spec(self) -> RewardSettings: ...

    @property
    def range(self) -> Range | None:
        """What it knows of its own scores."""

    def check(self, rows: Sequence[Row]) -> None:
        """Raise InputError for a row that it could not score."""

    async def score(self, group: Group, context: RewardContext) -> Scores: ...

    def close(self) -> None: ...


# The Chat: a frozen model, for judges and dialogues. They cannot tell a server from a local one.


@dataclass(frozen=True)
class ChatRequest:
    messages: tuple[Message, ...]
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_logprobs: int = 0
    """How many of the likeliest first tokens to report."""
    group: int | None = field(default=None, repr=False, compare=False)
    """Equal for questions that begin alike, which are best served from one cache. It has no say in the reply."""


@dataclass(frozen=True)
class ChatReply:
    text: str
    is_cut_off: bool = False
    spent_tokens: int = 0
    """Of the prompt and the reply together."""
    first_tokens: Mapping[str, float] | None = None
    """Their probabilities, by their text. None if they were not asked for, or the server offers none."""
    prompt_tokens: int = 0
    """As many as a server says that it read."""
    served_by: str = ""
    """What a server says of the model that answered."""


class ChatError(Exception):
    """There is no reply to this question, though there may be to others. Its episode is unscored."""


class ContextTooLong(ChatError):
    """The question does not fit the model's context."""


class Chat(Protocol):
    @property
    def identity(self) -> str:
        """Equal for two chats only if they would give the same replies, as far as that can be known."""

    async def reply(self, request: ChatRequest) -> ChatReply:
        """Raises `ChatError`, or `RunError` if no question will be answered."""


OpenChat = Callable[[str, "ChatSettings"], Chat]
"""Given the name of whoever needs it, and their settings."""
