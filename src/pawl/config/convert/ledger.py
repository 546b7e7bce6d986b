"""A translation in progress: what the file says, what has been written, and what became of each key."""

import difflib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pawl.config.draft import Draft, Key, dotted
from pawl.errors import InputError

_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Carried:
    settings: tuple[str, ...]


@dataclass(frozen=True)
class Left:
    reason: str
    matters: bool = True
    """Whether the run may come out differently for the lack of it."""


class Ledger:
    """Keys are asked for by name: their dotted path, or another that `call` has given them."""

    def __init__(self, source: Draft, tool: str) -> None:
        self.source, self.tool = source, tool
        self.defaults: dict[str, Any] = {}
        self.written: dict[str, Any] = {}
        """By `section.key`."""
        self.sources: dict[str, list[Key]] = {}
        """What each written setting was made from. Nothing, for a default."""
        self.fates: dict[Key, Carried | Left] = {}
        self.notes: list[str] = []
        self._names: dict[str, Key] = {}
        self._looked_for: set[Key] = set()

    def call(self, name: str, path: str) -> None:
        """From now on `name` means the key at `path`, if that is set."""
        if self.has(path):
            key = self.key(path)
            self.leave(f"{dotted(key)} overrides it.", name, matters=False)
            self._names[name] = key

    def key(self, name: str) -> Key:
        first, *rest = name.split(".")
        return (*self._names.get(first, (first,)), *(int(part) if part.isdecimal() else part for part in rest))

    def has(self, name: str) -> bool:
        self._looked_for.add(key := self.key(name))
        return self.source.get(key) is not None

    def get(self, name: str) -> Any:
        return self.source.get(self.key(name)) if self.has(name) else self.defaults.get(name)

    def number(self, name: str) -> float:
        """0 if it has no value. A whole number stays an int."""
        try:
            number = float(value := self.get(name) or 0)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or value is True:
            raise self.error(name, "must be a number.")
        return int(number) if number.is_integer() else number

    def is_on(self, name: str) -> bool:
        """The other tools read YAML 1.1, where `yes` and `off` are switches."""
        if (switch := _SWITCHES.get(str(self.get(name) or False).lower())) is None:
            raise self.error(name, "must be true or false.")
        return switch

    def text(self, name: str) -> str:
        """As typed, since a revision such as 1e10 is no number."""
        if isinstance(value := self.get(name), list | dict):
            raise self.error(name, "must be text.")
        return (self.has(name) and self.source.origin(self.key(name)).text) or ("" if value is None else str(value))

    def items(self, name: str) -> list[Any]:
        """A single value stands for a list of one."""
        value = self.get(name)
        return value if isinstance(value, list) else [] if value is None else [value]

    def mapping(self, name: str) -> Mapping[Any, Any]:
        if not isinstance(value := self.get(name) or {}, dict):
            raise self.error(name, "must be a mapping (key: value).")
        return value

    def put(self, setting: str, value: Any, *names: str) -> None:
        """Write `setting`, which was made from the keys that `names` mean."""
        keys = [self.key(name) for name in names if self.has(name)]
        self.written[setting], self.sources[setting] = value, [*self.sources.get(setting, ()), *keys]
        for key in keys:
            earlier = self.fates.get(key)
            self.fates[key] = Carried((*(earlier.settings if isinstance(earlier, Carried) else ()), setting))

    def leave(self, reason: str, *names: str, matters: bool = True) -> None:
        self.fates |= {self.key(name): Left(reason, matters) for name in names if self.has(name)}

    def error(self, name: str, problem: str) -> InputError:
        return InputError(f"{dotted(key := self.key(name))} {problem}", self.source.origin(key).place)

    def meant(self, key: Key) -> str | None:
        """The name that was looked for in vain, if `key` or a section that holds it seems to misspell one."""
        for depth, part in enumerate(map(str, key)):
            is_passed_on = key[:depth][-1:] == ("trainer_kwargs",)  # by Oumi, so it is looked for under TRL's name
            names = self._looked_for_in(() if is_passed_on else key[:depth])
            if is_passed_on or part not in names:
                unset = [name for name in names if self.source.get((*key[:depth], name)) is None]
                alike = [name for name in unset if abs(len(name) - len(part)) <= 2]
                if close := difflib.get_close_matches(part, alike, n=1, cutoff=0.87):
                    return close[0]
        return None

    def _looked_for_in(self, holder: Key) -> set[str]:
        return {str(key[len(holder)]) for key in self._looked_for if key[: len(holder)] == holder and key != holder}

    def leaves(self, key: Key = ()) -> Iterator[Key]:
        """Every key of the file that holds no further keys."""
        value = self.source.get(key)
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict) and (value or not key):
            for part in value:
                yield from self.leaves((*key, part))
        else:
            yield key

    def fate(self, key: Key) -> Carried | Left | None:
        """Its own, or that of the nearest key that holds it."""
        return next((self.fates[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self.fates), None)
