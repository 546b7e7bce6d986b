"""From a row's columns to its prompt, and to the answer that a warm start imitates."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, UndefinedError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pawl.config.schema import DataConfig, SftConfig
from pawl.data.keys import loose_key
from pawl.data.readers import read_records
from pawl.data.records import Record, as_prompt, find_column, has_column, missing_column, require_short
from pawl.errors import InputError
from pawl.text import HALF_A_CHARACTER
from pawl.types import Message, Row, Tools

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
    """What the rest of the config changes about how rows become prompts."""

    constants: Mapping[str, Any] = field(default_factory=dict)
    needs_prompt: bool = True
    """If false, the environment can supply the opening."""
    also_posed_by: Collection[str] | None = ()
    """The columns that shape the problem without being in the prompt. None for all of them."""
    tools: Tools = ()
    prefill: bool = False
    """A prompt may end in the start of its answer."""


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

    def apply(self, values: Mapping[str, Any], place: str, key: str | None = None) -> Row:
        has_prompt = self._turns or self._templating.needs_prompt or any(find_column(values, c) for c in PROMPT_COLUMNS)
        prompt = self._render(values, place) if self._turns else _from_column(values, place) if has_prompt else []
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        system = self._system.render(values, place)
        if system.strip():
            has_own = bool(messages) and messages[0]["role"] == "system"
            messages = [{"role": "system", "content": system}, *(messages[1:] if has_own else messages)]
        elif isinstance(prompt, list) and has_prompt and not (self._turns or self._has_system):
            messages = _with_own_system(messages, values)
        if self._templating.prefill and messages and messages[-1]["role"] == "assistant":
            *messages, last = messages
            _check(messages, place)
            require_tokenizable([last], place)
            messages += [last | {"prefix": True}] if last["content"] else []
        elif has_prompt:
            _check(messages, place)
        hidden = self._hidden(values)
        identity = json.dumps([messages, hidden], sort_keys=True, default=str) if hidden else None
        is_text = isinstance(prompt, str) or not has_prompt
        row = Row(values, place, tuple(messages), is_text, self._templating.tools, identity, key=key or place)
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
        fix = "Move that turn to a column of its own, such as answer. To have it continued, set data.prefill: true."
        raise InputError(f"{cause} {fix}", place)
    require_tokenizable(messages, place)


def require_tokenizable(messages: Sequence[Message], place: str) -> None:
    require_short(sum(len(message["content"]) for message in messages), place)
    if any(HALF_A_CHARACTER.search(message["content"]) for message in messages):
        raise InputError("The text holds half of a character, such as a cut emoji (\\ud83d). Remove it.", place)


@dataclass(frozen=True, slots=True)
class Demonstration:
    row: Row
    """Its prompt carries no loss, even where that holds worked examples."""
    replies: tuple[Message, ...]
    """What follows the prompt. The assistant's turns are imitated."""


def read_demonstrations(sft: SftConfig, data: DataConfig, templating: Templating) -> list[Demonstration]:
    """A row goes through `data.prompt` and `data.system` if it has their columns, so that it is posed as in GRPO."""
    templates = cache(lambda prompt, system: Templates(data.prompt if prompt else None, system, templating))
    completion = RowTemplate(sft.completion, "sft.completion", templating.constants) if sft.completion else None

    def fits(template: Templates, record: Record) -> bool:
        return all(find_column(record.values, name) for name in template.variables)

    def system_for(record: Record) -> str | None:
        column = find_column(record.values, "system")
        if column and record.values[column]:
            return "{{ system }}"
        return data.system if fits(templates(False, data.system), record) else None

    def demonstration(record: Record) -> Demonstration:
        values, place = record.values, record.place
        if completion or (column := find_column(values, "completion")):
            written = completion.render(values, place) if completion else values[column or ""]
            replies = _as_replies(written, place)
            row = templates(fits(templates(True, None), record), system_for(record)).apply(values, place)
        else:
            opening, replies = _split(record)
            system = None if opening[0]["role"] == "system" else system_for(record)
            row = templates(False, system).apply({**values, "prompt": opening}, place)
        if not any(
            reply["role"] == "assistant" and (reply["content"].strip() or reply.get("tool_calls")) for reply in replies
        ):
            raise InputError("The answer to imitate is empty. Fill it in or remove the row.", place)
        require_tokenizable(replies, place)
        return Demonstration(row, tuple(replies))

    columns = {*templates(True, None).variables, *PROMPT_COLUMNS}
    return [demonstration(record) for record in read_records(sft.data, columns=columns, encoding=data.encoding)]


def _as_replies(completion: object, place: str) -> list[Message]:
    if not isinstance(completion, str | list | tuple):  # a number, or an action as an object
        completion = "" if completion is None else json.dumps(completion, ensure_ascii=False, default=str)
    replies = as_prompt(completion, place)
    return [{"role": "assistant", "content": replies}] if isinstance(replies, str) else replies


def _split(record: Record) -> tuple[list[Message], list[Message]]:
    """A conversation, before its first answer and from there on."""
    column = next(filter(None, (find_column(record.values, name) for name in PROMPT_COLUMNS)), None)
    messages = as_prompt(record.values[column], record.place) if column else ""
    roles = [] if isinstance(messages, str) else [message["role"] for message in messages]
    if isinstance(messages, str) or "user" not in roles or "assistant" not in roles[roles.index("user") :]:
        fix = 'Or give whole conversations in "messages", or set sft.completion to a template such as "{{ answer }}".'
        raise missing_column("sft.data", "completion", record.values, record.place, fix)
    first = roles.index("assistant", roles.index("user"))
    return messages[:first], messages[first:]
