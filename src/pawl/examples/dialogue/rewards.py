"""`messages` is the whole conversation as the policy saw it, so the counterpart is the user."""

import pawl


@pawl.reward(range=(0, 1))
def guest_said_it(messages: list[dict[str, str]], answer: str) -> float:
    """A little credit for a question that got the answer, even if it was then noted wrongly."""
    *_, reply, _note, _goodbye = messages
    return float(answer.lower() in reply["content"].lower())
