"""Where a command's output goes, with a live panel for training, and how its failures become exit codes."""

import io
import json
import logging
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, NoReturn

import typer
from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pawl.errors import PawlError
from pawl.text import duration, number, printable
from pawl.training.distributed import is_worker

if TYPE_CHECKING:
    from pawl.runs.logs import Progress, RowProgress

NEGATIVE_VERDICT = 3
"""The exit code when the gate does not promote, or the audit finds a fault."""

Show = Callable[[Mapping[str, Any], Iterable[RenderableType]], None]


class Terminated(KeyboardInterrupt):
    """SIGTERM, which a scheduler sends before it takes the machine. It is handled as Ctrl-C is."""


@contextmanager
def terminal(as_json: bool) -> Iterator[Show]:
    """Yields a function that shows the result, given both its forms."""
    output = io.StringIO() if is_worker() else sys.stdout  # under a launcher, rank 0 speaks for all
    console, errors = (
        Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True) for file in (output, sys.stderr)
    )
    reporter, logger = Reporter(errors if as_json else console, errors), logging.getLogger("pawl")

    def show(data: Mapping[str, Any], parts: Iterable[RenderableType]) -> None:
        reporter.close()
        if as_json:
            print(json.dumps(data, indent=2, default=str), file=output)
        else:
            for part in parts:
                console.print(printable(part) if isinstance(part, str) else part, soft_wrap=not isinstance(part, Table))

    def fail(message: str, code: int) -> NoReturn:
        reporter.close()
        errors.print(printable(message), style="red")
        if as_json:
            print(json.dumps({"error": message}), file=output)
        raise typer.Exit(code)

    with ExitStack() as stack:
        logger.addHandler(reporter)
        stack.callback(logger.removeHandler, reporter)
        stack.callback(reporter.close)
        stack.callback(logger.setLevel, logging.INFO)
        logger.setLevel(logging.WARNING if is_worker() else logging.DEBUG if reporter.is_interactive else logging.INFO)
        stack.callback(setattr, logger, "propagate", logger.propagate)
        logger.propagate = False  # a reward file may call logging.basicConfig
        if as_json:
            stack.enter_context(redirect_stdout(sys.stderr))  # and may print
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _terminate))
        try:
            yield show
        except PawlError as error:
            fail(str(error), error.exit_code)
        except KeyboardInterrupt as interrupt:
            fail("Stopped.", 128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT))
        except OSError as error:
            if not error.strerror:
                raise
            fail(f"{error.filename or 'A file operation failed'}: {error.strerror}.", 1)
    if is_worker():  # a launcher would take its exit code for a crash
        raise typer.Exit


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm and torchrun each send one
    raise Terminated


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
        self.is_interactive = console.is_interactive
        self._live: Live | None = None
        self._trend = Trend()

    def emit(self, record: logging.LogRecord) -> None:
        progress = getattr(record, "progress", None)
        if progress is not None and self.is_interactive:
            self._draw(progress)
        elif (rows := getattr(record, "rows", None)) and self.is_interactive:
            self._draw_rows(rows)
        elif record.levelno < logging.INFO:
            pass
        elif record.levelno < logging.WARNING:
            self._console.print(printable(record.getMessage()))
        else:  # through the panel's console while there is one, which prints above it
            console = self._console if self._live else self._errors
            console.print(f"warning: {printable(record.getMessage())}", style="yellow")

    def close(self) -> None:
        if self._live:
            self._live.stop()
        self._live, self._trend = None, Trend()

    def _draw(self, progress: "Progress") -> None:
        value = progress.headline[1]
        if value is not None and math.isfinite(value):
            self._trend.add(value)
        self._update(panel(progress, self._trend), transient=False)
        if progress.metrics["step"] == progress.total_steps:
            self.close()

    def _draw_rows(self, progress: "RowProgress") -> None:
        bar = Table.grid(padding=(0, 2))
        bar.add_row(ProgressBar(progress.total, progress.done, width=_WIDTH), str(progress))
        self._update(bar, transient=True)
        if progress.done == progress.total:
            self.close()

    def _update(self, shown: RenderableType, transient: bool) -> None:
        if self._live and self._live.transient != transient:  # training stopped early, and the gate follows
            self.close()
        if self._live is None:
            redirects = not self._console.stderr
            self._live = Live(console=self._console, auto_refresh=False, transient=transient, redirect_stdout=redirects)
            self._live.start()
        self._live.update(shown, refresh=True)


def panel(progress: "Progress", trend: Trend) -> RenderableType:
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
