"""Finding out that a server cut a prompt and answered all the same, as Ollama does.

Nothing in such a reply says so but its count of the prompt's tokens. That is either far too low for the text, or it
stays the same when the text is made longer.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from pawl.chat.chat import Ask, Reply, TooLong, Unanswered
from pawl.endpoint import Refused
from pawl.threads import Slots

_SMALLEST_CONTEXT = 256


class TruncationCheck:
    def __init__(self, complete: Callable[[Ask], Awaitable[Reply]]) -> None:
        self._complete, self._turn = complete, Slots(1)
        self.least_tokens = 0
        """The count for a prompt of two words. A server that never reports more does not count."""
        self._tokens = self._characters = 0
        """A prompt of this size is known to be read whole."""

    async def checked(self, ask: Ask, reply: Reply) -> Reply:
        """Raises TooLong. Only a prompt that is longer than all before it costs a further request."""
        if (tokens := reply.prompt_tokens) <= self.least_tokens:
            return reply
        text = " ".join(message["content"] for message in ask.messages)
        is_cut = tokens < 0.8 * min(len(text.split()), len(text) / 5)  # no tokenizer takes less than a token a word
        if not is_cut and tokens >= _SMALLEST_CONTEXT:
            async with self._turn():
                is_known = tokens <= self._tokens and len(text) <= self._characters
                is_cut = not (is_known or await self._is_read_whole(ask, tokens, len(text)))
        if is_cut:
            raise TooLong(f"the server read only {tokens:,} tokens of its prompt. Give the server a longer context")
        return reply

    async def _is_read_whole(self, ask: Ask, tokens: int, characters: int) -> bool:
        *earlier, last = ask.messages
        padding = " and" * (tokens // 10)
        longer = replace(ask, messages=(*earlier, last | {"content": last["content"] + padding}), max_tokens=16)
        try:
            counted = (await self._complete(longer)).prompt_tokens
        except (Refused, Unanswered):  # a server that refuses what is too long does not cut it
            counted = 0
        if counted == tokens:
            return False
        grew = counted > tokens
        self._tokens = max(self._tokens, counted - 1 if grew else tokens)
        self._characters = max(self._characters, characters + (len(padding) // 2 if grew else 0))
        return True
