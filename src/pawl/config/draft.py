"""Settings before validation, each remembering where it was written."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
