"""Labelled pairs, read from a file: a prompt, the better answer and the worse."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pawl.config.settings import DataConfig
from pawl.data.messages import as_prompt
from pawl.data.prompts import PROMPT_COLUMNS, Templates, Templating
from pawl.data.readers import read_records
from pawl.data.records import Record, find_column
from pawl.episode import Message, Row
from pawl.errors import InputError
from pawl.text import whole_characters

_CHOSEN = ("chosen", "rejected")
_NUMBERED = ("output_1", "output_2", "label")
_PROMPTS = (*PROMPT_COLUMNS, "input", "question", "instruction")
_FORMS = "A pair has prompt, chosen and rejected; or input, output_1, output_2 and a label of 1 or 2."

Replies = tuple[Message, ...]


@dataclass(frozen=True)
class Pair:
    row: Row
    chosen: Replies
    rejected: Replies


def read_pairs(source: str | Path | Iterable[Any], data: DataConfig, constants: Mapping[str, Any]) -> list[Pair]:
    """A template of the config's is applied if the pair has its columns. Other columns are kept for the rewards."""
    templates = cache(
        lambda prompt, system: Templates(
            data.prompt if prompt else None, data.system if system else None, Templating(constants)
        )
    )

    def pair(record: Record) -> Pair:
        values, (better, worse) = _answers(record)
        opening, chosen, rejected = _parted(better, worse, record.place)
        written: Any = opening or next(
            filter(None, (values[c] for name in _PROMPTS if (c := find_column(values, name)))), None
        )
        for_prompt, for_system = templates(True, False).variables, templates(False, True).variables
        is_templated = bool(for_prompt) and not opening and _has(values, for_prompt)
        if not (written or is_templated):
            raise InputError(f"This pair has no prompt. {_FORMS} Columns: {', '.join(record.values)}.", record.place)
        posed = values if is_templated else values | {"prompt": written}
        row = templates(is_templated, _has(values, for_system)).apply(posed, record.place)
        return Pair(replace(row, values=values), chosen, rejected)

    columns = (*_CHOSEN, *_NUMBERED, *_PROMPTS)
    return list(map(pair, read_records(source, columns=columns, name="pairs", encoding=data.encoding)))


def _has(values: Mapping[str, Any], columns: Iterable[str]) -> bool:
    return all(find_column(values, column) for column in columns)


def _answers(record: Record) -> tuple[dict[str, Any], list[Any]]:
    """The other columns, and the two answers with the better first."""
    for form in (_CHOSEN, _NUMBERED):
        columns = [column for name in form if (column := find_column(record.values, name))]
        if len(columns) == len(form):
            break
    else:
        raise InputError(f"{_FORMS} Columns: {', '.join(record.values)}.", record.place)
    first, second, *labels = (record.values[column] for column in columns)
    if first is None or second is None:
        raise InputError(f'"{columns[first is not None]}" is null. Fill it in or remove the pair.', record.place)
    if (label := str(labels[0]).strip().removesuffix(".0") if labels else "1") not in ("1", "2"):
        raise InputError(f"The label is {labels[0]!r:.40}. It must be 1 or 2: the better output.", record.place)
    others = {column: value for column, value in record.values.items() if column not in columns}
    return others, [first, second] if label == "1" else [second, first]


def _parted(better: Any, worse: Any, place: str) -> tuple[list[Message], Replies, Replies]:
    """Answers may be whole conversations. What comes before they part is then their prompt."""
    chosen, rejected = _messages(better, place), _messages(worse, place)
    for start, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one["role"] == other["role"] == "assistant" and (one != other or start + 1 in (len(chosen), len(rejected))):
            return chosen[:start], tuple(chosen[start:]), tuple(rejected[start:])
        if one != other:
            break
    raise InputError("The two conversations must be the same up to an assistant's turn. Fix or remove the pair.", place)


def _messages(answer: Any, place: str) -> list[Message]:
    if isinstance(answer, Mapping) and "role" in answer:
        answer = [answer]
    said = as_prompt(answer, place) if isinstance(answer, str | list | tuple) else json.dumps(answer, default=str)
    messages = [{"role": "assistant", "content": said}] if isinstance(said, str) else said
    # Half of a character, which JSON can spell and no tokenizer takes, becomes `?`.
    return [message | {"content": whole_characters(message["content"])} for message in messages]
