"""Telling a message's reasoning from what it says, in the forms that the common models write."""

import re

TAG = re.compile(r"[<\[]/?(\w+:)?(think|thinking|thought|reasoning)[>\]]|<\|(START|END)_THINKING\|>", re.IGNORECASE)
CHANNEL_TAG = re.compile(r"<\|channel\|?>|<channel\|>")
"""Gemma 4 writes `<|channel>thought ... <channel|>`, and gpt-oss `<|channel|>analysis<|message|> ...`."""
HARMONY_TOKENS = ("<|channel|>", "<|constrain|>", "<|message|>", "<|start|>", "<|end|>")
"""Those that gpt-oss writes inside one turn."""

OPENING = re.compile(
    r"[<\[](?:\w+:)?(?:think|thinking|thought|reasoning)[>\]]|<\|START_THINKING\|>|<\|channel>"
    r"|<\|channel\|>(?:analysis<\|message\|>|\Z)",
    re.IGNORECASE,
)
_FINAL_CHANNEL = re.compile(r"<\|channel\|>\s*final\b[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>")


def closing(opening: str) -> str:
    """What ends the block that `opening` begins, so that the answer can follow."""
    if opening.startswith("<|channel|>"):
        return "<|end|><|start|>assistant<|channel|>final<|message|>"
    if opening == "<|channel>":
        return "<channel|>"
    return opening.replace("START", "END") if opening.startswith("<|") else f"{opening[0]}/{opening[1:]}"


def after_reasoning(message: str) -> str | None:
    """What follows the reasoning, or None if that never ends."""
    text, is_unclosed = _past_reasoning(message)
    return None if is_unclosed else text


def spoken(message: str) -> str:
    """What a message says to others: all but its reasoning."""
    return _past_reasoning(message)[0].strip()


def _past_reasoning(message: str) -> tuple[str, bool]:
    if "<|channel|>" in message:
        *earlier, last = _FINAL_CHANNEL.split(message)
        return (re.split(r"<\|(?:end|return|start|channel)\|>", last)[0], False) if earlier else ("", True)
    # Any other tag has to open the message, so that `[thought]` in the middle of an answer hides nothing.
    first = OPENING.match(message.lstrip())
    for opening in dict.fromkeys([first[0] if first else "<think>", "<think>", "<|channel>"]):
        message, unclosed, _ = message.rpartition(closing(opening))[2].partition(opening)
        if unclosed:
            return message, True
    return message, False
