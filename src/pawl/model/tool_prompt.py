"""Offering tools to a model whose chat template has no place for them."""

import json
from collections.abc import Sequence

from pawl.episode import Message, Tools

_OFFER = """You can call these functions:
{functions}
To call one, write: <tool_call>{{"name": "NAME", "arguments": {{"ARGUMENT": VALUE}}}}</tool_call>"""


def in_plain_messages(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """The tools go in the system message, and their results come from the user."""
    offer = _OFFER.format(functions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    own = [message["content"] for message in messages[:1] if message["role"] == "system"]
    plain = [{"role": "system", "content": "\n\n".join([*own, offer])}]
    for message in messages[len(own) :]:
        if message["role"] == "tool":
            earlier = [plain.pop()["content"]] if plain[-1]["role"] == "user" else []  # roles may have to alternate
            result = f"<tool_response>{message['content']}</tool_response>"
            message = {"role": "user", "content": "\n".join([*earlier, result])}
        plain.append(message)
    return plain
