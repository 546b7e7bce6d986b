"""The policy calls the user's functions until it gives an answer. Whatever goes wrong in a call, it is told."""

import asyncio
import inspect
import logging
from copy import deepcopy
from functools import partial
from typing import Any

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model

from pawl.config.envs import ToolsEnv
from pawl.envs.env import Env, Step, as_text
from pawl.envs.tool_calls import BadCall, ToolCall, read_calls
from pawl.episode import Message, Row
from pawl.errors import InputError, did_you_mean
from pawl.threads import on_calling_thread, on_daemon_thread
from pawl.usercode import load_object, place_of, summary
from pawl.warn_once import WarnOnce

log = logging.getLogger(__name__)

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
        place = f"{place}  " if (place := place_of(error)) else ""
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
