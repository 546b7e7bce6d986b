"""From sampled tokens to what a client is told: reasoning, text and tool calls, each as soon as it is certain."""

import random
import re
import string
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from pawl.envs import tools
from pawl.model.renderer import Renderer
from pawl.server.protocol import ChatBody, FunctionCall, SamplingBody, ToolCall
from pawl.text import CHANNEL_TAG, REASONING_OPENING, as_text, reasoning_closing, spoken
from pawl.types import SamplingParams, StopReason, Tokens

_UNFINISHED_TAG = re.compile(r"[<\[][\w|:/]{0,24}\Z")


@dataclass(frozen=True)
class Piece:
    """What an answer has gained since its last piece."""

    index: int
    prompt: Tokens
    text: str
    reasoning: str
    calls: Sequence[ToolCall]
    """They come whole, with the last piece."""
    tokens: Sequence[int]
    logprobs: Sequence[float]
    top_logprobs: Sequence[Mapping[int, float]]
    is_first: bool
    finish_reason: str | None


class Reader:
    """Keeps track of how much of one answer has been handed out."""

    def __init__(
        self, index: int, prompt: Tokens, params: SamplingParams, renderer: Renderer, body: SamplingBody, seed: int
    ) -> None:
        """`seed` is for the ids of calls, which some templates write into the next prompt."""
        self._index, self._prompt, self._stops, self._renderer = index, prompt, params.stop_strings, renderer
        self._body, self._seed = body, seed
        self._is_message = isinstance(body, ChatBody) and not body.continue_final_message
        self.tokens = self._characters = self._thought = 0

    def read(
        self,
        sampled: Sequence[int],
        logprobs: Sequence[float],
        top_logprobs: Sequence[Mapping[int, float]],
        reason: StopReason | None,
    ) -> Piece:
        """Given the whole answer so far, and why it ended if it has."""
        reasoning, text, calls = "", self._settled_text(sampled, reason), list[ToolCall]()
        if self._is_message:
            reasoning, text = _apart(text, is_whole=bool(reason))
        if isinstance(self._body, ChatBody) and (functions := self._body.functions):
            calls = self._calls(text, self._body) if reason else []
            text = _before_calls(text, functions) if calls or not reason else text
        piece = Piece(
            index=self._index,
            prompt=self._prompt,
            text=text[self._characters :],
            reasoning=reasoning[self._thought :],
            calls=calls,
            tokens=sampled[self.tokens :],
            logprobs=logprobs[self.tokens :],
            top_logprobs=top_logprobs[self.tokens :] or [{}] * (len(sampled) - self.tokens),
            is_first=not self.tokens,
            finish_reason=_finish_reason(reason, bool(calls)),
        )
        self.tokens = len(sampled)
        self._thought += len(piece.reasoning)
        self._characters += len(piece.text)
        return piece

    def _calls(self, text: str, body: ChatBody) -> list[ToolCall]:
        """None at all if one cannot be read. The client then gets the text."""
        functions, calls = body.functions, []
        choose = random.Random(self._seed).choices
        for call in tools.read_calls(text, functions):
            if isinstance(call, tools.BadCall):
                return []
            function = FunctionCall(name=call.name, arguments=as_text(call.typed(functions.get(call.name, {}))))
            identifier = "".join(choose(string.ascii_letters + string.digits, k=9))  # as Mistral's templates demand
            calls.append(ToolCall(id=identifier, function=function))
        return calls if body.parallel_tool_calls else calls[:1]

    def _settled_text(self, sampled: Sequence[int], reason: StopReason | None) -> str:
        """Less what may yet prove to be part of a character, or of a stop string."""
        text, stops = self._text(sampled), self._stops
        if reason is None:
            text = text.rstrip("\ufffd")
            return text[: max(0, len(text) + 1 - max(map(len, stops), default=1))]
        if reason != "stop_string":
            return text
        earlier = len(self._text(sampled[:-1]).rstrip("\ufffd"))
        found = [
            (at, at + len(stop)) for stop in stops if (at := text.find(stop, max(0, earlier + 1 - len(stop)))) >= 0
        ]
        return text[: min(found)[self._body.include_stop_str_in_output]] if found else text

    def _text(self, sampled: Sequence[int]) -> str:
        if self._is_message:
            return self._renderer.answer(self._prompt, tuple(sampled))
        return self._renderer.continuation(self._prompt, sampled)


def _finish_reason(reason: StopReason | None, has_calls: bool) -> str | None:
    if reason in (None, "length"):
        return reason
    return "tool_calls" if has_calls else "stop"


def _apart(message: str, is_whole: bool) -> tuple[str, str]:
    """The reasoning that opens it, and the rest. A tag later on is text, as in a JSON string."""
    start = message.lstrip()
    if not is_whole and (not start or _UNFINISHED_TAG.match(start)):
        return "", ""
    opening = REASONING_OPENING.match(start)
    if opening is None:
        return "", (spoken(message) if CHANNEL_TAG.match(start) else message)
    closing = reasoning_closing(opening[0])
    thought, is_closed, rest = start[opening.end() :].partition(closing)
    if not (is_closed or is_whole):
        return thought[: -len(closing)].strip(), ""
    return thought.strip(), rest.lstrip() if is_closed else spoken(message)


def _before_calls(text: str, names: Collection[str]) -> str:
    """The part that is no call, however the text goes on. A call without a tag is the whole of its message."""
    if tag := tools.CALL_OPENING.search(text):
        return text[: tag.start()].rstrip()
    start = text.lstrip()
    if start.startswith(("{", "[", "`", "<")) or any(name.startswith(start[: len(name)]) for name in names):
        return ""
    return _UNFINISHED_TAG.sub("", text).rstrip()
