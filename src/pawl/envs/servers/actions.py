"""From what the policy wrote to the actions that it asks for, and back from the results of tools."""

import json
from typing import Any

from pawl.endpoint import Unavailable
from pawl.envs.env import as_text
from pawl.envs.servers.session import Action, Rejected, Session
from pawl.envs.tool_calls import BadCall, read_calls
from pawl.envs.tools import MAX_CALLS
from pawl.episode import Message, Tools
from pawl.json_text import last_json_object
from pawl.reasoning import spoken


def json_action(message: Message) -> Action:
    """The last JSON object outside the reasoning. Raises Rejected."""
    if (action := last_json_object(spoken(message["content"]))) is None:
        raise Rejected("the answer holds no JSON object")
    return _whole(action)


def tool_actions(message: Message, tools: Tools) -> list[Action]:
    """Empty if the message is an answer. Raises Rejected."""
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    if len(calls := read_calls(message["content"], schemas)) > MAX_CALLS:
        raise Rejected(f"at most {MAX_CALLS} calls can be made at once")
    actions: list[Action] = []
    for call in calls:
        if isinstance(call, BadCall):
            raise Rejected(call.reason)
        arguments = call.typed(schemas.get(call.name, {}))
        actions.append(_whole({"type": "call_tool", "tool_name": call.name, "arguments": arguments}))
    return actions


async def list_tools(session: Session) -> Tools:
    """Empty unless the environment is tool-style."""
    try:
        listed = (await session.step({"type": "list_tools"})).observation["tools"]
        functions = [
            {"name": tool["name"], "description": tool["description"], "parameters": dict(tool["input_schema"])}
            for tool in listed
        ]
    except (Rejected, LookupError, TypeError, ValueError):
        return ()
    except Unavailable as failure:
        if failure.status is None:  # no answer is not the answer that there are none
            raise
        return ()
    return [{"type": "function", "function": function} for function in functions]


def tool_message(observation: Any) -> Message:
    match observation:
        case {"error": {"message": message}}:
            text = f"Error: {message}"
        case {"result": {"content": [*parts]}}:
            text = "\n".join(as_text(part.get("text", part) if isinstance(part, dict) else part) for part in parts)
        case {"result": result}:
            text = result
        case _:
            text = observation
    return {"role": "tool", "content": as_text(text)}


def _whole(action: Action) -> Action:
    """JSON can spell half of a character, on which a server crashes."""
    try:
        json.dumps(action, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise Rejected("the action holds half of a character") from None
    return action
