"""What trackers are shown of the lines in a run's logs."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from pawl.text import abridged

Line = Mapping[str, Any]

MAX_CELL = 10_000
"""Characters."""


def scalars(log: str, line: Line) -> dict[str, float]:
    """The numbers in a line of `metrics.jsonl` or `watch.jsonl`. One that is missing leaves a gap, not a zero."""
    if log == "watch":
        line = {f"watch/{name}": value for name, value in {"reward": line["reward"], **line["metrics"]}.items()}
    return {key: value for key, value in line.items() if key != "step" and _is_number(value)}


def completions(rollouts: Iterable[Line]) -> dict[str, Any]:
    """A table with a row for each episode."""
    lines = list(rollouts)
    names = list(dict.fromkeys(name for line in lines for name in line["rewards"]))
    rows = []
    for line in lines:
        messages, opening = line["messages"], line["opening"]
        numbers = (line["reward"], line["advantage"], *map(line["rewards"].get, names))
        rows.append(
            [line["step"], line["group"], _transcript(messages[:opening]), _transcript(messages[opening:])]
            + [value if _is_number(value) else None for value in numbers]
            + [_cell("\n".join(f"{key}: {note}" for key, note in line["notes"].items()))]
        )
    columns = ["step", "group", "prompt", "completion", "reward", "advantage"]
    return {"columns": [*columns, *(f"reward/{name}" for name in names), "notes"], "rows": rows}


def verdict_summary(verdict: Line) -> dict[str, str | float]:
    return {"gate/verdict": verdict["verdict"], "gate/reasons": _cell("\n".join(verdict["reasons"]))} | {
        f"gate/{name}/{key}": metric[key]
        for name, metric in verdict["metrics"].items()
        for key in ("before", "after", "gain", "low", "high")
        if _is_number(metric[key])
    }


def _transcript(messages: list[Line]) -> str:
    def said(message: Line) -> str:
        calls = [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls") or ()]
        return "\n".join(filter(None, [str(message.get("content") or ""), *calls]))

    if len(messages) == 1:
        return _cell(said(messages[0]))
    return _cell("\n\n".join(f"{message['role']}: {said(message)}" for message in messages))


def _cell(text: str) -> str:
    """Both trackers refuse half a surrogate pair."""
    return abridged(text, MAX_CELL).encode(errors="backslashreplace").decode()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
