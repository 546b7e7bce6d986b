"""`messages` is the whole conversation as the policy saw it, so the counterpart is the user."""

import pawl


@pawl.reward(range=(0, 1))
def word_was_said(messages: list[dict[str, str]], code_word: str) -> float:
    return float(any(code_word in message["content"].lower() for message in messages if message["role"] == "user"))
