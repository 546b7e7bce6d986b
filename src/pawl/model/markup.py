"""A tokenizer's special tokens, and how text that only spells one is kept from becoming it.

Content is disarmed before the chat template sees it: each spelling is broken up with a Unicode noncharacter, which
has no meaning in text and which templates pass through. Whatever is still whole afterwards is the template's own.
"""

import re
from collections.abc import Iterable
from typing import Any

from pawl.episode import REASONING_TAG, Tokens

_CALL_TAG = re.compile(r"<\|?/?(tool_call(_start|_end)?|python_tag|arg_key|arg_value)\|?>|\[(TOOL_CALLS|ARGS)\]")
_RESULT_TAG = re.compile(r"</?tool_response>")

_MARK = "\ufdd0"
"""Inside a control token's spelling."""
_CUT = "\ufdd1"
"""Where to tokenize the two sides apart. A token that is not flagged as special can be avoided in no other way."""


class Markup:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, added = tokenizer, tokenizer.added_tokens_decoder.items()
        special = set(tokenizer.all_special_ids) | {token_id for token_id, token in added if token.special}
        self._special = {tokenizer.convert_ids_to_tokens(token_id): token_id for token_id in special}
        self.controls = {
            text: token_id for text, token_id in self._special.items() if not REASONING_TAG.fullmatch(text)
        }
        """The tokens that only the template may write, by their spelling."""
        self.unspoken = {text: token_id for text, token_id in self.controls.items() if not _CALL_TAG.fullmatch(text)}
        """Those of them that are no part of a message, even if the policy samples them."""
        self.control, self._any_special = _any_of(self.controls), _any_of(self._special)
        kinds = (REASONING_TAG, _CALL_TAG, _RESULT_TAG)
        self._tag = _any_of(token.content for _, token in added if any(kind.fullmatch(token.content) for kind in kinds))

    def disarmed(self, value: Any) -> Any:
        """Text, messages or tools. A prompt may use tags such as `<think>`, but a tool's result may not."""
        if isinstance(value, str):
            return self.control.sub(lambda found: _MARK.join(found[0]), value)
        if isinstance(value, list | tuple):
            return [self.disarmed(item) for item in value]
        if not isinstance(value, dict):
            return value
        value = {key: self.disarmed(item) for key, item in value.items()}
        if value.get("role") == "tool" and isinstance(value.get("content"), str):
            value["content"] = self._tag.sub(lambda found: found[0][0] + _CUT + found[0][1:], value["content"])
        return value

    def tokens(self, text: str) -> Tokens:
        """Of what a template made from disarmed content."""
        ids: list[int] = []
        for part in text.split(_CUT):
            for piece in self._any_special.split(part) if _MARK in part else [part]:
                options = {"add_special_tokens": False, "split_special_tokens": _MARK in piece, "verbose": False}
                ids += self._tokenizer.encode(piece.replace(_MARK, ""), **options)
        return tuple(ids)


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")
