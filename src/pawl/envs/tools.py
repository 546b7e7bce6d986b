"""The policy calls the user's functions until it gives an answer. Whatever goes wrong in a call, it is told."""

import ast
import asyncio
import inspect
import json
import logging
import re
import warnings
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model

from pawl.config.envs import ToolsEnv
from pawl.errors import InputError, WarnOnce, did_you_mean
from pawl.text import as_text, json_object, last_json_object, spoken
from pawl.threads import on_calling_thread, on_daemon_thread
from pawl.types import Env, Message, Row, Step
from pawl.usercode import load_object, place_of, summary

log = logging.getLogger(__name__)


CALL_OPENING = re.compile(r"<tool_call>|<\|(?:tool_call|tool_call_start|python_tag)\|>|\[TOOL_CALLS\]")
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
    if blocks := CALL_OPENING.split(text)[1:]:
        return [call for block in blocks for call in _tagged(_CLOSING.split(block, 1)[0].strip(), names)]
    calls = _bare(_FENCE.sub("", text).strip())
    return list(calls) if any(call.name in names for call in calls) else []


def _typed(text: str, schema: dict[str, Any] | bool, definitions: dict[str, Any]) -> Any:
    """Templates print earlier calls as Python does, so models write `None` and `True` as well as JSON."""
    schema = schema if isinstance(schema, dict) else {}  # `true` is a schema too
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
    function = re.match(r"<function=([^>\n]+)>", text)
    if not (function and "</function>" in text):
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
    plain = json_object(json.dumps(arguments))
    if plain is None:  # such as infinity, or half of a character
        raise ValueError
    return ToolCall(node.func.id, plain)


MAX_CALLS = 16
"""In one turn."""


class Tool:
    """An argument called `row` is hidden from the policy, and gets the row's columns."""

    def __init__(self, use: str) -> None:
        self.name, self._function = use.rpartition(":")[2].rpartition(".")[2], load_object(use)
        try:
            parameters = inspect.signature(self._function, eval_str=True).parameters
            self._takes_row = "row" in parameters
            offered = [parameter for parameter in parameters.values() if parameter.name != "row"]
            # By alias, since a model cannot have a field called `json` or `schema`.
            fields: dict[str, Any] = {f"field_{index}": _field(parameter) for index, parameter in enumerate(offered)}
            self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            self._parameters = _without_titles(self._arguments.model_json_schema())
        except (TypeError, ValueError, NameError, PydanticUserError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise InputError(f'The tool "{self.name}" cannot be offered: {cause}.', use) from None

    @property
    def offer(self) -> dict[str, Any]:
        function = {"name": self.name, "description": inspect.getdoc(self._function) or ""}
        return {"type": "function", "function": function | {"parameters": self._parameters}}

    def bound(self, call: ToolCall, row: Row) -> partial[Any]:
        """Raises ValidationError, or whatever a validator in the user's type hints raises."""
        valid = self._arguments.model_validate(call.typed(self._parameters))
        named = {str(field.alias): getattr(valid, key) for key, field in self._arguments.model_fields.items()}
        return partial(self._function, **named, **({"row": deepcopy(dict(row.values))} if self._takes_row else {}))


class Toolbox:
    def __init__(self, settings: ToolsEnv) -> None:
        tools = [Tool(use) for use in settings.tools]
        self.tools, self._settings, self._warn_once = {tool.name: tool for tool in tools}, settings, WarnOnce(log)
        if len(self.tools) < len(tools):
            raise InputError("Two tools have the same name. Rename one.", "env.tools")

    async def result(self, call: ToolCall | BadCall, row: Row) -> str:
        text, most = await self._result(call, row), self._settings.max_result_characters
        return text if len(text) <= most else f"{text[:most]}\n[{len(text) - most:,} more characters are left out]"

    async def _result(self, call: ToolCall | BadCall, row: Row) -> str:
        if isinstance(call, BadCall):
            return f"Error: {call.reason}."
        if call.name not in self.tools:
            hint = did_you_mean(call.name[:100], self.tools)
            return f'Error: there is no tool "{call.name}".{hint} The tools are {", ".join(self.tools)}.'
        try:
            function = self.tools[call.name].bound(call, row)
        except ValidationError as failure:
            problems = (f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in failure.errors())
            return f"Error: {'; '.join(problems)}."
        except Exception as error:
            return self._raised(call.name, error)
        try:
            async with asyncio.timeout(self._settings.timeout):
                return await self._run(call.name, function)
        except TimeoutError:
            return f"Error: {call.name} took longer than {self._settings.timeout:g} s."

    async def _run(self, name: str, function: partial[Any]) -> str:
        def guarded() -> Any:
            try:
                return function()
            except (SystemExit, StopIteration) as error:  # neither can pass through a future
                return self._raised(name, error)

        try:
            result = await (on_daemon_thread if self._settings.timeout else on_calling_thread)(guarded)
            return as_text(await result if inspect.isawaitable(result) else result)
        except (Exception, SystemExit) as error:
            return self._raised(name, error)

    def _raised(self, name: str, error: BaseException) -> str:
        """It may be the tool's own bug, which only the policy would hear of, so the user is warned too."""
        place = place_of(error)
        place = f"{place}  " if place else ""
        self._warn_once('%stool "%s" raised %s. The policy is told.', place, name, summary(error), kind=name)
        return f"Error: {summary(error)}"


class ToolUse(Env):
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox

    async def reset(self, row: Row) -> tuple[Message, ...]:
        self._row = row
        return row.messages

    async def step(self, message: Message) -> Step:
        calls = read_calls(message["content"], self._toolbox.tools)
        if len(calls) > MAX_CALLS:
            calls = [BadCall(f"at most {MAX_CALLS} calls can be made at once")]
        results = [
            {"role": "tool", "content": as_text(await self._toolbox.result(call, self._row))}
            | ({"name": call.name} if isinstance(call, ToolCall) and call.name in self._toolbox.tools else {})
            for call in calls
        ]
        return Step(tuple(results), done=not calls)


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f'its argument "{parameter}" cannot be given by name')
    if parameter.annotation is parameter.empty:
        raise TypeError(f'its argument "{parameter.name}" has no type hint')
    default = ... if parameter.default is parameter.empty else parameter.default
    return parameter.annotation, Field(default, alias=parameter.name)


def _without_titles(schema: dict[str, Any]) -> dict[str, Any]:
    """They repeat the names, in tokens that every prompt would pay for."""
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)
    del schema["additionalProperties"]
    return schema
