"""Jobs speak through the `pawl` logger. A step's record also carries a `Progress`, for a live view to draw."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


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
                f"{key.replace('_', ' ')} {metrics[key]}" for key in ("unscored", "stale_dropped") if metrics[key]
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


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def printable(text: str) -> str:
    """Text from a row or a model cannot move the cursor, recolour the terminal or reverse what follows."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def excerpt(text: str, length: int = 80, *, ending: bool = False) -> str:
    """One line of `text`: its start, or its `ending`."""
    line = " ".join(text.split())
    if len(line) <= length:
        return line
    return "..." + line[3 - length :] if ending else line[: length - 3] + "..."


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(printable(record.getMessage()), flush=True)


def print_unless_configured() -> None:
    """For Python callers: print progress, unless the program has set up logging for itself."""
    if not (logger := logging.getLogger("pawl")).handlers:
        logger.addHandler(_Fallback())
        logger.setLevel(logger.level or logging.INFO)
