"""What a tokenizer and its chat template can do: their control tokens, and how tools reach the model."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pawl.envs.tools import read_calls
from pawl.errors import InputError
from pawl.model.grammar import CallForm
from pawl.text import CHANNEL_TAG, HARMONY_TOKENS, REASONING_TAG, as_text, spoken
from pawl.types import Message, Tokens, Tools

_CALL_TAG = re.compile(r"<\|?/?(tool_call(_start|_end)?|python_tag|arg_key|arg_value)\|?>|\[(TOOL_CALLS|ARGS)\]")
_RESULT_TAG = re.compile(r"</?tool_response>")
_ANSWER_TAG = re.compile(r"</?answer>")
_CUT = "\ufdd0"
_LONG_TEXT, _PIECE = 1_000_000, 200_000
"""In characters. A tokenizer takes some hundreds of bytes for each, so a long text goes in pieces."""


class Markup:
    """Keeps text that only spells a control token from becoming one.

    Content is disarmed before the chat template sees it: each spelling is cut with a Unicode noncharacter, which has no
    meaning in text and which templates pass through. The two sides of a cut are tokenized apart, so whatever is still
    whole is the template's own.
    """

    def __init__(self, tokenizer: Any, embeddings: int | None = None) -> None:
        """`embeddings` is how many tokens the model has one for."""
        self._tokenizer, added = tokenizer, tokenizer.added_tokens_decoder
        flagged = {*tokenizer.all_special_ids, *(token_id for token_id, token in added.items() if token.special)}
        spellings = {tokenizer.convert_ids_to_tokens(token_id): token_id for token_id in flagged}
        self.special = {
            text: token_id
            for text, token_id in spellings.items()
            if not (REASONING_TAG.fullmatch(text) or _ANSWER_TAG.fullmatch(text))
        }
        """The tokens that are flagged as special, by their spelling, less the tags that a prompt may ask for."""
        texts, template = {token.content for token in added.values()}, str(tokenizer.chat_template)
        kinds = (REASONING_TAG, _ANSWER_TAG, _CALL_TAG, _RESULT_TAG)
        tags = {text for text in texts if any(tag.fullmatch(text) for tag in kinds)}
        markers = {text for text in texts - tags if text.startswith(("<", "[")) and text in template}
        unembedded = {token.content for token_id, token in added.items() if embeddings and token_id >= embeddings}
        self.unembedded = _any_of(unembedded - self.special.keys())
        """Words that were added to the tokenizer and not to the model."""
        self.control = _any_of({*self.special, *markers, *unembedded})
        """What only the template may write. DeepSeek's role markers, for one, are not flagged as special."""
        self._tag = _any_of(tags)

    def framing(self, conversation: str) -> dict[str, int]:
        """The special tokens that frame a turn, given a conversation as the template writes it. By their spelling."""
        tokenizer = self._tokenizer
        found = {*self.control.findall(conversation), tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token}
        if "<|channel|>" in self.special:
            found -= set(HARMONY_TOKENS)
        return {
            text: token_id
            for text, token_id in self.special.items()
            if text in found and not (_CALL_TAG.fullmatch(text) or CHANNEL_TAG.fullmatch(text))
        }

    def disarmed(self, value: Any) -> Any:
        """Text, messages or tools. A prompt may use tags such as `<think>`, but a tool's result may not."""
        if isinstance(value, str):
            return self.control.sub(_cut, value)
        if isinstance(value, list | tuple):
            return [self.disarmed(item) for item in value]
        if not isinstance(value, dict):
            return value
        value = {self.disarmed(key): self.disarmed(item) for key, item in value.items()}
        if value.get("role") == "tool" and isinstance(value.get("content"), str):
            value["content"] = self._tag.sub(_cut, value["content"])
        return value

    def tokens(self, text: str) -> Tokens:
        """Of disarmed content, or of what a template made from it."""
        options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
        pieces = (piece for part in text.split(_CUT) for piece in _pieces(part))
        return tuple(token for piece in pieces for token in self._tokenizer.encode(piece, **options))


def _pieces(text: str) -> Iterator[str]:
    """Cut before a space if there is one near, where a token would end anyway."""
    start = 0
    while len(text) > _LONG_TEXT and len(text) - start > 2 * _PIECE:
        end = max(text.find(" ", start + _PIECE, start + _PIECE + 1000), start + _PIECE)
        yield text[start:end]
        start = end
    yield text[start:]


def _cut(found: re.Match[str]) -> str:
    return found[0][0] + _CUT + found[0][1:]


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")


_OFFER = """You can call these functions:
{functions}
To call one, write: <tool_call>{{"name": "NAME", "arguments": {{"ARGUMENT": VALUE}}}}</tool_call>"""

_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": ""}}, "required": ["word"]}
_TOOLS = [{"type": "function", "function": {"name": "the_tool", "description": "", "parameters": _PARAMETERS}}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "the_tool", "arguments": {"word": "pear"}}}
_QUESTION = {"role": "user", "content": "The question"}


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template can be left to do."""

    offers: bool = False
    """It describes the tools, and teaches a form of call that pawl can read."""
    shows_results: bool = False
    """It takes a `tool` message after a call that is text, as a sampled call is."""
    takes_system: bool = True
    writes_calls: bool = False
    """It writes out a message's `tool_calls`."""
    call_form: CallForm = field(default_factory=CallForm)
    """For a call that a grammar enforces: the template's own, if its arguments are JSON."""

    @classmethod
    def of(cls, render: Callable[[Sequence[Message], Tools, bool], str]) -> "ToolSupport":
        """Found by trial. `render` is told whether to add the generation prompt, and leaves out control tokens."""

        def tried(*messages: Message, asking: bool = True) -> str:
            try:
                return render(messages, _TOOLS, asking)
            except InputError:
                return ""

        prompt = tried(_QUESTION)
        whole = tried(_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, asking=False)
        takes_system = bool(tried({"role": "system", "content": "A rule"}, _QUESTION))
        plain = cls(takes_system=takes_system, writes_calls="pear" in whole)
        if "the_tool" not in prompt:
            return plain
        call = whole.removeprefix(prompt).rpartition(_QUESTION["content"])[2]
        called = [getattr(found, "name", None) for found in read_calls(call, ["the_tool"])]
        if "pear" in call and called != ["the_tool"]:
            return plain
        exchange = [{"role": "assistant", "content": "A call"}, {"role": "tool", "name": "the_tool", "content": "plum"}]
        shows_results = tried(_QUESTION, *exchange, *exchange).count("plum") == 2
        parts = re.fullmatch(r'(.*)the_tool(.*)\{"word": ?"pear"\}(.*)', spoken(call), re.DOTALL)
        is_usable = whole.startswith(prompt) and str(_CALL["id"]) not in call
        form = CallForm(*parts.groups()) if parts and is_usable else CallForm()
        return cls(offers=True, shows_results=shows_results, writes_calls=plain.writes_calls, call_form=form)

    def fitted(self, messages: Sequence[Message], tools: Tools) -> tuple[Sequence[Message], Tools]:
        """The messages and the tools to hand to the template."""
        is_own = self.offers or not tools
        if is_own and self.writes_calls and any(message.get("tool_calls") for message in messages):
            return messages, tools
        messages = [with_calls_as_text(message) for message in messages]
        if not self.shows_results:
            messages = _with_results_from_the_user(messages)
        return (messages, tools) if is_own else (self._with_offer(messages, tools), ())

    def _with_offer(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        offer = _OFFER.format(functions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{offer}"}, *rest]
        if self.takes_system:
            return [{"role": "system", "content": offer}, *messages]
        return [first | {"content": f"{offer}\n\n{first['content']}"}, *rest]


def with_calls_as_text(message: Message) -> Message:
    functions, form = [call.get("function", call) for call in message.get("tool_calls") or ()], CallForm()
    if not functions:
        return message
    calls = [
        f"{form.before}{one.get('name')}{form.between}{as_text(one.get('arguments', {}))}{form.after}"
        for one in functions
    ]
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_results_from_the_user(messages: Sequence[Message]) -> list[Message]:
    plain: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            # Roles may have to alternate.
            earlier = [plain.pop()["content"]] if plain and plain[-1]["role"] == "user" else []
            result = f"<tool_response>{message['content']}</tool_response>"
            message = {"role": "user", "content": "\n".join([*earlier, result])}
        plain.append(message)
    return plain
