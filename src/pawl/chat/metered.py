"""Counting what a frozen model is asked, and stopping at its budget."""

from pawl.chat.chat import Ask, Chat, Reply
from pawl.config.chat import ChatSettings
from pawl.errors import RunError


class Metered:
    """Calls that are under way when the token budget runs out still finish, so it can be passed by that much."""

    def __init__(self, name: str, settings: ChatSettings, chat: Chat) -> None:
        self.name, self._settings, self._chat, self.identity = name, settings, chat, chat.identity
        self.calls = self.tokens = 0

    async def reply(self, ask: Ask) -> Reply:
        for setting, spent in (("max_calls", self.calls), ("max_spent_tokens", self.tokens)):
            if (budget := getattr(self._settings, setting)) is not None and spent >= budget:
                raise RunError(f"{self.name} has used its budget ({setting}: {budget:,}). Each command gets it anew.")
        self.calls += 1
        reply = await self._chat.reply(ask)
        self.tokens += reply.spent_tokens
        return reply
