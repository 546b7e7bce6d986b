"""What differs between a run and the command that resumes it."""

import logging
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from pawl.config.settings import Config
from pawl.config.yaml_text import parse_yaml
from pawl.errors import InputError
from pawl.files import read_text
from pawl.runs.folder import RunFolder

log = logging.getLogger(__name__)

_FIXED = ("model.name", "model.adapter", "lora.r", "lora.alpha", "lora.target_modules", "train.seed")


def check_resume(
    folder: RunFolder, config: Config, hashes: Mapping[str, str], revision: str | None, also_fixed: Collection[str] = ()
) -> list[str]:
    """Report the settings that changed and return their keys. Refuse what the saved state cannot honour."""
    fix = "To carry on with the change, start a new run with model.adapter set to this folder."
    for split, digest in hashes.items():
        if folder.manifest["data"][split] != digest:
            raise InputError(f"The {split} rows are not those that this run began with. {fix}", str(folder.path))
    if (began_on := folder.manifest["model"]["revision"]) and revision != began_on:
        raise InputError(
            f"The model is not the one that this run began on. Set model.revision: {began_on}.", str(folder.path)
        )
    if not folder.config.exists():
        return []
    # Read as plain YAML: the files that it names may since have moved.
    saved = dict(
        _flat(parse_yaml(read_text(folder.config), lambda line: f"{folder.config}:{line}", folder.path).values)
    )
    changes = {
        key: f"{key} was {saved[key]!r} and is now {value!r}"
        for key, value in _flat(config.model_dump(mode="json", by_alias=True))
        if saved.get(key, value) != value
    }
    for key, change in changes.items():
        if any(fnmatchcase(key, pattern) for pattern in (*_FIXED, *also_fixed)):
            raise InputError(f"{change}, and a resumed run cannot change that. {fix}", str(folder.path))
    for change in changes.values():
        log.info("Changed: %s.", change)
    return list(changes)


def _flat(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for section, content in settings.items():
        if isinstance(content, Mapping):
            yield from ((f"{section}.{key}", value) for key, value in content.items())
        else:
            yield section, content
