"""What a run says as it goes: its JSON Lines files, and a step's progress for the terminal."""

import json
import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from pawl.advantages import is_tied, scores
from pawl.data.keys import prompt_key
from pawl.data.writers import json_line
from pawl.files import naming
from pawl.text import duration, number, printable
from pawl.types import Episode, Group

NAMES = ("metrics", "rollouts", "watch")


class Logs:
    """A checkpoint notes how long each file was. A resume cuts them back to that, so no line is torn or repeated."""

    def __init__(self, folder: Path, sizes: Mapping[str, int]) -> None:
        self._paths = {name: folder / f"{name}.jsonl" for name in NAMES}
        for name, path in self._paths.items():
            if path.exists() and path.stat().st_size > sizes.get(name, 0):
                os.truncate(path, sizes.get(name, 0))

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        with naming(self._paths[name]), self._paths[name].open("ab") as file:
            file.write(json_lines(lines).encode())
            file.flush()
            os.fsync(file.fileno())


def json_lines(lines: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json_line(_finite(line)) for line in lines)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def log_sizes(folder: Path) -> dict[str, int]:
    return {name: path.stat().st_size for name in NAMES if (path := folder / f"{name}.jsonl").exists()}


def batch_metrics(groups: Sequence[Group], size: int) -> dict[str, Any]:
    """What can be said of a step's groups without the learner.

    Rewards are averaged over each group's first `size` episodes, since only groups that failed have more.
    """
    firsts = [replace(group, episodes=group.episodes[:size]) for group in groups]
    episodes = [episode for group in groups for episode in group.episodes]
    logprobs = [logprob for episode in episodes for turn in episode.turns for logprob in turn.logprobs]
    named = [{f"reward/{name}": value for name, value in e.rewards.items()} for g in firsts for e in g.episodes]
    reported = [{f"logged/{name}": value for name, value in group.metrics.items()} for group in groups]
    by_task = [{f"task/{group.row.task}": e.reward} for group in firsts if group.row.task for e in group.episodes]
    values: dict[str, list[float | None]] = defaultdict(list)
    for entry in named + by_task + reported:
        for key, value in entry.items():
            values[key].append(value)
    return {
        "reward": mean(scores(firsts)),
        **{key: mean(column) for key, column in values.items()},
        "entropy": -fmean(logprobs) if logprobs else None,
        "completion_tokens": len(logprobs),
        "groups": len(groups),
        "episodes": len(episodes),
        "turns": sum(len(episode.turns) for episode in episodes),
        "tied_groups": sum(map(is_tied, groups)),
        "unscored": sum(episode.reward is None for episode in episodes),
        "forfeited": sum(episode.is_forfeited for episode in episodes),
        "truncated_completions": sum(episode.is_truncated for episode in episodes),
    }


def rollout_lines(
    step: int, groups: Sequence[Group], is_trained: Callable[[Group, Episode], bool]
) -> Iterator[dict[str, Any]]:
    for group in groups:
        for episode in group.episodes:
            yield {
                "step": step,
                "group": group.draw,
                "row": group.row.values,
                "place": group.row.place,
                "prompt_key": prompt_key(group.row).hex(),
                "task": group.row.task,
                "messages": episode.messages,
                "opening": len(episode.opening),
                "turn_rewards": episode.turn_rewards,
                "rewards": episode.rewards,
                "reward": episode.reward,
                "advantage": episode.advantage,
                "trained": is_trained(group, episode),
                "policy_version": min((turn.policy_version for turn in episode.turns), default=None),
                "stop_reason": episode.stop_reason,
                "completion_tokens": episode.sampled_tokens,
                "notes": episode.notes,
            }


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that there are."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {str(key): _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True)
class Progress:
    metrics: Mapping[str, Any]
    """The step's line in `metrics.jsonl`."""
    total_steps: int
    seconds_left: float
    held_out: str | None
    """The latest scores on the watch rows, in words."""
    samples: tuple[str, ...]

    @property
    def headline(self) -> tuple[str, float | None]:
        name = "reward" if "reward" in self.metrics else "loss"  # GRPO's loss says little, and SFT has no reward
        return name, self.metrics[name]

    @property
    def health(self) -> str:
        metrics = self.metrics
        parts = [f"grad norm {number(metrics['grad_norm'])}"]
        if "groups" in metrics:
            parts.append(f"tied {metrics['tied_groups']}/{metrics['groups']}")
            parts += [
                f"{key.replace('_', ' ')} {metrics[key]}"
                for key in ("unscored", "forfeited", "stale_dropped")
                if metrics.get(key)
            ]
            parts.append(f"length {metrics['completion_tokens'] / metrics['episodes']:.1f}")
        return "  ".join(parts)

    def __str__(self) -> str:
        name, value = self.headline
        line = (
            f"step {self.metrics['step']}/{self.total_steps}  {name} {number(value)}  {self.health}  "
            f"{self.metrics['step_seconds']:.1f} s  {duration(self.seconds_left)} left"
        )
        return "\n  ".join([line, *self.samples])


_TICK_SECONDS, _LINE_SECONDS = 0.25, 30


@dataclass(frozen=True)
class RowProgress:
    done: int
    total: int
    per_second: float

    def __str__(self) -> str:
        left = duration((self.total - self.done) / self.per_second)
        return f"{self.done:,}/{self.total:,} rows  {self.per_second:.1f} a second  {left} left"


class RowCounter:
    """It logs often at the level DEBUG, for a terminal to draw, and now and then a line."""

    def __init__(self, log: logging.Logger, total: int, done: int = 0) -> None:
        self._log, self._total, self._at_first, self._done = log, total, done, done
        self._started = self._ticked = self._written = time.perf_counter()

    def add(self) -> None:
        self._done += 1
        now = time.perf_counter()
        if now - self._ticked < _TICK_SECONDS and self._done < self._total:
            return
        level, self._ticked = logging.DEBUG, now
        if now - self._written >= _LINE_SECONDS:
            level, self._written = logging.INFO, now
        progress = RowProgress(self._done, self._total, (self._done - self._at_first) / (now - self._started))
        self._log.log(level, "%s", progress, extra={"rows": progress})


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(printable(record.getMessage()), flush=True)


def print_unless_configured() -> None:
    """For Python callers: print progress, unless the program has set up logging for itself."""
    logger = logging.getLogger("pawl")
    if not logger.handlers:
        logger.addHandler(_Fallback())
        logger.setLevel(logger.level or logging.INFO)
