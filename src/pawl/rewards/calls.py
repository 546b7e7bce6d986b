"""One call of a reward function. What goes in and what comes out are plain data, so it can run in any process."""

import json
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pawl.episode import MAX_SCORE
from pawl.usercode import place_of, summary

Function = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class TrainerState:
    """The fields of `transformers.TrainerState` that reward functions read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: float = 0.0
    num_input_tokens_seen: int = 0
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True


@dataclass(frozen=True, slots=True)
class Log:
    """What a function reports beside its scores."""

    extras: dict[str, list[Any]] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras.setdefault(str(column), []).extend(map(_as_json, values))

    def log_metric(self, name: str, value: float) -> None:
        if abs(value := float(value)) <= MAX_SCORE:
            self.metrics.append((str(name), value))


@dataclass(frozen=True, slots=True)
class Call:
    arguments: dict[str, Any]
    size: int | None = None
    """The length of the list to be returned, or None for a single score."""
    log: Log = field(default_factory=Log)


@dataclass(frozen=True, slots=True)
class Returned:
    scores: list[float | None]
    log: Log


@dataclass(frozen=True, slots=True)
class Failed:
    """The function raised, timed out or crashed, which an answer can cause."""

    reason: str


@dataclass(frozen=True, slots=True)
class Malformed:
    """The function returned something other than scores, which is its own bug."""

    reason: str


Outcome = Returned | Failed | Malformed


def invoke(function: Function, call: Call) -> Outcome:
    try:
        return _read(function(**call.arguments), call)
    except (Exception, SystemExit) as error:  # code written by the policy may call exit()
        return _failed(error)


async def invoke_async(function: Function, call: Call) -> Outcome:
    try:
        return _read(await function(**call.arguments), call)
    except (Exception, SystemExit) as error:
        return _failed(error)


def _failed(error: BaseException) -> Failed:
    place = place_of(error)
    return Failed(f"raised {summary(error)}" + (f" at {place}" if place else ""))


def _read(result: Any, call: Call) -> Outcome:
    if call.size is None:
        values = [result]
    elif isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable) or _is_scalar_array(result):
        return Malformed(
            f"returned {reprlib.repr(result)}, not a list with a number or None for each completion. "
            "To score one answer at a time, mark it with @pawl.reward"
        )
    elif len(values := list(result)) != call.size:
        return Malformed(f"returned {len(values)} scores for {call.size} completions. It must return one for each")
    scores = []
    for value in values:
        try:
            scores.append(_as_score(value))
        except (TypeError, ValueError, RuntimeError):
            return Malformed(f"returned {reprlib.repr(value)} as a score. A score is a number or None")
    if huge := [score for score in scores if score is not None and MAX_SCORE < abs(score) < math.inf]:
        return Failed(f"returned {huge[0]:g}, and a score must lie within {MAX_SCORE:g} of 0")
    return Returned(scores, call.log)


def _is_scalar_array(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0


def _as_score(value: Any) -> float | None:
    if isinstance(value, str | bytes):  # float() would take "1"
        raise TypeError
    try:
        return None if value is None else float(value)
    except OverflowError:
        return math.inf


def _as_json(value: Any) -> Any:
    """A copy that can be pickled, and written to `rollouts.jsonl`."""
    try:
        text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    except (TypeError, ValueError):
        return repr(value)
    return json.loads(text, parse_constant=str)
