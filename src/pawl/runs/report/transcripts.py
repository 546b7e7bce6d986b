"""Conversations as the page shows them: a stated sample of the rollouts, and of the answers before and after."""

import json
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pawl.runs.report.reading import DAMAGE, Run, Training, number, read_lines
from pawl.text import abridged

T = TypeVar("T")
Json = dict[str, Any]

ROLLOUT_BYTES = 2_500_000
ANSWER_BYTES = 1_000_000
SAMPLED_STEPS = 50
LAST_STEP_SHARE = 4
"""The last step is shown whole, unless that takes more than this many times the budget of all the others."""
MAX_TEXT = 6000
"""Characters of one message or note."""


def sample_rollouts(run: Run, budget: int) -> Json:
    """Whole groups: those of the last step, and about `budget` bytes from steps spread over the run.

    It seeks to those steps, so the length of the file hardly matters. A step's prompts are in random order, which
    makes its first groups a fair sample.
    """
    trainings = [training for training in run.trainings if (training.path / "rollouts.jsonl").is_file()]
    steps = [(training, int(step["step"] or 0)) for training in trainings for step in training.steps]
    all_fit = sum((training.path / "rollouts.jsonl").stat().st_size for training in trainings) <= budget
    columns, groups, spent, is_last_whole = _type_columns(run), [], 0, True
    for training, step in spread(steps):
        if spent >= budget and not all_fit:
            break
        is_last = training is steps[-1][0] and step == steps[-1][1]
        share = LAST_STEP_SHARE * budget if is_last else budget / min(len(steps), SAMPLED_STEPS)
        taken, size, is_whole = _first_groups(_groups_at(training, step, columns), math.inf if all_fit else share)
        groups += taken
        if is_last:
            is_last_whole = is_whole
        else:
            spent += size
    total = sum(step.get("groups") or 0 for training in run.trainings for step in training.steps)
    groups.sort(key=lambda group: group["step"])
    return {"groups": groups, "total": max(total, len(groups)), "isLastWhole": is_last_whole}


def _first_groups(groups: Iterator[Json], budget: float) -> tuple[list[Json], int, bool]:
    """At least one. Also their size, and whether the budget held them all."""
    taken, size = [], 0
    for group in groups:
        taken.append(group)
        size += len(json.dumps(group))
        if size >= budget:
            return taken, size, False
    return taken, size, True


def sample_answers(run: Run, budget: int) -> Json:
    """Each kind of change gets an equal share of `budget`, so that a few regressions are not lost among the gains."""
    changes = defaultdict(list)
    if run.judged:
        for pair in read_lines(run.judged.path / "answers.jsonl", _pair, run.damage):
            changes[pair["change"]].append(pair)
    shown = []
    for pairs in changes.values():
        room = budget / len(changes)
        for pair in spread(pairs):
            shown.append(pair)
            room = room - len(json.dumps(pair))
            if room <= 0:
                break
    counts = {change: len(pairs) for change, pairs in changes.items()}
    return {"pairs": sorted(shown, key=lambda pair: -abs(pair["gain"] or 0)), "counts": counts}


def spread(items: Sequence[T]) -> Iterator[T]:
    """Every item, in an order that covers the whole evenly wherever it is cut short: last, first, middle, ..."""
    yield from (items[index] for index in dict.fromkeys((len(items) - 1, 0)) if items)
    gaps = [(0, len(items) - 1)]
    for low, high in gaps:
        if high - low > 1:
            yield items[middle := (low + high) // 2]
            gaps += [(low, middle), (middle, high)]


def as_text(value: Any) -> str:
    return abridged(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), MAX_TEXT)


def episodes_at(folder: Path, step: int) -> Iterator[Json]:
    """The step's lines in `rollouts.jsonl`, which are found by bisection."""
    with (folder / "rollouts.jsonl").open("rb") as file:

        def step_after(offset: int) -> int:
            return next((line["step"] for line in _lines_after(file, offset)), step)

        start = bisect_left(range(file.seek(0, 2)), step, key=step_after)
        yield from takewhile(lambda line: line["step"] == step, _lines_after(file, start))


def _groups_at(training: Training, step: int, columns: Sequence[str]) -> Iterator[Json]:
    for _, group in groupby(episodes_at(training.path, step), lambda line: line.get("group")):
        try:
            yield {"step": training.earlier_steps + step, "round": training.round} | _group(list(group), columns)
        except DAMAGE:
            continue


def _lines_after(file: BinaryIO, offset: int) -> Iterator[Json]:
    """The sound lines that start at or after `offset`."""
    file.seek(max(0, offset - 1))
    if offset:
        file.readline()
    for text in file:
        try:
            line = json.loads(text)
            if isinstance(line["step"], int):
                yield line
        except DAMAGE:
            continue


def _group(lines: Sequence[Json], columns: Sequence[str]) -> Json:
    first = lines[0]
    opening, replies = _apart(lines)
    kinds = [first.get("task"), *map(first["row"].get, columns)]
    return {
        "draw": number(first.get("group")),
        "place": as_text(first.get("place") or ""),
        "type": next((as_text(kind) for kind in kinds if kind not in (None, "")), None),
        "row": _entries(first["row"]),
        "opening": opening,
        "episodes": [
            {
                "messages": messages,
                "reward": number(line["reward"]),
                "advantage": number(line["advantage"]),
                "rewards": [[name, number(value)] for name, value in line["rewards"].items()],
                "turnRewards": [number(value) for value in line.get("turn_rewards") or ()],
                "notes": _entries(line.get("notes") or {}),
                "trained": bool(line["trained"]) if "trained" in line else None,
                "stop": as_text(line["stop_reason"]),
                "tokens": number(line.get("completion_tokens")),
                "staleness": None if (v := number(line.get("policy_version"))) is None else line["step"] - 1 - v,
            }
            for line, messages in zip(lines, replies, strict=True)
        ],
    }


def _pair(line: Json) -> Json:
    opening, (old, new) = _apart([line["before"], line["after"]])
    before, after = number(line["before"]["score"]), number(line["after"]["score"])
    gain = None if before is None or after is None else number(after - before)
    return {
        "place": as_text(line["place"]),
        "type": None if line.get("type") is None else as_text(line["type"]),
        "reference": None if line.get("reference") is None else as_text(line["reference"]),
        "opening": opening,
        "before": {"messages": old, "score": before},
        "after": {"messages": new, "score": after},
        "gain": gain,
        "change": "unscored" if gain is None else "same" if abs(gain) < 1e-9 else "better" if gain > 0 else "worse",
    }


def _apart(episodes: Sequence[Json]) -> tuple[list[Json], list[list[Json]]]:
    """The opening messages that all the episodes have in common, and the rest of each."""
    talks = [
        [_message(message, place >= episode["opening"]) for place, message in enumerate(episode["messages"])]
        for episode in episodes
    ]
    shared = 0
    while all(shared < e["opening"] and e["messages"][shared] == episodes[0]["messages"][shared] for e in episodes):
        shared += 1
    return talks[0][:shared], [talk[shared:] for talk in talks]


def _message(message: Json, is_reply: bool) -> Json:
    parts = [message.get("content"), *(call.get("function", call) for call in message.get("tool_calls") or ())]
    return {
        "role": as_text(message["role"]),
        "text": "\n".join(as_text(part) for part in parts if part),
        "sampled": is_reply and message["role"] == "assistant",
    }


def _entries(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    def text(value: Any) -> str:
        if isinstance(value, Mapping):  # such as a judge's reasons for each of its criteria
            return as_text("\n".join(f"{key}: {as_text(part)}" for key, part in value.items()))
        return as_text(value)

    return [(name, text(value)) for name, value in values.items()]


def _type_columns(run: Run) -> list[str]:
    try:
        routed = [column for reward in run.settings.get("rewards", ()) for column in reward.get("when") or ()]
    except DAMAGE:
        routed = []
    return [str(column) for column in (run.setting("gate.by"), *routed) if column]
