"""The one place where messages become tokens, and sampled tokens become text."""

import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from pawl.config.settings import ModelConfig
from pawl.episode import Message, Tokens, Tools, Turn
from pawl.errors import InputError
from pawl.files import read_text
from pawl.model.tool_prompt import in_plain_messages

_REASONING_TAG = re.compile(r"[<\[]/?(\w+:)?(think|thinking|thought|reasoning)[>\]]", re.IGNORECASE)
_MARK = "\ufdd0"  # a Unicode noncharacter: it has no meaning in text, and templates pass it through


class Renderer:
    def __init__(self, tokenizer: Any, settings: ModelConfig, eos_ids: Collection[int] = ()) -> None:
        self.tokenizer = tokenizer
        self._raw = settings.chat_template == "none"
        if settings.chat_template not in ("auto", "none"):
            tokenizer.chat_template = read_text(Path(settings.chat_template))
        self.has_template = bool(tokenizer.chat_template) and not self._raw
        self._template_options = settings.chat_template_kwargs

        added = tokenizer.added_tokens_decoder.items()
        special = set(tokenizer.all_special_ids) | {token_id for token_id, token in added if token.special}
        spellings = {tokenizer.convert_ids_to_tokens(token_id): token_id for token_id in special}
        self._controls = {text: token_id for text, token_id in spellings.items() if not _REASONING_TAG.fullmatch(text)}
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

        self.stop_ids = frozenset(i for i in (*eos_ids, tokenizer.eos_token_id, self._end_of_turn()) if i is not None)
        """Every token that ends a turn."""
        self._unspoken = self.stop_ids | set(self._controls.values())

    def text(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """The prompt that asks for the next assistant turn."""
        if tools and self._knows_tools:
            return self._apply_template(messages, add_generation_prompt=True, tools=list(tools))
        if tools:
            messages = in_plain_messages(messages, tools)
        if self.has_template:
            return self._apply_template(messages, add_generation_prompt=True)
        if [message["role"] for message in messages] in (["user"], ["system", "user"]):
            return "\n\n".join(message["content"] for message in messages)
        lines = [f"{message['role'].capitalize()}: {message['content']}" for message in messages]
        return "\n\n".join([*lines, "Assistant:"])

    def encode(self, messages: Sequence[Message], tools: Tools = ()) -> Tokens:
        """`text` as tokens. Content that spells a control token stays text, unless the user formats raw prompts."""
        text = self.text(messages, tools) if self._raw else self.text(*self._disarm([list(messages), list(tools)]))
        ids: list[int] = []
        if _MARK not in text:
            ids = self._tokenize(text)
        else:
            for piece in self._control.split(text):
                is_control = piece in self._controls
                ids += [self._controls[piece]] if is_control else self._tokenize(piece.replace(_MARK, ""), literal=True)
        bos = self.tokenizer.bos_token_id
        if not self.has_template and ids[:1] != [bos] and self.tokenizer.encode("a")[:1] == [bos]:
            ids.insert(0, bos)  # a template writes its own
        return tuple(ids)

    def continued(self, last: Turn, messages: Sequence[Message], tools: Tools = ()) -> Tokens:
        """The prompt for the turn after `last`.

        Where the template keeps the history as it was, so do the ids, even if the policy spelt its words in tokens
        that the tokenizer would not choose. The history is then computed once, in sampling and in training.
        """
        fresh = self.encode(messages, tools)
        history = last.prompt_ids + tuple(token for token in last.sampled_ids if token not in self._unspoken)
        if fresh[: len(history)] == history:
            return fresh
        text = self._spell(history)
        near = bisect_left(range(len(fresh)), len(text), key=lambda count: len(self._spell(fresh[:count])))
        ends = range(near, min(near + 4, len(fresh)))  # the bytes of one character all have its length
        end = next((end for end in ends if self._spell(fresh[:end]) == text), None)
        return fresh if end is None else history + fresh[end:]

    def decode(self, ids: Sequence[int]) -> str:
        spoken = [token for token in ids if token not in self._unspoken]
        return self.tokenizer.decode(spoken, clean_up_tokenization_spaces=False)

    def answer(self, prompt_ids: Tokens, sampled_ids: Tokens) -> str:
        """The whole assistant turn: with the opening `<think>`, if the template wrote that for the model."""
        tail = self.tokenizer.decode(prompt_ids[-8:]) if self.has_template else ""
        last = next(reversed(list(_REASONING_TAG.finditer(tail))), None)
        prefilled = last is not None and "/" not in last[0] and not tail[last.end() :].strip()
        return (tail[last.start() :] if last and prefilled else "") + self.decode(sampled_ids)

    def markers_in(self, messages: Sequence[Message]) -> list[str]:
        """The control tokens that the content spells out, a sign that it was rendered once already."""
        found = [marker for message in messages for marker in self._control.findall(str(message["content"]))]
        return [] if self._raw else list(dict.fromkeys(found))

    @cached_property
    def _knows_tools(self) -> bool:
        hello = [{"role": "user", "content": "Hello"}]
        tool = {"name": "the_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        offer = [{"type": "function", "function": tool}]
        return self.has_template and "the_tool" in self._apply_template(hello, add_generation_prompt=True, tools=offer)

    def _spell(self, ids: Tokens) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _tokenize(self, text: str, literal: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=literal, verbose=False)

    def _disarm(self, value: Any) -> Any:
        """Break up each spelling of a control token, so that it can be told from those that the template writes."""
        if isinstance(value, str):
            return self._control.sub(lambda found: _MARK.join(found[0]), value)
        if isinstance(value, dict):
            return {key: self._disarm(item) for key, item in value.items()}
        return [self._disarm(item) for item in value] if isinstance(value, list) else value

    def _end_of_turn(self) -> int | None:
        """The control token that the template writes straight after an assistant's words."""
        if not self.has_template:
            return None
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
        after = self._apply_template(exchange, add_generation_prompt=False).partition(_MARK)[2]
        found = self._control.match(after.lstrip())
        return self._controls[found[0]] if found else None

    def _apply_template(self, messages: Sequence[Message], **request: Any) -> str:
        options = {"tokenize": False} | request | self._template_options
        try:
            return self.tokenizer.apply_chat_template(list(messages), **options)
        except (TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            cause = f"The chat template refuses these messages ({roles}): {error}."
            raise InputError(f"{cause} Change the messages, or model.chat_template.") from error
