"""Reading the tool calls in a message, in the formats that the common chat templates teach."""

import ast
import json
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pawl.episode import spoken
from pawl.json_text import json_object, last_json_object

_OPENING = re.compile(r"<tool_call>|<\|(?:tool_call|tool_call_start|python_tag)\|>|\[TOOL_CALLS\]")
_CLOSING = re.compile(r"</tool_call>|<\|(?:/tool_call|tool_call_end)\|>")
_FENCE = re.compile(r"\A```\w*|```\Z")
_MAX_PYTHON = 20_000


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    is_untyped: bool = False
    """The format writes every value as text, so a list or an object is still JSON."""

    def typed(self, properties: dict[str, Any]) -> dict[str, Any]:
        """The arguments, read as the function's JSON Schema says."""
        arguments = dict(self.arguments)
        for name, value in self.arguments.items() if self.is_untyped else ():
            schema = properties.get(name, {})
            if all(option.get("type") != "string" for option in schema.get("anyOf", [schema])):
                arguments[name] = (json_object(f'{{"value": {value}}}') or {}).get("value", value)
        return arguments


@dataclass(frozen=True)
class BadCall:
    reason: str


def read_calls(message: str, names: Collection[str]) -> list[ToolCall | BadCall]:
    """Empty if the message is an answer. Without a tag such as `<tool_call>`, only a call of one of `names` counts."""
    text = spoken(message)
    if blocks := _OPENING.split(text)[1:]:
        return [call for block in blocks for call in _tagged(_CLOSING.split(block, 1)[0].strip(), names)]
    calls = _bare(_FENCE.sub("", text).strip())
    return list(calls) if any(call.name in names for call in calls) else []


def _tagged(block: str, names: Collection[str]) -> list[ToolCall] | list[BadCall]:
    if block in names:
        return [ToolCall(block, {})]
    calls = _bare(block) or _glm_call(block) or _from_objects([last_json_object(block)])
    return calls or [BadCall('a call is JSON with a "name" and "arguments"')]


def _bare(text: str) -> list[ToolCall]:
    return _json_calls(text) or _name_then_json(text) or _qwen_call(text) or _python_calls(text)


def _json_calls(text: str) -> list[ToolCall]:
    """One object, as in Hermes, Qwen3 and Llama 3, or a list of them, as in earlier Mistral models."""
    found = (json_object(f'{{"calls": {text}}}') or {}).get("calls")
    return _from_objects(found if isinstance(found, list) else [found])


def _from_objects(objects: list[Any]) -> list[ToolCall]:
    """Empty unless each is a call."""
    calls = []
    for found in objects:
        if not (isinstance(found, dict) and isinstance(found.get("name"), str)):
            return []
        arguments = found.get("arguments", found.get("parameters", {}))
        arguments = json_object(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            return []
        calls.append(ToolCall(found["name"], arguments))
    return calls


def _name_then_json(text: str) -> list[ToolCall]:
    """Later Mistral models."""
    found = re.fullmatch(r"([\w-]+)(?:\[ARGS\])?(\{.*)", text, re.DOTALL)
    arguments = json_object(found[2]) if found else None
    return [ToolCall(found[1], arguments)] if found and arguments is not None else []


def _qwen_call(text: str) -> list[ToolCall]:
    """`<function=f><parameter=a>1</parameter></function>`, as in Qwen3.5. One that was cut off is no call."""
    if not ((function := re.match(r"<function=([^>\n]+)>", text)) and "</function>" in text):
        return []
    parts = (part.partition("</parameter>")[0].partition(">") for part in text.split("<parameter=")[1:])
    arguments = {name.strip(): value.removeprefix("\n").removesuffix("\n") for name, _, value in parts}
    return [ToolCall(function[1].strip(), arguments, is_untyped=True)]


def _glm_call(text: str) -> list[ToolCall]:
    """`f<arg_key>a</arg_key><arg_value>1</arg_value>`."""
    name, *parts = text.split("<arg_key>")
    if not (parts and text.endswith("</arg_value>")):
        return []
    values = (part.partition("<arg_value>")[2].partition("</arg_value>")[0] for part in parts)
    keys = (part.partition("</arg_key>")[0].strip() for part in parts)
    return [ToolCall(name.strip(), dict(zip(keys, values, strict=True)), is_untyped=True)]


def _python_calls(text: str) -> list[ToolCall]:
    """`f(a=1)` or a list of such, as in Llama 4 and LFM2. It is parsed, and never run."""
    if len(text) > _MAX_PYTHON:
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval").body
        return [_python_call(node) for node in (tree.elts if isinstance(tree, ast.List) else [tree])]
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        return []


def _python_call(node: ast.expr) -> ToolCall:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)) or node.args:
        raise ValueError
    arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
    if (plain := json_object(json.dumps(arguments))) is None:  # such as infinity, or half of a character
        raise ValueError
    return ToolCall(node.func.id, plain)
