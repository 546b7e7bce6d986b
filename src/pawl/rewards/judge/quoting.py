"""Episodes as a judge reads them: data between tags that the data cannot close."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Sequence

from pawl.episode import Episode, Message
from pawl.reasoning import spoken
from pawl.text import abridged

_TAGS = ("conversation", "reference", "answer", "system", "developer", "user", "assistant", "tool")
_GAP, _NAME = r"[^\w<\uff1c]*", rf"(?:{'|'.join(_TAGS)})\b"
# Anything like a closing tag or a whole opening one. Code such as `if x < answer:` is left as it is.
_OPENS_A_TAG = re.compile(
    rf"[<\uff1c](?=(?={_GAP}[/\uff0f]){_GAP}+{_NAME}|{_GAP}+{_NAME}[^<\uff1c\n]*[>\uff1e])", re.IGNORECASE
)


class Quoter:
    def __init__(self, include_reasoning: bool, room: int | None = None) -> None:
        """A text of more than `room` characters loses its middle."""
        self._include_reasoning, self._room = include_reasoning, room

    def conversation(self, opening: Sequence[Message]) -> str:
        return tagged("conversation", self._messages(opening))

    def answer(self, episode: Episode) -> str:
        """All that followed the opening."""
        if len(episode.replies) == 1:
            return self.text(self._content(episode.replies[0]))
        return self._messages(episode.replies)

    def text(self, text: str) -> str:
        return _OPENS_A_TAG.sub("&lt;", text if self._room is None else abridged(text, self._room))

    def _messages(self, messages: Sequence[Message]) -> str:
        return "\n".join(tagged(message["role"], self.text(self._content(message))) for message in messages)

    def _content(self, message: Message) -> str:
        is_private = message["role"] == "assistant" and not self._include_reasoning
        content = spoken(message["content"]) if is_private else message["content"]
        if calls := message.get("tool_calls"):  # a row's own history may hold them apart from the text
            return f"{content}\n{json.dumps(calls, default=str, ensure_ascii=False)}".lstrip()
        return content


def tagged(tag: str, content: str) -> str:
    return f"<{tag}>\n{content}\n</{tag}>"


def unused_word(words: Sequence[str], quoted: str) -> str:
    """The word that the judge is to put before its verdict.

    It is one that `quoted` does not hold, so a judge that repeats an answer cannot seem to give that answer's grade.
    """
    letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", quoted).casefold()))
    unforeseeable = words[0] + hashlib.sha256(quoted.encode(errors="replace")).hexdigest()[:6]
    return next((word for word in words if word.casefold() not in letters), unforeseeable)
