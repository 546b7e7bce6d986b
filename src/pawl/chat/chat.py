"""What judges and counterparts ask of a frozen model. They cannot tell a server from a local one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from pawl.config.chat import ChatSettings
from pawl.episode import Message

MOST_ALTERNATIVES = 20
"""As many as OpenAI and vLLM offer."""


@dataclass(frozen=True)
class Ask:
    messages: tuple[Message, ...]
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    alternatives: int = 0
    """How many of the likeliest first tokens to report."""
    group: int | None = field(default=None, repr=False, compare=False)
    """Equal for questions that begin alike, which are best served from one cache. It has no say in the reply."""


@dataclass(frozen=True)
class Reply:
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


class Unanswered(Exception):
    """There is no reply to this question, though there may be to others. Its episode is unscored."""


class TooLong(Unanswered):
    """The question does not fit the model's context."""


class Chat(Protocol):
    @property
    def identity(self) -> str:
        """Equal for two chats only if they would give the same replies, as far as that can be known."""

    async def reply(self, ask: Ask) -> Reply:
        """Raises `Unanswered`, or `RunError` if no question will be answered."""


OpenChat = Callable[[str, ChatSettings], Chat]
"""Given the name of whoever needs it, and their settings."""
