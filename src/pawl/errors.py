"""The ways in which a command ends badly. Each has an exit code and a message written for the user."""

import difflib
from collections.abc import Iterable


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


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the choice closest to `word`. Empty if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""
