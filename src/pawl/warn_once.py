"""Warnings that would otherwise be repeated for every episode."""

import logging
from collections.abc import Hashable


class WarnOnce:
    """Logs the first warning of each kind. One that is silenced, as during an audit, is not the first."""

    def __init__(self, log: logging.Logger) -> None:
        self._log, self._given = log, set[Hashable]()

    def __call__(self, message: str, *arguments: object, kind: Hashable = None) -> None:
        if kind not in self._given and self._log.isEnabledFor(logging.WARNING):
            self._given.add(kind)
            self._log.warning(message, *arguments)
