"""Where a command's output goes, and how its failures and signals become exit codes."""

import io
import json
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, NoReturn

import typer
from rich.console import Console, RenderableType
from rich.table import Table

from pawl.cli.live import Reporter
from pawl.errors import PawlError
from pawl.jobs.progress import printable
from pawl.ranks.environment import is_follower

NEGATIVE_VERDICT = 3
"""The exit code when the gate does not promote, or the audit finds a fault."""

Show = Callable[[Mapping[str, Any], Iterable[RenderableType]], None]


class Terminated(KeyboardInterrupt):
    """SIGTERM, which a scheduler sends before it takes the machine. It is handled as Ctrl-C is."""


@contextmanager
def terminal(as_json: bool) -> Iterator[Show]:
    """Yields a function that shows the result, given both its forms."""
    output = io.StringIO() if is_follower() else sys.stdout  # under a launcher, rank 0 speaks for all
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
        logger.setLevel(logging.WARNING if is_follower() else logging.INFO)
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
    if is_follower():  # a launcher would take its exit code for a crash
        raise typer.Exit


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm and torchrun each send one
    raise Terminated
