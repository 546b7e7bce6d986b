"""How tools reach a model: through its chat template as far as that works, and in plain messages for the rest."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pawl.envs.tool_calls import read_calls
from pawl.episode import Message, Tools
from pawl.errors import InputError

_OFFER = """You can call these functions:
{functions}
To call one, write: <tool_call>{{"name": "NAME", "arguments": {{"ARGUMENT": VALUE}}}}</tool_call>"""

_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": ""}}, "required": ["word"]}
_TOOLS = [{"type": "function", "function": {"name": "the_tool", "description": "", "parameters": _PARAMETERS}}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "the_tool", "arguments": {"word": "pear"}}}
_QUESTION = {"role": "user", "content": "The question"}


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template can be left to do."""

    offers: bool = False
    """It describes the tools, and teaches a form of call that pawl can read."""
    shows_results: bool = False
    """It takes a `tool` message after a call that is text, as a sampled call is."""
    takes_system: bool = True

    @classmethod
    def of(cls, render: Callable[[Sequence[Message], Tools, bool], str]) -> "ToolSupport":
        """Found by trial. `render` is told whether to add the generation prompt, and leaves out control tokens."""

        def tried(*messages: Message, asking: bool = True) -> str:
            try:
                return render(messages, _TOOLS, asking)
            except InputError:
                return ""

        plain = cls(takes_system=bool(tried({"role": "system", "content": "A rule"}, _QUESTION)))
        if "the_tool" not in (prompt := tried(_QUESTION)):
            return plain
        whole = tried(_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, asking=False)
        call = whole.removeprefix(prompt).rpartition(_QUESTION["content"])[2]
        called = [getattr(found, "name", None) for found in read_calls(call, ["the_tool"])]
        if "pear" in call and called != ["the_tool"]:
            return plain
        exchange = [{"role": "assistant", "content": "A call"}, {"role": "tool", "name": "the_tool", "content": "plum"}]
        return cls(offers=True, shows_results=tried(_QUESTION, *exchange, *exchange).count("plum") == 2)

    def fitted(self, messages: Sequence[Message], tools: Tools) -> tuple[Sequence[Message], Tools]:
        """The messages and the tools to hand to the template."""
        if self.offers and any(message.get("tool_calls") for message in messages):
            return messages, tools  # written out by the user, as the template wants them
        if not self.shows_results:
            messages = _with_results_from_the_user(messages)
        return (messages, tools) if self.offers else (self._with_offer(messages, tools), ())

    def _with_offer(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        offer = _OFFER.format(functions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{offer}"}, *rest]
        if self.takes_system:
            return [{"role": "system", "content": offer}, *messages]
        return [first | {"content": f"{offer}\n\n{first['content']}"}, *rest]


def _with_results_from_the_user(messages: Sequence[Message]) -> list[Message]:
    plain: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            # Roles may have to alternate.
            earlier = [plain.pop()["content"]] if plain and plain[-1]["role"] == "user" else []
            result = f"<tool_response>{message['content']}</tool_response>"
            message = {"role": "user", "content": "\n".join([*earlier, result])}
        plain.append(message)
    return plain
