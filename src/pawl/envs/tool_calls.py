"""Reading the tool calls in a message, in the formats that the common chat templates teach."""

import ast
import json
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pawl.json_text import json_object, last_json_object
from pawl.reasoning import spoken

_OPENING = re.compile(r"<tool_call>|<\|(?:tool_call|tool_call_start|python_tag)\|>|\[TOOL_CALLS\]")
_CLOSING = re.compile(r"</tool_call>|<\|(?:/tool_call|tool_call_end)\|>")
_CALL_OR_REASONING = re.compile(
    r"(?P<call><tool_call>.*?(?:</tool_call>|\Z))|<((?:\w+:)?(?:think|thinking|thought|reasoning))>.*?(?:</\2>|\Z)",
    re.DOTALL | re.IGNORECASE,
)
"""A block of reasoning in the middle of a message is reasoning too, unless it is part of a call's arguments."""
_FENCE = re.compile(r"\A```\w*|```\Z")
_STRING_OR_SEMICOLON = re.compile(r'("(?:[^"\\]|\\.?)*+"?)|;')
_MAX_PYTHON = 20_000


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    is_untyped: bool = False
    """The format writes every value as text, so a list or an object is still JSON."""

    def typed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """The arguments, read as the function's JSON Schema says."""
        if not self.is_untyped:
            return dict(self.arguments)
        properties, definitions = parameters.get("properties", {}), parameters.get("$defs", {})
        return {name: _typed(text, properties.get(name, {}), definitions) for name, text in self.arguments.items()}


@dataclass(frozen=True)
class BadCall:
    reason: str


def read_calls(message: str, names: Collection[str]) -> list[ToolCall | BadCall]:
    """Empty if the message is an answer. Without a tag such as `<tool_call>`, only a call of one of `names` counts."""
    text = _CALL_OR_REASONING.sub(lambda found: found["call"] or "", spoken(message))
    if blocks := _OPENING.split(text)[1:]:
        return [call for block in blocks for call in _tagged(_CLOSING.split(block, 1)[0].strip(), names)]
    calls = _bare(_FENCE.sub("", text).strip())
    return list(calls) if any(call.name in names for call in calls) else []


def _typed(text: str, schema: dict[str, Any], definitions: dict[str, Any]) -> Any:
    """Templates print earlier calls as Python does, so models write `None` and `True` as well as JSON."""
    options = [
        definitions.get(option.get("$ref", "").rpartition("/")[2], option) for option in schema.get("anyOf", [schema])
    ]
    if any(text in option.get("enum", [option.get("const")]) for option in options):
        return text
    kinds = [option.get("type") for option in options]
    types, word = [one for kind in kinds for one in (kind if isinstance(kind, list) else [kind])], text.strip().lower()
    if word in ("null", "none") and ("null" in types or "string" not in types):
        return None
    if word in ("true", "false") and ("boolean" in types or "string" not in types):
        return word == "true"
    if "string" in types:
        return text
    if found := json_object(f'{{"value": {text}}}'):
        return found["value"]
    calls = _python_calls(f"f(value={text})")
    return calls[0].arguments["value"] if calls else text


def _tagged(block: str, names: Collection[str]) -> list[ToolCall] | list[BadCall]:
    if block in names:
        return [ToolCall(block, {})]
    calls = _bare(block) or _glm_call(block) or _from_objects([last_json_object(block)])
    return calls or [BadCall('a call is JSON with a "name" and "arguments"')]


def _bare(text: str) -> list[ToolCall]:
    return _json_calls(text) or _name_then_json(text) or _qwen_call(text) or _python_calls(text)


def _json_calls(text: str) -> list[ToolCall]:
    """One object, as in Hermes and Qwen3; several with `;` between, as in Llama 3; or a list, as in early Mistral."""
    listed = _STRING_OR_SEMICOLON.sub(lambda found: found[1] or ",", text.rstrip("; \n"))
    found = (json_object(f'{{"calls": [{listed}]}}') or {}).get("calls", [])
    return _from_objects(found[0] if len(found) == 1 and isinstance(found[0], list) else found)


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
    """`f(a=1)`, or several in a list or with `;` between, as in Llama 4 and LFM2. It is parsed, and never run."""
    if len(text) > _MAX_PYTHON:
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(text).body
        trees = [statement.value for statement in statements if isinstance(statement, ast.Expr)]
        nodes = [node for tree in trees for node in (tree.elts if isinstance(tree, ast.List) else [tree])]
        return list(map(_python_call, nodes)) if len(trees) == len(statements) else []
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        return []


def _python_call(node: ast.expr) -> ToolCall:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)) or node.args:
        raise ValueError
    arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
    if (plain := json_object(json.dumps(arguments))) is None:  # such as infinity, or half of a character
        raise ValueError
    return ToolCall(node.func.id, plain)
