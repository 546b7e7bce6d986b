"""The settings of a command that may resume a run: the saved ones, with what the user has changed since.

`run.json` keeps a hash of each value in the config as it was written. That tells an edit of the file from a value
that an earlier command overrode. Hashes, because an overridden value was never checked for secrets.
"""

import hashlib
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from pawl.config.draft import Draft
from pawl.config.load import ConfigSource, as_plain, checked, read_source, run_folder
from pawl.config.paths import resolve_paths
from pawl.config.settings import Config
from pawl.files import user_path
from pawl.runs.folder import RunFolder


@dataclass(frozen=True)
class Settings:
    config: Config
    written: dict[str, Any] | None
    """The hashes to keep. None if the run's own `config.yaml` was given, which says nothing of the user's file."""


def load_settings(source: ConfigSource, overrides: Sequence[str], resume: bool, command: str = "train") -> Settings:
    draft, name = read_source(source)
    resolved = deepcopy(draft)
    list(resolve_paths(resolved))  # what is missing is reported below, unless an override replaces it
    written = _hashed(resolved.values)
    run = RunFolder(run_folder(deepcopy(draft), name, overrides)) if resume else None
    folder = run and (run if command != "sft" and run.manifest else run.warm_start())
    if not (run and folder and folder.manifest and (saved := folder.read_settings())):
        return Settings(checked(draft, name, overrides), written)

    file = user_path(source).resolve() if isinstance(source, str | Path) else None
    is_own = file == folder.config.resolve()
    before = folder.manifest.get("written")
    if before is None:  # a stored run without the hashes: if the file may have been edited, all that it states counts
        is_in_place = saved.get("run", {}).get("dir") == str(run.path)
        is_untouched = file and is_in_place and file.stat().st_mtime <= folder.config.stat().st_mtime
        before = written if is_untouched else {}
    values = _stated(saved) if is_own else _merged(_stated(saved), before, resolved.values, written)
    values["run"] = (values.get("run") or {}) | {"dir": str(run.path)}
    return Settings(checked(Draft(values, draft.origins), name, overrides), None if is_own else written)


def _merged(saved: Any, before: Any, values: Any, now: Any) -> Any:
    """`saved`, with each of `values` whose hash went from `before` to another in `now`."""
    if before == now:
        return saved
    sides = (saved, before, now)
    if all(isinstance(side, list) and len(side) == len(saved) for side in sides):
        return list(map(_merged, saved, before, values, now))
    if not all(isinstance(side, dict) for side in sides) or before.get("use") != now.get("use"):
        return values
    merged = dict(saved)
    for key in {**before, **now}:
        if before.get(key) == now.get(key):
            continue
        if all(isinstance(side.get(key, {}), dict) for side in sides):
            merged[key] = _merged(saved.get(key, {}), before.get(key, {}), values.get(key, {}), now.get(key, {}))
        elif key in now:
            merged[key] = _merged(saved[key], before.get(key), values[key], now[key]) if key in saved else values[key]
        if key not in now and not (isinstance(before[key], dict) and merged.get(key)):
            merged.pop(key, None)
    return merged


def _hashed(value: Any) -> Any:
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _hashed(item) for key, item in value.items() if item is not None or key not in Config.model_fields}
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return list(map(_hashed, value))
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _stated(saved: dict[str, Any]) -> dict[str, Any]:
    """Less the defaults, which belong to one kind of reward or environment and would be in the way of another."""

    def stated(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(stated, value))
        if not isinstance(value, BaseModel):
            return as_plain(value)
        fields = type(value).model_fields.items()
        return {
            field.alias or name: stated(getattr(value, name))
            for name, field in fields
            if name == "use" or getattr(value, name) != field.default
        }

    try:
        return stated(Config.model_validate(saved))
    except ValidationError:  # which is explained when the result is checked
        return saved
