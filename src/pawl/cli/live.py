"""A job's log in the terminal: a live panel for training steps, or plain lines when the output is piped."""

import logging
import math

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pawl.jobs.progress import Progress, duration, number, printable

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 30


class Trend:
    """A whole run's values, summed in equal stretches of steps so that they fit the panel's width."""

    def __init__(self) -> None:
        self._sums: list[float] = []
        self._stretch, self._count = 1, 0

    def add(self, value: float) -> None:
        if self._count == _WIDTH * self._stretch:
            self._sums = [a + b for a, b in zip(self._sums[::2], self._sums[1::2], strict=True)]
            self._stretch *= 2
        if self._count % self._stretch == 0:
            self._sums.append(0.0)
        self._sums[-1] += value
        self._count += 1

    def sparkline(self) -> str:
        means = [total / min(self._stretch, self._count - i * self._stretch) for i, total in enumerate(self._sums)]
        low, high = min(means, default=0), max(means, default=0)
        return "".join(_BARS[round((mean - low) / (high - low or 1) * (len(_BARS) - 1))] for mean in means)


class Reporter(logging.Handler):
    def __init__(self, console: Console, errors: Console) -> None:
        super().__init__()
        self._console, self._errors = console, errors
        self._live: Live | None = None
        self._trend = Trend()

    def emit(self, record: logging.LogRecord) -> None:
        progress = getattr(record, "progress", None)
        if progress is not None and self._console.is_interactive:
            self._draw(progress)
        elif record.levelno < logging.WARNING:
            self._console.print(printable(record.getMessage()))
        else:  # through the panel's console while there is one, which prints above it
            console = self._console if self._live else self._errors
            console.print(f"warning: {printable(record.getMessage())}", style="yellow")

    def close(self) -> None:
        if self._live:
            self._live.stop()
        self._live, self._trend = None, Trend()

    def _draw(self, progress: Progress) -> None:
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=not self._console.stderr)
            self._live.start()
        if (value := progress.headline[1]) is not None and math.isfinite(value):
            self._trend.add(value)
        self._live.update(panel(progress, self._trend), refresh=True)
        if progress.metrics["step"] == progress.total_steps:
            self.close()


def panel(progress: Progress, trend: Trend) -> RenderableType:
    metrics, total = progress.metrics, progress.total_steps
    bar = Table.grid(padding=(0, 2))
    pace = f"{metrics['step_seconds']:.1f} s a step, {duration(progress.seconds_left)} left"
    bar.add_row(ProgressBar(total, metrics["step"], width=_WIDTH), f"{metrics['step']}/{total}", pace)
    name, value = progress.headline
    rows = [(name, f"{trend.sparkline():{_WIDTH}}  {number(value)}"), ("health", progress.health)]
    rows += [("held out", progress.held_out)] if progress.held_out else []
    rows += [("" if index else "answers", sample) for index, sample in enumerate(progress.samples)]

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True, min_width=8)
    table.add_row("step", bar)
    for label, text in rows:
        table.add_row(label, Text(printable(text)))
    return table
