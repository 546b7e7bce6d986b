"""`section.key=value` arguments."""

import re
from pathlib import Path
from typing import Any

from pawl.config.draft import Draft, Key, Origin, dotted, require_whole_characters
from pawl.config.yaml_text import MAX_DEPTH, parse_yaml
from pawl.errors import InputError

_MAY_HOLD_A_SECRET = re.compile(r"(token|key|secret|password)\W*[=:]", re.IGNORECASE)


def apply_override(draft: Draft, override: str) -> None:
    if not isinstance(override, str):
        raise InputError(
            f'Pass each override as a string, such as "train.max_steps=10", not a {type(override).__name__}.'
        )
    name, equals, text = override.partition("=")
    place = f"{name}=..." if len(text) > 40 or (equals and _MAY_HOLD_A_SECRET.search(override)) else override
    place = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in place)
    parts = name.strip().split(".")
    if not equals or not all(parts) or len(parts) > MAX_DEPTH:
        raise InputError("This is not an override. Write section.key=value, such as train.max_steps=10.", place)

    origin = Origin(place, Path.cwd(), text)
    require_whole_characters(override, "This", place)
    key = _make_room(draft, parts, origin)
    value = _parse_value(text, place)
    if len(key) + max(map(len, value.origins), default=0) > MAX_DEPTH:
        raise InputError(f"This nests more than {MAX_DEPTH} levels deep. Simplify it.", place)
    draft.put(key, value.values)
    for replaced in [old for old in draft.origins if old[: len(key)] == key]:
        del draft.origins[replaced]
    draft.origins.update({key + inner: written for inner, written in value.origins.items()} | {key: origin})


def _parse_value(text: str, place: str) -> Draft:
    """What YAML makes of `text`, unless it is prose that YAML would cut at a `#`, split at a `:` or refuse."""
    bracketed_or_quoted = text.lstrip().startswith(("[", "{", '"', "'"))
    try:
        value = parse_yaml(text, lambda _: place, Path.cwd())
    except InputError:
        return Draft(text)
    is_bare_literal = not isinstance(value.values, str | list | dict) and value.origins[()].text == text.strip()
    return value if bracketed_or_quoted or is_bare_literal or not text else Draft(text)


def _make_room(draft: Draft, parts: list[str], origin: Origin) -> Key:
    """The key that `parts` spell, with the sections and lists on the way to it created."""
    key: Key = ()
    for part in parts:
        is_index = re.fullmatch(r"[0-9]{1,9}", part)
        if draft.get(key) is None:
            draft.put(key, [] if is_index else {})
            draft.origins[key] = origin
        holder: Any = draft.get(key)
        if isinstance(holder, dict):
            key = (*key, part)
        elif not isinstance(holder, list):
            raise InputError(f"{dotted(key)} is a single value, so it has no {part}.", origin.place)
        elif is_index and int(part) <= len(holder):
            if int(part) == len(holder):
                holder.append(None)
            key = (*key, int(part))
        else:
            fix = f"Follow it with a position counted from 0; {dotted(key)}.{len(holder)} adds an entry."
            raise InputError(f"{dotted(key)} is a list of {len(holder)}. {fix}", origin.place)
    return key
