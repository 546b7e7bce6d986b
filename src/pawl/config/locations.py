"""Following pydantic's error locations, which name the branch of each union on the way, through the settings' types."""

from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, Tag

from pawl.config.draft import Key
from pawl.config.settings import Config


def follow(location: Key) -> tuple[Key, list[str]]:
    """The key as the user knows it, and the settings of the innermost section on the way to it."""
    key: Key = ()
    kind: Any = Config
    settings: dict[str, Any] = {}
    for part in location:
        branches = list(_branches(kind))
        if len(branches) > 1:
            tagged = (kind for tag, kind in branches if tag == part)
            named = (kind for _, kind in branches if getattr(kind, "__name__", "?") in str(part))
            kind = next(tagged, None) or next(named, Any)
            continue
        kind = branches[0][1]
        if fields := _fields(kind):
            settings, kind = fields, fields.get(str(part), Any)
        else:
            kind = (get_args(kind) or (Any,))[-1]  # the items of a list, or the values of a dict
        key = (*key, part)
    return key, list(settings)


def sections() -> dict[str, list[str]]:
    """The names of the settings in each top-level section that always has the same ones."""
    return {name: list(fields) for name, kind in _fields(Config).items() if (fields := _fields(kind))}


def _fields(kind: Any) -> dict[str, Any]:
    if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel):
        return {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
    return {}


def _branches(kind: Any, tag: str | None = None) -> Iterator[tuple[str | None, Any]]:
    if get_origin(kind) is Annotated:
        inner, *notes = get_args(kind)
        yield from _branches(inner, next((note.tag for note in notes if isinstance(note, Tag)), tag))
    elif get_origin(kind) in (Union, UnionType):
        for member in get_args(kind):
            if member is not NoneType:
                yield from _branches(member, tag)
    else:
        yield tag, kind
