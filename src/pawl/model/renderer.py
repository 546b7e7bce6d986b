"""The one place where messages become tokens, and sampled tokens become text."""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from pawl.config.settings import ModelConfig
from pawl.episode import REASONING_TAG, Message, Tokens, Tools, Turn
from pawl.errors import InputError
from pawl.files import read_text
from pawl.model.markup import Markup
from pawl.model.tool_prompt import ToolSupport


class Renderer:
    def __init__(self, tokenizer: Any, settings: ModelConfig, eos_ids: Collection[int] = ()) -> None:
        self._raw = settings.chat_template == "none"
        if settings.chat_template not in ("auto", "none"):
            tokenizer.chat_template = read_text(Path(settings.chat_template))
        self.tokenizer, self._markup = tokenizer, Markup(tokenizer)
        self.has_template = bool(tokenizer.chat_template) and not self._raw
        self._template_options = settings.chat_template_kwargs
        self.stop_ids = frozenset(i for i in (*eos_ids, tokenizer.eos_token_id, self._end_of_turn()) if i is not None)
        """Every token that ends a turn."""
        self._unspoken = self.stop_ids | set(self._markup.unspoken.values())

    def text(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """The prompt that asks for the next assistant turn."""
        if tools:
            messages, tools = self._tool_support.fitted(messages, tools)
        if self.has_template:
            return self._apply_template(messages, tools)
        if [message["role"] for message in messages] in (["user"], ["system", "user"]):
            return "\n\n".join(message["content"] for message in messages)
        # A sampled turn brings its own space.
        lines = [f"{message['role'].capitalize()}: {message['content'].removeprefix(' ')}" for message in messages]
        return "\n\n".join([*lines, "Assistant:"])

    def encode(self, messages: Sequence[Message], tools: Tools = ()) -> Tokens:
        """`text` as tokens. Content that spells a control token stays text, unless the user formats raw prompts."""
        ids, bos = self._markup.tokens(self._disarmed_text(messages, tools)), self.tokenizer.bos_token_id
        if not self.has_template and ids[:1] != (bos,) and self.tokenizer.encode("a")[:1] == [bos]:
            return (bos, *ids)  # a template writes its own
        return ids

    def continued(self, last: Turn, messages: Sequence[Message], tools: Tools = ()) -> Tokens:
        """The prompt for the turn after `last`. `messages` is the whole conversation, what `last` said included.

        Where the template keeps the history as it was, so do the ids, even if the policy spelt its words in tokens
        that the tokenizer would not choose. The history is then computed once, in sampling and in training.
        """
        said = ("assistant", self.answer(last.prompt_ids, last.sampled_ids))
        index = max(i for i, message in enumerate(messages) if (message["role"], message["content"]) == said)
        if not self._takes_silence:
            messages = [m | {"content": m["content"] or "..."} if m["role"] == "assistant" else m for m in messages]
        before, now = self._disarmed_text(messages[:index], tools), self._disarmed_text(messages, tools)
        sampled = last.sampled_ids[:-1] if last.sampled_ids[-1] in self.stop_ids else last.sampled_ids
        for kept in (sampled, ()):  # a template may change only the last turn, as by trimming it
            if now.startswith(known := before + self._markup.disarmed(self.decode(kept))):
                return last.prompt_ids + kept + self._markup.tokens(now[len(known) :])
        return self.encode(messages, tools)

    def encode_content(self, content: str) -> Tokens:
        """Without the template. What spells a control token stays text."""
        return self._markup.tokens(self._markup.disarmed(content))

    def decode(self, ids: Sequence[int]) -> str:
        spoken = [token for token in ids if token not in self._unspoken]
        return self.tokenizer.decode(spoken, clean_up_tokenization_spaces=False)

    def answer(self, prompt_ids: Tokens, sampled_ids: Tokens) -> str:
        """The whole assistant turn: with the opening `<think>`, if the template wrote that for the model."""
        tail = self.tokenizer.decode(prompt_ids[-8:]) if self.has_template else ""
        last = next(reversed(list(REASONING_TAG.finditer(tail))), None)
        prefilled = last is not None and "/" not in last[0] and not tail[last.end() :].strip()
        return (tail[last.start() :] if last and prefilled else "") + self.decode(sampled_ids)

    def markers_in(self, messages: Sequence[Message]) -> list[str]:
        """The control tokens that the content spells out, a sign that it was rendered once already."""
        found = [marker for message in messages for marker in self._markup.control.findall(str(message["content"]))]
        return [] if self._raw else list(dict.fromkeys(found))

    def _disarmed_text(self, messages: Sequence[Message], tools: Tools) -> str:
        """Of a raw prompt, only what comes before the first answer is the user's own."""
        roles = [message["role"] for message in messages]
        trusted = [*roles, "assistant"].index("assistant") if self._raw else 0
        return self.text(
            [*messages[:trusted], *self._markup.disarmed(messages[trusted:])], self._markup.disarmed(tools)
        )

    @cached_property
    def _tool_support(self) -> ToolSupport:
        def render(messages: Sequence[Message], tools: Tools, asking: bool) -> str:
            pieces = self._markup.control.split(self._apply_template(messages, tools, asking))
            return "".join(piece for piece in pieces if piece not in self._markup.unspoken)

        return ToolSupport.of(render) if self.has_template else ToolSupport()

    @cached_property
    def _takes_silence(self) -> bool:
        """Mistral's templates refuse an empty turn, which a policy can sample at any time."""
        hello = {"role": "user", "content": "Hello"}
        try:
            self.text([hello, {"role": "assistant", "content": ""}, hello])
        except InputError:
            return False
        return True

    def _end_of_turn(self) -> int | None:
        """The control token that the template writes straight after an assistant's words."""
        if not self.has_template:
            return None
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Farewell"}]
        after = self._apply_template(exchange, asking=False).partition("Farewell")[2]
        found = self._markup.control.match(after.lstrip())
        return self._markup.special.get(found[0]) if found else None

    def _apply_template(self, messages: Sequence[Message], tools: Tools = (), asking: bool = True) -> str:
        request = {"tokenize": False, "add_generation_prompt": asking} | ({"tools": list(tools)} if tools else {})
        try:
            return self.tokenizer.apply_chat_template(list(messages), **request | self._template_options)
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages)
            cause = f"The chat template refuses these messages ({roles}): {error}."
            raise InputError(f"{cause} Change the messages, or model.chat_template.") from error
