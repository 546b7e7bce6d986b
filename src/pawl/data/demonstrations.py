"""Rows to imitate: a prompt with its completion, or a whole conversation."""

import json
from dataclasses import dataclass
from functools import cache

from pawl.config.settings import DataConfig, SftConfig
from pawl.data.messages import as_prompt
from pawl.data.prompts import PROMPT_COLUMNS, RowTemplate, Templates, Templating, require_tokenizable
from pawl.data.readers import read_records
from pawl.data.records import Record, find_column, missing_column
from pawl.episode import Message, Row
from pawl.errors import InputError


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
        if (column := find_column(record.values, "system")) and record.values[column]:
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
