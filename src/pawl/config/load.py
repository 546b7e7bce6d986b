"""From a YAML file and overrides to a checked Config, and back."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from pawl.config.draft import Draft, Origin, dotted
from pawl.config.hints import FILL_IN, TOOLS, tool_of, unfilled
from pawl.config.locations import sections
from pawl.config.overrides import apply_override
from pawl.config.paths import resolve_paths
from pawl.config.problems import by_setting, explain
from pawl.config.settings import Config
from pawl.config.yaml_text import format_yaml, parse_yaml
from pawl.errors import InputError
from pawl.files import read_text, user_path

MAX_ERRORS_SHOWN = 10

ConfigSource = str | Path | Mapping[str, Any] | Config


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """The settings with every path absolute, and `run.name` and `run.dir` filled in."""
    return checked(*read_source(source), overrides)


def read_source(source: ConfigSource) -> tuple[Draft, str]:
    """The settings as they were written, and the run's default name."""
    if not isinstance(source, str | Path):
        return Draft(as_plain(source), {(): Origin(None, Path.cwd())}), "run"
    path = user_path(source).absolute()
    draft = read_draft(path)
    if (tool := tool_of(draft.values) or "") in TOOLS:
        fix = f"Translate it first:\n  pawl convert {shlex.quote(str(source))} --from {tool} > NEW.yaml"
        raise InputError(f"This is a config for {TOOLS[tool]}. {fix}", path.name)
    return draft, path.stem


def run_folder(draft: Draft, name: str, overrides: Sequence[str]) -> Path:
    """Where the run is, whether or not the other settings are whole."""
    own = Draft({"model": {"name": "any"}, "run": draft.values.get("run")}, draft.origins)
    return checked(own, name, [one for one in overrides if re.match(r"\s*run[.=]", str(one))]).run_dir


def checked(draft: Draft, name: str, overrides: Sequence[str]) -> Config:
    for override in overrides:
        apply_override(draft, override)
    _require_filled_in(draft)
    _fill_empty_sections(draft)
    _keep_text_as_typed(draft)
    _name_the_run(draft, name)

    errors = list(resolve_paths(draft))
    try:
        config = Config.model_validate(draft.values)
    except ValidationError as failure:
        errors += explain(failure, draft)
    if errors:
        more = [f"... and {len(errors) - MAX_ERRORS_SHOWN} more."] if len(errors) > MAX_ERRORS_SHOWN else []
        raise InputError("\n".join([*map(str, errors[:MAX_ERRORS_SHOWN]), *more]))
    return config


def dump_config(config: Config) -> str:
    """YAML that holds every setting, and that `load_config` reads back to an equal Config."""
    return format_yaml(as_plain(config))


def read_draft(path: Path) -> Draft:
    text = read_text(path)
    if pasted := re.search(r"^ *(?:- )?(?:\w+:|-)?\xa0", text, re.MULTILINE):  # YAML would take it for a letter
        line = text.count("\n", 0, pasted.end()) + 1
        raise InputError("This line has a no-break space. Retype it as a plain space.", f"{path.name}:{line}")
    draft = parse_yaml(text, lambda line: f"{path.name}:{line}", path.parent.resolve())
    if not isinstance(draft.values, dict):
        raise InputError("This holds no settings. A config starts like `model: {name: owner/name}`.", path.name)
    return draft


def as_plain(value: Any) -> Any:
    """A copy made of what YAML can hold."""
    if isinstance(value, BaseModel):
        value = value.model_dump(by_alias=True)
    if isinstance(value, Mapping):
        return {name: as_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _require_filled_in(draft: Draft) -> None:
    """`pawl convert` marks what only the user can supply."""
    errors = [
        InputError(
            f"{dotted(key)} is still to be filled in: {draft.get(key).removeprefix(FILL_IN)}.", draft.origin(key).place
        )
        for key in unfilled(draft.values)
    ]
    if errors:
        raise InputError("\n".join(map(str, errors)))


def _fill_empty_sections(draft: Draft) -> None:
    for name in (*sections(), "env", "rewards"):
        if draft.values.get(name) is None:
            draft.values[name] = [] if name == "rewards" else {}


def _keep_text_as_typed(draft: Draft) -> None:
    """Where a setting wants text and YAML saw something else, as in `revision: 1e10`, go back to what was typed."""
    try:
        Config.model_validate(draft.values)
    except ValidationError as failure:
        for key, errors in by_setting(failure).items():
            key = key if key in draft.origins else key[:-1]  # a single value may stand for a list of one
            typed = draft.origin(key).text
            if typed and draft.get(key) is not None and any(e["type"] in ("string_type", "path_type") for e in errors):
                draft.put(key, typed)


def _name_the_run(draft: Draft, default: str) -> None:
    if isinstance(run := draft.values["run"], dict):
        run["name"] = run.get("name") or default
        run["dir"] = run.get("dir") or str(draft.origin(()).folder / "runs" / str(run["name"]))
