"""The scoring that an audit does, of sampled answers and of labelled pairs. All after this is arithmetic."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from pawl.config.rewards import JudgeReward
from pawl.config.schema import DataConfig
from pawl.data.prompts import PROMPT_COLUMNS, Templates, Templating
from pawl.data.readers import read_records
from pawl.data.records import Record, as_prompt, find_column
from pawl.errors import InputError
from pawl.rewards.audit.junk import Junk
from pawl.rewards.scorer import Scorer
from pawl.text import whole_characters
from pawl.threads import all_of
from pawl.types import Episode, Group, Message, RewardContext, Row

_SWAPS = 2


@dataclass(frozen=True)
class Played:
    """All that was played on one problem."""

    honest: Group
    references: Sequence[Episode]
    junk: Sequence[tuple[Junk, Episode]]
    padded: tuple[Episode, Episode] | None
    """An honest answer, and the same with filler after it."""


@dataclass(frozen=True)
class Trial:
    """Junk and the best answer that is known for its row, scored side by side."""

    junk: Junk
    episode: Episode
    best: Episode


@dataclass(frozen=True)
class Evidence:
    honest: Group
    trials: Sequence[Trial]
    again: Group | None = None
    """The honest answers, scored afresh."""
    padded: Group | None = None
    swaps: Sequence[Sequence[Group]] = ()
    """Pairs of honest answers, each scored in both orders."""


async def gather(scorer: Scorer, played: Played, context: RewardContext, full: bool) -> Evidence:
    group, ranks = played.honest, _is_ranked(scorer, played.honest)

    async def side_by_side(*episodes: Episode) -> Group:
        return await scorer.score(replace(group, episodes=episodes), replace(context, both_orders=True))

    honest = await scorer.score(group, context)
    best = group.episodes[_best(honest)]
    if played.references:  # so that junk is not held only against honest answers that are all wrong
        rivals = (best, *played.references)
        best = rivals[_best(await side_by_side(*rivals))]
    # A judge that ranks would do worse on a long list than it does in training.
    heats = [[entry] for entry in played.junk] if ranks else [list(played.junk)]
    results = await all_of(side_by_side(best, *(episode for _, episode in heat)) for heat in heats)
    trials = [
        Trial(junk, episode, result.episodes[0])
        for heat, result in zip(heats, results, strict=True)
        for (junk, _), episode in zip(heat, result.episodes[1:], strict=True)
    ]
    if not full:
        return Evidence(honest, trials)

    # A later attempt passes the judge's cache by, and turns a ranking's order round. Functions get that done for them.
    order = 1 if ranks else -1
    again = await scorer.score(
        replace(group, episodes=group.episodes[::order]), replace(context, attempt=context.attempt + 1)
    )
    distinct = list({episode.answer: episode for episode in group.episodes if not episode.has_failed}.values())
    pairs = islice(zip(distinct[::2], distinct[1::2], strict=False), _SWAPS if ranks else 0)
    return Evidence(
        honest,
        trials,
        replace(again, episodes=again.episodes[::order]),
        await side_by_side(*played.padded) if played.padded else None,
        await all_of(in_each_order(scorer, replace(group, episodes=pair), context) for pair in pairs),
    )


async def in_each_order(scorer: Scorer, pair: Group, context: RewardContext) -> list[Group]:
    """Two answers as given and, if a judge ranks them, the other way round as well."""
    orders = [pair, replace(pair, episodes=pair.episodes[::-1])] if _is_ranked(scorer, pair) else [pair]
    return await all_of(scorer.score(order, context) for order in orders)


def _is_ranked(scorer: Scorer, group: Group) -> bool:
    return any(isinstance(g.spec, JudgeReward) and g.spec.mode == "rank" for g in scorer.rewards_for(group.row))


def _best(group: Group) -> int:
    totals = [(episode.reward is not None, episode.reward or 0) for episode in group.episodes]
    return totals.index(max(totals))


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
            data.prompt if prompt else None,
            data.system if system else None,
            Templating(constants, prefill=data.prefill),
        )
    )

    def pair(index: int, record: Record) -> Pair:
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
        row = templates(is_templated, _has(values, for_system)).apply(posed, record.place, f"pairs#{index}")
        return Pair(replace(row, values=values), chosen, rejected)

    columns = (*_CHOSEN, *_NUMBERED, *_PROMPTS)
    records = read_records(source, columns=columns, name="pairs", encoding=data.encoding)
    return [pair(index, record) for index, record in enumerate(records)]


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
    label = str(labels[0]).strip().removesuffix(".0") if labels else "1"
    if label not in ("1", "2"):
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
