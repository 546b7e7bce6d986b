"""Between a server and the policy: sessions, observations as prompts, and answers as actions."""

import json
import logging
import math
import re
from collections.abc import Collection, Mapping
from contextlib import AbstractAsyncContextManager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Protocol

from pawl.config.envs import Task
from pawl.data.prompts import RowTemplate
from pawl.endpoint import Unavailable
from pawl.envs.tools import MAX_CALLS, BadCall, read_calls
from pawl.errors import InputError, WarnOnce
from pawl.text import as_text, last_json_object, spoken
from pawl.types import Message, Row, Tools
from pawl.usercode import load_object, place_of, summary

log = logging.getLogger(__name__)


Action = Mapping[str, Any]


@dataclass(frozen=True)
class StepResult:
    observation: Any
    reward: float | None
    done: bool


class Rejected(Exception):
    """The server does not accept these arguments, or this action."""


class Session(Protocol):
    """One episode at a time. After a lost connection, `step` fails until the next `reset`."""

    async def reset(self, arguments: Mapping[str, Any], seed: int | None) -> StepResult: ...

    async def step(self, action: Action) -> StepResult: ...


class Server(Protocol):
    def session(self) -> AbstractAsyncContextManager[Session]:
        """Waits until the server has room."""

    async def example_action(self) -> Action:
        """For the probes, which run before there is a model. The server may well reject it."""

    async def close(self) -> None:
        """It can be used again, under another event loop."""


def as_reward(value: Any) -> float | None:
    """None for anything that is not a finite number."""
    try:
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
    except OverflowError:
        return None


_BOOKKEEPING = ("reward", "done", "seed", "episode_id", "session_id", "request_id", "timestamp")
_FUNCTION = re.compile(r"[^\n{]+\.py:[\w.]*")


class TaskTemplates:
    """One entry of `env.tasks`, with its templates compiled."""

    def __init__(self, task: Task, setting: str, system: str | None, constants: Mapping[str, Any]) -> None:
        """`system` is for a task that has none of its own."""
        self.name, self.weight, self.reset, self.setting = task.label, task.weight, task.reset, setting
        own = task.system is not None
        source = task.system if own else system
        self._system = RowTemplate(source or "", f"{setting}.system" if own else "data.system", constants)
        prompt = task.prompt or ""
        is_function = _FUNCTION.fullmatch(prompt)
        self._function = load_object(prompt) if is_function else None
        self._template = RowTemplate(prompt, f"{setting}.prompt", constants) if prompt and not is_function else None
        self._warn_once = WarnOnce(log)

    def opening(self, observation: Any, place: str) -> tuple[Message, ...]:
        """Raises InputError."""
        system = self._fill(self._system, observation, place)
        prompt = self._prompt(observation, place)
        if not prompt.strip():
            raise InputError(f"{self.setting}.prompt makes an empty prompt of this observation.", place)
        user = {"role": "user", "content": prompt}
        return ({"role": "system", "content": system}, user) if system.strip() else (user,)

    def later(self, observation: Any, place: str) -> Message:
        """What a step shows depends on the policy, so a template that cannot take it must not end the run."""
        try:
            return {"role": "user", "content": self._prompt(observation, place)}
        except InputError as error:
            self._warn_once("%s Such observations of later turns are shown as JSON.", error)
            return {"role": "user", "content": as_text(without(observation))}

    def _prompt(self, observation: Any, place: str) -> str:
        if self._template:
            return self._fill(self._template, observation, place)
        if self._function is None:
            return as_text(without(observation))
        try:
            prompt = self._function(deepcopy(observation))
        except Exception as error:
            raise InputError(f"{self.setting}.prompt raised {summary(error)} at {place_of(error)}.", place) from error
        if not isinstance(prompt, str):
            raise InputError(f"{self.setting}.prompt must return text, not {prompt!r:.60}.", place)
        return as_text(prompt)

    def _fill(self, template: RowTemplate, observation: Any, place: str) -> str:
        try:
            return as_text(template.render({**self.reset, "observation": observation}, place))
        except InputError as error:
            fields = f"has {', '.join(observation) or 'no fields'}" if isinstance(observation, dict) else "is no object"
            raise InputError(f"{error} The observation {fields}.") from None


@dataclass(frozen=True)
class ProbedTask:
    """A task, and what the probes found of it."""

    templates: TaskTemplates
    sends_seed: bool
    """False if the server refuses one."""
    is_seeded: bool
    """Whether a seed gives the same prompt each time."""
    volatile: Collection[str]
    """The fields of an observation that differ even so."""
    has_turns: bool
    """Whether an episode may go on after its first step."""
    pays: bool
    tools: Tools

    def row(self, observation: Any, seed: int | None) -> Row:
        """Its values leave out whatever would differ in another process, since a resumed run compares them."""
        templates = self.templates
        place = f"task {templates.name}" + ("" if seed is None else f", seed {seed}")
        stable = without(observation, self.volatile)
        values = {"task": templates.name, "seed": seed, **templates.reset, "observation": stable}
        return Row(
            values, place, templates.opening(observation, place), True, self.tools, task=templates.name, key=place
        )


def without(observation: Any, fields: Collection[str] = ()) -> Any:
    """The observation less those fields, and less the ones that are no part of a problem."""
    if not isinstance(observation, dict):
        return observation
    return {key: value for key, value in observation.items() if key not in _BOOKKEEPING and key not in fields}


def json_action(message: Message) -> Action:
    """The last JSON object outside the reasoning. Raises Rejected."""
    action = last_json_object(spoken(message["content"]))
    if action is None:
        raise Rejected("the answer holds no JSON object")
    return _whole(action)


def tool_actions(message: Message, tools: Tools) -> list[Action]:
    """Empty if the message is an answer. Raises Rejected."""
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    calls = read_calls(message["content"], schemas)
    if len(calls) > MAX_CALLS:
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
