"""Resuming a run: under which settings, whether it can, and from where.

`run.json` keeps a hash of each value in the config as it was written. That tells an edit of the file from a value
that an earlier command overrode. Hashes, because an overridden value was never checked for secrets.
"""

import hashlib
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from pawl.config.load import CODE_IN_A_FILE, ConfigSource, as_plain, checked, read_source, resolve_paths, run_folder
from pawl.config.raw import RawConfig
from pawl.config.schema import Config
from pawl.errors import InputError
from pawl.files import user_path
from pawl.runs.checkpoint import TrainState, newest_checkpoint
from pawl.runs.folder import RunFolder
from pawl.runs.logs import log_sizes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    config: Config
    written: dict[str, Any] | None
    """The hashes to keep. None if the run's own `config.yaml` was given, which says nothing of the user's file."""


def load_settings(source: ConfigSource, overrides: Sequence[str], resume: bool, command: str = "train") -> Settings:
    raw, name = read_source(source)
    resolved = deepcopy(raw)
    list(resolve_paths(resolved))  # what is missing is reported below, unless an override replaces it
    written = _hashed(resolved.values)
    run = RunFolder(run_folder(deepcopy(raw), name, overrides)) if resume else None
    folder = run and (run if command != "sft" and run.manifest else run.warm_start())
    if not (run and folder and folder.manifest and (saved := folder.read_settings())):
        return Settings(_with_the_warm_starts_rows(checked(raw, name, overrides)), written)

    file = user_path(source).resolve() if isinstance(source, str | Path) else None
    is_own = file == folder.config.resolve()
    before = folder.manifest.get("written")
    if before is None:  # a stored run without the hashes: if the file may have been edited, all that it states counts
        is_in_place = saved.get("run", {}).get("dir") == str(run.path)
        is_untouched = file and is_in_place and file.stat().st_mtime <= folder.config.stat().st_mtime
        before = written if is_untouched else {}
    values = _stated(saved) if is_own else _merged(_stated(saved), before, resolved.values, written)
    values["run"] = (values.get("run") or {}) | {"dir": str(run.path)}
    return Settings(checked(RawConfig(values, raw.origins), name, overrides), None if is_own else written)


def _with_the_warm_starts_rows(config: Config) -> Config:
    """If a warm start was trained with no rows set aside to watch, it has seen those that `auto` would take."""
    folder = RunFolder(config.run_dir).warm_start()
    stored = folder.read_settings() if config.sft and folder.manifest else {}
    if config.run.eval_steps == "auto" and stored.get("run", {}).get("eval_steps") == 0:
        return config.changed(run={"eval_steps": 0})
    return config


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


_START_ANEW = "To go on with a change, start a new run with model.adapter set to this folder."
_FIXED = (
    "model.name",
    "model.adapter",
    "model.quantize",
    "lora.r",
    "lora.alpha",
    "lora.target_modules",
    "train.seed",
    "sft",
    "sft.*",
)
_CONNECTIONS = ("*.url", "*.urls", "*.api_key_env", "*.retries", "sampling.timeout", "env.timeout")
"""How servers are reached, which a requeued job may well change."""
_MEMORY_SHARE = "sampling.gpu_memory_utilization"
"""It follows the machine. Runs that never used it hold 0.3, where a config that leaves it out gives `auto`."""
_REASONS_TO_STOP = ("run.stop_on_collapse", "run.patience")
_OF_A_WARM_START = ("model.", "lora.", "sft", "train.seed")


@dataclass(frozen=True)
class ResumePoint:
    checkpoint: Path | None
    state: TrainState
    outdates_verdict: bool = False
    """A setting that the gate depends on has changed."""
    is_restarted: bool = False
    """The checkpoint says that the run has stopped, and `state` does not."""


def find_resume_point(
    folder: RunFolder, config: Config, hashes: Mapping[str, str], revision: str | None, total_steps: int
) -> ResumePoint | None:
    """None if the run has to start from its beginning."""
    manifest = folder.manifest
    if not manifest or folder.failed_at_once():
        return None
    changed = check_resume(folder, config, hashes, revision)
    trained = manifest.get("steps", 0)
    found = newest_checkpoint(folder.checkpoints, is_needed=total_steps > trained)
    if trained > (found[1].step if found else 0) and total_steps <= trained:
        # No checkpoint has the end of training. The adapter is enough for the gate and the merge.
        ended = TrainState(trained, manifest["next_draw"], watched_step=trained, log_sizes=log_sizes(folder.path))
        found = folder.latest_adapter, replace(ended, reward_span=folder.reward_span)
    elif trained and found is None:
        raise InputError(f"This run finished training, and kept no checkpoint. {_START_ANEW}", str(folder.path))
    if found is None:
        log.info("There is no checkpoint, so the run starts again.")
        return None
    checkpoint, state = found
    if state.step > total_steps:
        cause = f"This run has taken {state.step} steps, and these settings allow {total_steps}."
        raise InputError(f"{cause} Raise train.max_steps.", str(folder.path))
    log.info("Resuming after step %d.", state.step)
    changed = [key for key in changed if not _is_incidental(key)]
    outdates_verdict = any(not key.startswith(("run.", "train.", "lora.")) for key in changed)
    is_restarted = bool(changed and state.stopped)  # the user may have removed the reason to stop
    if is_restarted:
        state = replace(state, stopped=None, collapsed=False, watch=replace(state.watch, scores_since_progress=0))
    return ResumePoint(checkpoint, replace(state, idle_steps=0) if changed else state, outdates_verdict, is_restarted)


def check_resume(
    folder: RunFolder, config: Config, hashes: Mapping[str, str], revision: str | None, also_fixed: Collection[str] = ()
) -> list[str]:
    """Report the settings that changed and return their keys. Refuse what the saved state cannot honour."""
    settings = config.model_dump(mode="json", by_alias=True)
    saved = dict(_flat(folder.read_settings() or settings))  # a kill can come between run.json and config.yaml
    changes = {
        key: f"{key} was {old!r} and is now {new!r}"
        for setting, value in _flat(settings)
        for key, old, new in _differences(setting, saved.get(setting, value), value)
        if folder.manifest["command"] != "sft" or key.startswith(_OF_A_WARM_START)
    }

    def refusal(cause: str) -> InputError:
        as_before = f" To resume as it was, give {folder.config} as the config." if changes else ""
        return InputError(f"{cause}{as_before} {_START_ANEW}", str(folder.path))

    for key, change in changes.items():
        # The demonstrations may have moved: their hash is what counts.
        if key != "sft.data" and _matches(key, (*_FIXED, *also_fixed)) and not _is_incidental(key):
            raise refusal(f"{change}, and a resumed run cannot change that.")
    for split, digest in hashes.items():
        if folder.manifest["data"][split] != digest:
            why = "".join(f"; {change}" for key, change in changes.items() if key.startswith(("data.", "run.eval")))
            raise refusal(f"The {split} rows are not those that this run began with{why}.")
    began_on = folder.manifest["model"]["revision"]
    if began_on and revision != began_on:
        raise refusal(f"The model is not the one that this run began on, which is model.revision {began_on}.")
    for file, digest in code_hashes(config).items():
        if folder.manifest.get("code", {}).get(file, digest) != digest:
            changes[file] = f"{file} has been edited"
    for change in changes.values():
        log.info("Changed: %s.", change)
    return list(changes)


def _is_incidental(key: str) -> bool:
    """Such a change neither outdates a verdict nor answers a reason to stop."""
    return _matches(key, (*_CONNECTIONS, _MEMORY_SHARE)) or (key.startswith("run.") and key not in _REASONS_TO_STOP)


def _matches(key: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _differences(key: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each by its narrowest key, such as `rewards.0.url`."""
    if isinstance(old, Mapping) and isinstance(new, Mapping) and _are_alike(old, new):
        for name in old:
            yield from _differences(f"{key}.{name}", old[name], new[name])
    elif _holds_sections(old) and _holds_sections(new) and len(old) == len(new):
        yield from _differences(key, dict(enumerate(old)), dict(enumerate(new)))
    elif old != new:
        yield key, old, new


def _are_alike(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> bool:
    """A kind of reward may have gained keys since the run was stored."""
    return old.keys() == new.keys() or ("use" in old and old.keys() < new.keys())


def _holds_sections(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def _flat(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "sft", "set" if settings.get("sft") else "unset"
    for section, content in settings.items():
        if isinstance(content, Mapping):
            yield from ((f"{section}.{key}", value) for key, value in content.items())
        elif content is not None:
            yield section, content


def code_hashes(config: Config) -> dict[str, str]:
    files = sorted({Path(name) for name in _files(config.model_dump(mode="json"))})
    return {str(file): hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()}


def _files(value: Any) -> Iterator[str]:
    if isinstance(value, str) and (found := CODE_IN_A_FILE.fullmatch(value)):
        yield found["file"]
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _files(item)
