"""Counting what a frozen model is asked, limiting how much at once, and stopping at its budget."""

from pawl.chat.chat import Ask, Chat, Reply
from pawl.config.chat import ChatSettings
from pawl.errors import RunError
from pawl.threads import Slots


class Metered:
    """Calls that are under way when the token budget runs out still finish, so it can be passed by that much."""

    def __init__(self, name: str, settings: ChatSettings, chat: Chat) -> None:
        self.name, self._settings, self._chat = name, settings, chat
        self.calls = self.tokens = 0
        at_once = (settings.url and settings.concurrency) or 2**31  # a local engine does its own batching
        self._places = Slots(at_once)

    @property
    def identity(self) -> str:
        return self._chat.identity

    async def reply(self, ask: Ask) -> Reply:
        async with self._places():
            for setting, spent in (("max_calls", self.calls), ("max_spent_tokens", self.tokens)):
                if (budget := getattr(self._settings, setting)) is not None and spent >= budget:
                    cause = f"{self.name} has used its budget ({setting}: {budget:,})."
                    raise RunError(f"{cause} Raise it, or go on as it is: each command gets the budget anew.")
            self.calls += 1
            reply = await self._chat.reply(ask)
            self.tokens += reply.spent_tokens or _estimated_tokens(ask, reply)
            return reply


def _estimated_tokens(ask: Ask, reply: Reply) -> int:
    """For a server that reports no usage, whose budget would otherwise never run out."""
    return (sum(len(message["content"]) for message in ask.messages) + len(reply.text)) // 4 + 1
