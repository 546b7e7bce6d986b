"""Settings before validation, each remembering where it was written."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pawl.errors import InputError
from pawl.json_text import HALF_A_CHARACTER

Key = tuple[Any, ...]
"""The way to a setting: `("rewards", 0, "weight")`."""


@dataclass(frozen=True, slots=True)
class Origin:
    place: str | None
    """For messages: `config.yaml:14`, or the override."""
    folder: Path
    """What a path written there is relative to."""
    text: str | None = None
    """The value as typed, for a setting that turns out to want text and not what YAML made of it."""


@dataclass(frozen=True, slots=True)
class Draft:
    values: Any
    origins: dict[Key, Origin] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key, text in _texts(self.values, ()):
            require_whole_characters(text, dotted(key) or "This", self.origin(key).place if self.origins else None)

    def origin(self, key: Key) -> Origin:
        """Where `key` was written, or else the nearest thing that holds it."""
        return self.origins[key] if key in self.origins or not key else self.origin(key[:-1])

    def get(self, key: Key) -> Any:
        value = self.values
        for part in key:
            try:
                value = value[part] if isinstance(value, dict | list) else None
            except (LookupError, TypeError):
                return None
        return value

    def put(self, key: Key, value: Any) -> None:
        self.get(key[:-1])[key[-1]] = value


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def require_whole_characters(text: str, name: str, place: str | None) -> None:
    """An escape, or an argument that is not UTF-8, can give half of one, which pydantic and paths crash on."""
    if half := HALF_A_CHARACTER.search(text):
        raise InputError(f"{name} holds half of a character ({half[0]!a}). Retype it.", place)


def _texts(value: Any, key: Key) -> Iterator[tuple[Key, str]]:
    """Every string in `value`. A name comes with the key of the mapping that holds it."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(part, key)
            yield from _texts(item, (*key, part))
