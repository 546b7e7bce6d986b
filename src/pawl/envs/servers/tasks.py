"""From what a server shows to what the policy reads."""

import logging
import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from pawl.config.envs import Task
from pawl.data.prompts import RowTemplate
from pawl.envs.env import as_text
from pawl.episode import Message, Row, Tools
from pawl.errors import InputError
from pawl.usercode import load_object, place_of, summary
from pawl.warn_once import WarnOnce

log = logging.getLogger(__name__)

_BOOKKEEPING = ("reward", "done", "seed", "episode_id", "session_id", "request_id", "timestamp")
_FUNCTION = re.compile(r"[^\n{]+\.py:[\w.]*")


class Wording:
    """One entry of `env.tasks`, with its templates compiled."""

    def __init__(self, task: Task, setting: str, system: str | None, constants: Mapping[str, Any]) -> None:
        """`system` is for a task that has none of its own."""
        self.name, self.weight, self.reset, self.setting = task.label, task.weight, task.reset, setting
        own = task.system is not None
        source = task.system if own else system
        self._system = RowTemplate(source or "", f"{setting}.system" if own else "data.system", constants)
        is_function = _FUNCTION.fullmatch(prompt := task.prompt or "")
        self._function = load_object(prompt) if is_function else None
        self._template = RowTemplate(prompt, f"{setting}.prompt", constants) if prompt and not is_function else None
        self._warn_once = WarnOnce(log)

    def opening(self, observation: Any, place: str) -> tuple[Message, ...]:
        """Raises InputError."""
        system = self._fill(self._system, observation, place)
        if not (prompt := self._prompt(observation, place)).strip():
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

    wording: Wording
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
        wording = self.wording
        place = f"task {wording.name}" + ("" if seed is None else f", seed {seed}")
        stable = without(observation, self.volatile)
        values = {"task": wording.name, "seed": seed, **wording.reset, "observation": stable}
        return Row(values, place, wording.opening(observation, place), True, self.tools, task=wording.name)


def without(observation: Any, fields: Collection[str] = ()) -> Any:
    """The observation less those fields, and less the ones that are no part of a problem."""
    if not isinstance(observation, dict):
        return observation
    return {key: value for key, value in observation.items() if key not in _BOOKKEEPING and key not in fields}
