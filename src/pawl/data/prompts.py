"""From a row's columns to its prompt."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, UndefinedError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pawl.data.keys import loose_key
from pawl.data.messages import as_prompt, require_short
from pawl.data.records import find_column, has_column, missing_column
from pawl.episode import Message, Row, Tools
from pawl.errors import InputError
from pawl.json_text import HALF_A_CHARACTER

PROMPT_COLUMNS = ("prompt", "messages", "conversations")
"""Without a template, the first of these that a row has is its prompt."""
_SYSTEM_COLUMNS = ("system", "system_prompt")


def _printable(value: Any) -> Any:
    if value is None:
        raise ValueError("a value that it prints is null")
    return value


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own is for HTML: it writes `'`, `&` and `é` as escapes, and sorts the keys."""
    if isinstance(value, StrictUndefined):
        str(value)  # which raises, and names it
    return json.dumps(value, indent=indent, ensure_ascii=False)


class _Jinja(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """In `order.items`, a key of that name comes before the mapping's method."""
        return obj[attribute] if isinstance(obj, Mapping) and attribute in obj else super().getattr(obj, attribute)


_JINJA = _Jinja(undefined=StrictUndefined, keep_trailing_newline=True, finalize=_printable)
_JINJA.globals.clear()  # so that `range` or `dict` can be a column
_JINJA.filters["tojson"] = _to_json
_SINGLE_BRACED = re.compile(r"(\\[A-Za-z]+)?\{\s*(\w[\w .-]*?)(?:![rs])?\s*\}")


class RowTemplate:
    """One Jinja template over a row. The row's own text is printed, never evaluated."""

    def __init__(self, source: str, setting: str, constants: Mapping[str, Any] = {}) -> None:
        """`constants` are there for every row, unless it has a column of the same name."""
        self._setting, self._constants = setting, constants
        try:
            self._template = _JINJA.from_string(source)
            self.variables = meta.find_undeclared_variables(_JINJA.parse(source))
        except TemplateSyntaxError as error:
            raise InputError(
                f"{setting} is not a valid template, on its line {error.lineno}: {error.message}"
            ) from None
        self._single_braced = _single_braced(source)

    def render(self, values: Mapping[str, Any], place: str) -> str:
        for name in self._single_braced:
            if has_column(values, name) or name in self._constants:
                fix = f"To insert the column, write {{{{ {name.replace(' ', '_')} }}}}."
                as_text = "To keep it as it is, put it between {% raw %} and {% endraw %}."
                raise InputError(f"{self._setting} has {{{name}}}. {fix} {as_text}", place)
        known = {name: values[column] for name in self.variables if (column := find_column(values, name))}
        try:
            return self._template.render({**self._constants, **known})
        except Exception as error:  # a template can divide by zero, index past an end, and so on
            missing = [name for name in self.variables - known.keys() if f"'{name}'" in str(error)]
            if missing and isinstance(error, UndefinedError):
                raise missing_column(self._setting, missing[0], values, place) from None
            raise InputError(f"{self._setting} cannot be filled in from this row: {error}.", place) from None


def _single_braced(source: str) -> list[str]:
    """The names that are written as for `str.format`. The argument of a LaTeX command, `\\boxed{answer}`, is not."""
    names, is_raw = [], False
    for _, kind, text in _JINJA.lex(source):
        is_raw = kind == "raw_begin" or (is_raw and kind != "raw_end")
        if kind == "data" and not is_raw:
            names += [name for command, name in _SINGLE_BRACED.findall(text) if not command]
    return names


@dataclass(frozen=True)
class Templating:
    """What an environment changes about how rows become prompts."""

    constants: Mapping[str, Any] = field(default_factory=dict)
    needs_prompt: bool = True
    """If false, the environment can supply the opening."""
    also_posed_by: Collection[str] | None = ()
    """The columns that shape the problem without being in the prompt. None for all of them."""
    tools: Tools = ()


class Templates:
    """The settings `data.prompt` and `data.system`, compiled."""

    def __init__(
        self,
        prompt: str | Sequence[Mapping[str, str]] | None = None,
        system: str | None = None,
        templating: Templating | None = None,
    ) -> None:
        self._is_text, self._templating = isinstance(prompt, str), templating or Templating()
        constants = self._templating.constants
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt or []
        self._turns = [(turn["role"], RowTemplate(turn["content"], "data.prompt", constants)) for turn in turns]
        self._system, self._has_system = RowTemplate(system or "", "data.system", constants), system is not None
        self.variables = self._system.variables.union(*(turn.variables for _, turn in self._turns)) - constants.keys()
        """The columns that the templates use."""

    @property
    def columns(self) -> set[str]:
        """Every column that a prompt may be made from."""
        return self.variables if self._turns else self.variables.union(PROMPT_COLUMNS)

    def apply(self, values: Mapping[str, Any], place: str) -> Row:
        has_prompt = self._turns or self._templating.needs_prompt or any(find_column(values, c) for c in PROMPT_COLUMNS)
        prompt = self._render(values, place) if self._turns else _from_column(values, place) if has_prompt else []
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if (system := self._system.render(values, place)).strip():
            has_own = bool(messages) and messages[0]["role"] == "system"
            messages = [{"role": "system", "content": system}, *(messages[1:] if has_own else messages)]
        elif isinstance(prompt, list) and has_prompt and not (self._turns or self._has_system):
            messages = _with_own_system(messages, values)
        if has_prompt:
            _check(messages, place)
        hidden = self._hidden(values)
        identity = json.dumps([messages, hidden], sort_keys=True, default=str) if hidden else None
        is_text = isinstance(prompt, str) or not has_prompt
        row = Row(values, place, tuple(messages), is_text, self._templating.tools, identity)
        inputs = self.inputs(row)
        return replace(row, input_key=loose_key(inputs)) if inputs else row

    def inputs(self, row: Row) -> list[Any]:
        """What the row itself puts into its prompt. Rewording a template does not change this."""
        used = [row.values[column] for name in sorted(self.variables) if (column := find_column(row.values, name))]
        used += self._hidden(row.values)
        if self._turns:
            return used
        return used + [message["content"] for message in row.messages if message["role"] != "system"]

    def _hidden(self, values: Mapping[str, Any]) -> list[Any]:
        names = values if self._templating.also_posed_by is None else self._templating.also_posed_by
        return [values[column] for name in sorted(names) if (column := find_column(values, name))]

    def _render(self, values: Mapping[str, Any], place: str) -> str | list[Message]:
        turns = [{"role": role, "content": turn.render(values, place)} for role, turn in self._turns]
        used = [column for name in sorted(self.variables) if (column := find_column(values, name))]
        if used and all(isinstance(values[column], str) and not values[column].strip() for column in used):
            raise InputError(f'The column "{used[0]}" is empty. Fill it in or remove the row.', place)
        return turns[0]["content"] if self._is_text else as_prompt(turns, place)


def _from_column(values: Mapping[str, Any], place: str) -> str | list[Message]:
    for name in PROMPT_COLUMNS:
        if column := find_column(values, name):
            return as_prompt("" if values[column] is None else values[column], place)
    fix = 'To use another column, set data.prompt to a template such as "{{ question }}".'
    raise missing_column("The prompt", "prompt", values, place, fix)


def _with_own_system(messages: list[Message], values: Mapping[str, Any]) -> list[Message]:
    """ShareGPT keeps a conversation's system message in a field beside it."""
    system = next((values[column] for name in _SYSTEM_COLUMNS if (column := find_column(values, name))), None)
    if not (isinstance(system, str) and system.strip()) or any(message["role"] == "system" for message in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _check(messages: list[Message], place: str) -> None:
    if not any(message["content"].strip() for message in messages if message["role"] != "system"):
        raise InputError("The prompt is empty. Fill it in or remove the row.", place)
    if messages[-1]["role"] == "assistant":
        cause = "The messages end with an assistant turn, so there is nothing to answer."
        raise InputError(f"{cause} Move that turn to a column of its own, such as answer.", place)
    require_tokenizable(messages, place)


def require_tokenizable(messages: Sequence[Message], place: str) -> None:
    require_short(sum(len(message["content"]) for message in messages), place)
    if any(HALF_A_CHARACTER.search(message["content"]) for message in messages):
        raise InputError("The text holds half of a character, such as a cut emoji (\\ud83d). Remove it.", place)
