"""Prompting a saved model as training did, from the templates in its `pawl.json`."""

import json
import logging
from collections.abc import Mapping
from functools import cache
from typing import Any

from pawl.config.load import CODE_IN_A_FILE
from pawl.data.prompts import Templates, Templating
from pawl.data.records import Record, find_column
from pawl.errors import InputError
from pawl.text import json_object
from pawl.types import Row

log = logging.getLogger(__name__)


class SavedPrompts:
    def __init__(self, note: Mapping[str, Any], task: str | None = None) -> None:
        """For a model that was trained on a server, `task` chooses the wording: by default, that of the first."""
        self._note, self._task = note, _task(note, task)
        self._templates = cache(self._compile)

    @property
    def columns(self) -> set[str]:
        """Every column that a prompt may be made from."""
        return self._templates(False).columns | {"prompt", "observation"}

    @property
    def variables(self) -> list[str]:
        """The columns that it needs."""
        templates = self._templates(False)
        return sorted(templates.variables | ({"prompt"} & templates.columns))

    def row(self, record: Record) -> Row:
        """A row that is only text fills the template's one variable."""
        values = record.values
        if list(values) == ["prompt"] and isinstance(values["prompt"], str) and self.variables != ["prompt"]:
            if len(self.variables) > 1:
                example = json.dumps(dict.fromkeys(self.variables, "..."))
                raise InputError(f"This model's prompt has several parts. Give them as JSON: '{example}'", record.place)
            values = dict.fromkeys(self.variables, values["prompt"])
        return self._templates("observation" in values).apply(values, record.place)

    def typed(self, prompt: str | Mapping[str, Any]) -> Row:
        """On a command line, a prompt of several parts is a JSON object."""
        if not isinstance(prompt, str):
            return self.row(Record(prompt, "PROMPT"))
        values = json_object(prompt) or {}
        is_whole = values and (
            (self._task and "observation" in values) or all(find_column(values, name) for name in self.variables)
        )
        return self.row(Record(values if is_whole else {"prompt": prompt}, "PROMPT"))

    def _compile(self, has_observation: bool) -> Templates:
        note, task = self._note, self._task
        prompt, system = note.get("prompt"), note.get("system")
        if task:
            if has_observation and (task["prompt"] is None or CODE_IN_A_FILE.fullmatch(task["prompt"])):
                fix = "Give the text that the model would be shown."
                raise InputError(f'The task "{task["name"]}" has no prompt template. {fix}')
            prompt = task["prompt"] if has_observation else None
            system = system if task["system"] is None else task["system"]
        prefill = bool(note.get("prefill"))
        return Templates(
            prompt, system, Templating(note.get("constants", {}), tools=note.get("tools", ()), prefill=prefill)
        )


def _task(note: Mapping[str, Any], name: str | None) -> Mapping[str, Any] | None:
    tasks = {task["name"]: task for task in note.get("tasks", ())}
    if name is not None and name not in tasks:
        fix = f"Choose from: {', '.join(tasks)}." if tasks else "It was not trained on a server, so remove --task."
        raise InputError(f'This model has no task "{name}". {fix}')
    if name is None and tasks:
        name, *others = tasks
        if others:
            log.info("The task is %s. For %s, add --task.", name, " or ".join(others))
    return tasks.get(name)
