"""The user's Python files that a config names. Resuming says which of them have been edited."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pawl.config.paths import CODE_IN_A_FILE
from pawl.config.settings import Config


def code_hashes(config: Config) -> dict[str, str]:
    files = sorted({Path(name) for name in _files(config.model_dump(mode="json"))})
    return {str(file): hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()}


def _files(value: Any) -> Iterator[str]:
    if isinstance(value, str) and (found := CODE_IN_A_FILE.fullmatch(value)):
        yield found["file"]
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _files(item)
