"""A tokenizer's control tokens, and how text that only spells one is kept from becoming it.

Content is disarmed before the chat template sees it: each spelling is cut with a Unicode noncharacter, which has no
meaning in text and which templates pass through. The two sides of a cut are tokenized apart, so whatever is still
whole is the template's own.
"""

import re
from collections.abc import Iterable
from typing import Any

from pawl.episode import REASONING_TAG, Tokens

_CALL_TAG = re.compile(r"<\|?/?(tool_call(_start|_end)?|python_tag|arg_key|arg_value)\|?>|\[(TOOL_CALLS|ARGS)\]")
_RESULT_TAG = re.compile(r"</?tool_response>")
_CUT = "\ufdd0"


class Markup:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, added = tokenizer, tokenizer.added_tokens_decoder
        flagged = {*tokenizer.all_special_ids, *(token_id for token_id, token in added.items() if token.special)}
        spellings = {tokenizer.convert_ids_to_tokens(token_id): token_id for token_id in flagged}
        self.special = {text: token_id for text, token_id in spellings.items() if not REASONING_TAG.fullmatch(text)}
        """The tokens that are flagged as special, by their spelling, less the tags of reasoning."""
        self.unspoken = {text: token_id for text, token_id in self.special.items() if not _CALL_TAG.fullmatch(text)}
        """Those of them that are no part of a message, even if the policy samples them."""
        texts, template = {token.content for token in added.values()}, str(tokenizer.chat_template)
        tags = {text for text in texts if any(tag.fullmatch(text) for tag in (REASONING_TAG, _CALL_TAG, _RESULT_TAG))}
        markers = {text for text in texts - tags if text.startswith(("<", "[")) and text in template}
        self.control = _any_of({*self.special, *markers})
        """What only the template may write. DeepSeek's role markers, for one, are not flagged as special."""
        self._tag = _any_of(tags)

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
        return tuple(token for part in text.split(_CUT) for token in self._tokenizer.encode(part, **options))


def _cut(found: re.Match[str]) -> str:
    return found[0][0] + _CUT + found[0][1:]


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")
