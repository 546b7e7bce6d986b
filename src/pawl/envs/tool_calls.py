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

_FENCE = re.compile(r"\A```\w*|```\Z")
_MAX_PYTHON = 20_000


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    is_untyped: bool = False
    """The format writes every value as text, so a list or an object is still JSON."""


@dataclass(frozen=True)
class BadCall:
    reason: str


def read_calls(message: str, names: Collection[str]) -> list[ToolCall | BadCall]:
    """Empty if the message is an answer. Without a `<tool_call>` tag, only a call of one of `names` counts as one."""
    text = spoken(message)
    if blocks := text.split("<tool_call>")[1:]:
        return [_tagged(block.rpartition("</tool_call>")[0] or block) for block in blocks]
    text = _FENCE.sub("", text).strip().removeprefix("<|python_tag|>").removeprefix("[TOOL_CALLS]").strip()
    calls = _json_calls(text) or _name_then_json(text) or _python_calls(text)
    return list(calls) if any(call.name in names for call in calls) else []


def _tagged(block: str) -> ToolCall | BadCall:
    """JSON as in Hermes and Qwen3, or Qwen3.5's tags."""
    if function := re.match(r"\s*<function=([^>\n]+)>", block):
        parts = (part.partition("</parameter>")[0].partition(">") for part in block.split("<parameter=")[1:])
        arguments = {name.strip(): value.removeprefix("\n").removesuffix("\n") for name, _, value in parts}
        return ToolCall(function[1].strip(), arguments, is_untyped=True)
    return _from_object(last_json_object(block)) or BadCall('a call is JSON with a "name" and "arguments"')


def _from_object(found: Any) -> ToolCall | None:
    if not (isinstance(found, dict) and isinstance(found.get("name"), str)):
        return None
    arguments = found.get("arguments", found.get("parameters", {}))
    arguments = json_object(arguments) if isinstance(arguments, str) else arguments
    return ToolCall(found["name"], arguments) if isinstance(arguments, dict) else None


def _json_calls(text: str) -> list[ToolCall]:
    """Llama 3's one object, or Mistral's list of them."""
    found = (json_object(f'{{"calls": {text}}}') or {}).get("calls")
    calls = [_from_object(item) for item in (found if isinstance(found, list) else [found])]
    return [call for call in calls if call] if all(calls) else []


def _name_then_json(text: str) -> list[ToolCall]:
    """Later Mistral models."""
    found = re.fullmatch(r"([\w-]+)(?:\[ARGS\])?(\{.*)", text, re.DOTALL)
    arguments = json_object(found[2]) if found else None
    return [ToolCall(found[1], arguments)] if found and arguments is not None else []


def _python_calls(text: str) -> list[ToolCall]:
    """`f(a=1)` or a list of such, as in Llama 4 and Gemma. It is parsed, and never run."""
    if len(text) > _MAX_PYTHON:
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval").body
        return [_python_call(node) for node in (tree.elts if isinstance(tree, ast.List) else [tree])]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return []


def _python_call(node: ast.expr) -> ToolCall:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)) or node.args:
        raise ValueError
    arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
    return ToolCall(node.func.id, json.loads(json.dumps(arguments, allow_nan=False)))
