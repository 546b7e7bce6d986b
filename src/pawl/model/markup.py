"""A tokenizer's control tokens, and how text that only spells one is kept from becoming it.

Content is disarmed before the chat template sees it: each spelling is cut with a Unicode noncharacter, which has no
meaning in text and which templates pass through. The two sides of a cut are tokenized apart, so whatever is still
whole is the template's own.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from pawl import reasoning
from pawl.episode import Tokens

_CALL_TAG = re.compile(r"<\|?/?(tool_call(_start|_end)?|python_tag|arg_key|arg_value)\|?>|\[(TOOL_CALLS|ARGS)\]")
_RESULT_TAG = re.compile(r"</?tool_response>")
_ANSWER_TAG = re.compile(r"</?answer>")
_CUT = "\ufdd0"
_LONG_TEXT, _PIECE = 1_000_000, 200_000
"""In characters. A tokenizer takes some hundreds of bytes for each, so a long text goes in pieces."""


class Markup:
    def __init__(self, tokenizer: Any, embeddings: int | None = None) -> None:
        """`embeddings` is how many tokens the model has one for."""
        self._tokenizer, added = tokenizer, tokenizer.added_tokens_decoder
        flagged = {*tokenizer.all_special_ids, *(token_id for token_id, token in added.items() if token.special)}
        spellings = {tokenizer.convert_ids_to_tokens(token_id): token_id for token_id in flagged}
        self.special = {
            text: token_id
            for text, token_id in spellings.items()
            if not (reasoning.TAG.fullmatch(text) or _ANSWER_TAG.fullmatch(text))
        }
        """The tokens that are flagged as special, by their spelling, less the tags that a prompt may ask for."""
        texts, template = {token.content for token in added.values()}, str(tokenizer.chat_template)
        kinds = (reasoning.TAG, _ANSWER_TAG, _CALL_TAG, _RESULT_TAG)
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
            found -= set(reasoning.HARMONY_TOKENS)
        return {
            text: token_id
            for text, token_id in self.special.items()
            if text in found and not (_CALL_TAG.fullmatch(text) or reasoning.CHANNEL_TAG.fullmatch(text))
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
