"""The ways in which a command ends badly, and warnings that are given once."""

import difflib
import logging
from collections.abc import Hashable, Iterable


class PawlError(Exception):
    """A failure that pawl can explain. The terminal shows its message and no traceback."""

    exit_code = 1


class InputError(PawlError):
    """Bad input, found before anything started. The message gives the cause and the fix."""

    exit_code = 2

    def __init__(self, message: str, place: str | None = None) -> None:
        super().__init__(f"{place}  {message}" if place else message)


class RunError(PawlError):
    """A run that started and cannot go on."""


class CannotLearn(RunError):
    """The settings of training are the likely cause, and others may work."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the choice closest to `word`. Empty if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


class WarnOnce:
    """Logs the first warning of each kind. One that is silenced, as during an audit, is not the first."""

    def __init__(self, log: logging.Logger) -> None:
        self._log, self._given = log, set[Hashable]()

    def __call__(self, message: str, *arguments: object, kind: Hashable = None) -> None:
        if kind not in self._given and self._log.isEnabledFor(logging.WARNING):
            self._given.add(kind)
            self._log.warning(message, *arguments)
