"""From a YAML file and `section.key=value` overrides to a checked Config whose paths are absolute, and back."""

# Unlike pathlib, os.path does not raise on text that cannot be a path, such as a pasted template.
# ruff: noqa: PTH111, PTH112, PTH113
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from pawl.config.messages import FILL_IN, TOOLS, by_setting, explain, sections, tool_of, unfilled
from pawl.config.raw import MAX_DEPTH, Key, Origin, RawConfig, dotted, format_yaml, parse_yaml, require_whole_characters
from pawl.config.schema import Config
from pawl.errors import InputError
from pawl.files import read_text, user_path

MAX_ERRORS_SHOWN = 10

ConfigSource = str | Path | Mapping[str, Any] | Config


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """The settings with every path absolute, and `run.name` and `run.dir` filled in."""
    return checked(*read_source(source), overrides)


def read_source(source: ConfigSource) -> tuple[RawConfig, str]:
    """The settings as they were written, and the run's default name."""
    if not isinstance(source, str | Path):
        return RawConfig(as_plain(source), {(): Origin(None, Path.cwd())}), "run"
    path = user_path(source).absolute()
    raw = read_raw(path)
    tool = tool_of(raw.values) or ""
    if tool in TOOLS:
        fix = f"Translate it first:\n  pawl convert {shlex.quote(str(source))} --from {tool} > NEW.yaml"
        raise InputError(f"This is a config for {TOOLS[tool]}. {fix}", path.name)
    return raw, path.stem


def run_folder(raw: RawConfig, name: str, overrides: Sequence[str]) -> Path:
    """Where the run is, whether or not the other settings are whole."""
    own = RawConfig({"model": {"name": "any"}, "run": raw.values.get("run")}, raw.origins)
    return checked(own, name, [one for one in overrides if re.match(r"\s*run[.=]", str(one))]).run_dir


def checked(raw: RawConfig, name: str, overrides: Sequence[str]) -> Config:
    for override in overrides:
        apply_override(raw, override)
    _require_filled_in(raw)
    _fill_empty_sections(raw)
    _keep_text_as_typed(raw)
    _name_the_run(raw, name)

    errors = list(resolve_paths(raw))
    try:
        config = Config.model_validate(raw.values)
    except ValidationError as failure:
        errors += explain(failure, raw)
    if errors:
        more = [f"... and {len(errors) - MAX_ERRORS_SHOWN} more."] if len(errors) > MAX_ERRORS_SHOWN else []
        raise InputError("\n".join([*map(str, errors[:MAX_ERRORS_SHOWN]), *more]))
    return config


def dump_config(config: Config) -> str:
    """YAML that holds every setting, and that `load_config` reads back to an equal Config."""
    return format_yaml(as_plain(config))


def read_raw(path: Path) -> RawConfig:
    text = read_text(path)
    if pasted := re.search(r"^ *(?:- )?(?:\w+:|-)?\xa0", text, re.MULTILINE):  # YAML would take it for a letter
        line = text.count("\n", 0, pasted.end()) + 1
        raise InputError("This line has a no-break space. Retype it as a plain space.", f"{path.name}:{line}")
    raw = parse_yaml(text, lambda line: f"{path.name}:{line}", path.parent.resolve())
    if not isinstance(raw.values, dict):
        raise InputError("This holds no settings. A config starts like `model: {name: owner/name}`.", path.name)
    return raw


def as_plain(value: Any) -> Any:
    """A copy made of what YAML can hold."""
    if isinstance(value, BaseModel):
        value = value.model_dump(by_alias=True)
    if isinstance(value, Mapping):
        return {name: as_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _require_filled_in(raw: RawConfig) -> None:
    """`pawl convert` marks what only the user can supply."""
    errors = [
        InputError(
            f"{dotted(key)} is still to be filled in: {raw.get(key).removeprefix(FILL_IN)}.", raw.origin(key).place
        )
        for key in unfilled(raw.values)
    ]
    if errors:
        raise InputError("\n".join(map(str, errors)))


def _fill_empty_sections(raw: RawConfig) -> None:
    for name in (*sections(), "env", "rewards"):
        if raw.values.get(name) is None:
            raw.values[name] = [] if name == "rewards" else {}


def _keep_text_as_typed(raw: RawConfig) -> None:
    """Where a setting wants text and YAML saw something else, as in `revision: 1e10`, go back to what was typed."""
    try:
        Config.model_validate(raw.values)
    except ValidationError as failure:
        for key, errors in by_setting(failure).items():
            key = key if key in raw.origins else key[:-1]  # a single value may stand for a list of one
            typed = raw.origin(key).text
            if typed and raw.get(key) is not None and any(e["type"] in ("string_type", "path_type") for e in errors):
                raw.put(key, typed)


def _name_the_run(raw: RawConfig, default: str) -> None:
    run = raw.values["run"]
    if isinstance(run, dict):
        run["name"] = run.get("name") or default
        run["dir"] = run.get("dir") or str(raw.origin(()).folder / "runs" / str(run["name"]))


_MAY_HOLD_A_SECRET = re.compile(r"(token|key|secret|password)\W*[=:]", re.IGNORECASE)


def apply_override(raw: RawConfig, override: str) -> None:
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
    key = _make_room(raw, parts, origin)
    value = _parse_value(text, place)
    if len(key) + max(map(len, value.origins), default=0) > MAX_DEPTH:
        raise InputError(f"This nests more than {MAX_DEPTH} levels deep. Simplify it.", place)
    raw.put(key, value.values)
    for replaced in [old for old in raw.origins if old[: len(key)] == key]:
        del raw.origins[replaced]
    raw.origins.update({key + inner: written for inner, written in value.origins.items()} | {key: origin})


def _parse_value(text: str, place: str) -> RawConfig:
    """What YAML makes of `text`, unless it is prose that YAML would cut at a `#`, split at a `:` or refuse."""
    bracketed_or_quoted = text.lstrip().startswith(("[", "{", '"', "'"))
    try:
        value = parse_yaml(text, lambda _: place, Path.cwd())
    except InputError:
        return RawConfig(text)
    is_bare_literal = not isinstance(value.values, str | list | dict) and value.origins[()].text == text.strip()
    return value if bracketed_or_quoted or is_bare_literal or not text else RawConfig(text)


def _make_room(raw: RawConfig, parts: list[str], origin: Origin) -> Key:
    """The key that `parts` spell, with the sections and lists on the way to it created."""
    key: Key = ()
    for part in parts:
        is_index = re.fullmatch(r"[0-9]{1,9}", part)
        if raw.get(key) is None:
            raw.put(key, [] if is_index else {})
            raw.origins[key] = origin
        holder: Any = raw.get(key)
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


CODE_IN_A_FILE = re.compile(r"(?P<file>[^\n{]+\.py):(?P<name>[\w.]*)")
_NOT_A_HUB_NAME = re.compile(r"^[./~]|\\|/.*/|/$")


def resolve_paths(raw: RawConfig) -> Iterator[InputError]:
    """Rewrites the paths in place, and yields an error for each model folder or chat template that is missing."""

    def written(*keys: Key) -> Iterator[tuple[Key, str]]:
        return ((key, text) for key in keys if isinstance(text := raw.get(key), str) and text)

    def absolute(key: Key, text: str) -> str:
        if "\0" in text:
            raise InputError(
                f"{dotted(key)} holds a NUL character, which no path can. Retype it.", raw.origin(key).place
            )
        return os.path.normpath(raw.origin(key).folder / os.path.expanduser(text))

    def items(*key: str) -> list[Key]:
        found = raw.get(key)
        return [(*key, index) for index in range(len(found))] if isinstance(found, list) else []

    entries = [*items("rewards"), *items("gate", "metrics")]
    files = [(*entry, name) for entry in entries for name in ("schema", "data")]
    for key, text in written(("data", "train"), ("data", "eval"), ("sft", "data"), ("run", "dir"), *files):
        if "://" not in text:
            raw.put(key, absolute(key, text))

    code = [(*entry, name) for entry in entries for name in ("use", "to_reward")]
    code += [("env", "use"), *items("env", "tools"), *((*task, "prompt") for task in items("env", "tasks"))]
    code += [("train", "callbacks"), *items("train", "callbacks"), ("train", "advantage"), ("train", "loss")]
    for key, text in written(*code):
        if found := CODE_IN_A_FILE.fullmatch(text):
            raw.put(key, f"{absolute(key, found['file'])}:{found['name']}")

    local = [(*chat, "model") for chat in (*entries, ("env", "counterpart")) if not raw.get((*chat, "url"))]
    for key, text in written(("model", "name"), ("model", "adapter"), *local):
        folder = absolute(key, text)
        if os.path.isdir(folder):
            raw.put(key, folder)
        elif _NOT_A_HUB_NAME.search(text):
            cause = f"{dotted(key)} must be a folder or a Hub name (owner/name), and there is no folder {folder}."
            yield InputError(cause, raw.origin(key).place)

    for key, text in written(("model", "chat_template")):
        if text in ("auto", "none"):
            continue
        file = absolute(key, text)
        if os.path.isfile(file):
            raw.put(key, file)
        else:
            cause = f"{dotted(key)} must be auto, none or a Jinja file, and there is no file {file}."
            yield InputError(cause, raw.origin(key).place)
