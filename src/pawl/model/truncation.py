"""Shortening a prompt without breaking its template."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial

from pawl.episode import Message, Tools
from pawl.errors import InputError
from pawl.model.renderer import Renderer


def shortened(renderer: Renderer, messages: Sequence[Message], limit: int, tools: Tools = ()) -> list[Message]:
    """Cut from the left until the prompt fits: first whole early exchanges, then the start of the longest content.

    Only messages are cut, never the rendered prompt, so the role markers and the generation prompt survive.
    """
    encode = partial(renderer.encode, tools=tools)
    system = [message for message in messages[:1] if message["role"] == "system"]
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [len(system)]

    def exchanges(count: int) -> list[Message]:
        return [*system, *messages[starts[-count] :]]

    def endings(characters: int) -> list[Message]:
        return [message | {"content": (message["content"] or "")[-characters:]} for message in exchanges(1)]

    longest = max(len(message["content"] or "") for message in exchanges(1))
    for shorten, most in ((exchanges, len(starts)), (endings, longest)):
        if kept := bisect_right(range(1, most + 1), limit, key=lambda size: len(encode(shorten(size)))):
            return shorten(kept)
    needed = len(encode(endings(1)))
    raise InputError(f"The chat template alone takes {needed} tokens. Raise sampling.max_prompt_length above {limit}.")
