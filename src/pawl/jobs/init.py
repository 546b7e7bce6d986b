"""`pawl init`: a working project to start from."""

import importlib
import json
import pkgutil
from importlib.resources import files
from pathlib import Path

from pawl import examples
from pawl.errors import InputError, did_you_mean
from pawl.files import write_text
from pawl.jobs.schema import schema

_SCHEMA = ".config.schema.json"

EXAMPLES = sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(examples.__path__) if module.ispkg)


def init(example: str, directory: str | Path) -> Path:
    """Write the example's config, code and generated data into `directory`. Returns the config's path."""
    if example not in EXAMPLES:
        raise InputError(
            f'There is no example "{example}".{did_you_mean(example, EXAMPLES)} Choose from: {", ".join(EXAMPLES)}.'
        )
    package, directory = importlib.import_module(f"{examples.__name__}.{example.replace('-', '_')}"), Path(directory)
    contents = {
        file.name: file.read_text(encoding="utf-8")
        for file in files(package).iterdir()
        if file.is_file() and not file.name.startswith(("_", "."))
    }
    for name, rows in package.data().items():
        contents[name] = "".join(json.dumps(row) + "\n" for row in rows)
    contents[_SCHEMA] = json.dumps(schema(), indent=2) + "\n"
    contents["config.yaml"] = f"# yaml-language-server: $schema={_SCHEMA}\n{contents['config.yaml']}"
    if taken := [name for name in contents if (directory / name).exists()]:
        raise InputError(f"There is a {taken[0]} here already. Name a new folder.", str(directory))
    try:
        for name, text in contents.items():
            write_text(directory / name, text)
    except OSError as error:
        raise InputError(f"Cannot write here: {error.strerror}. Name another folder.", str(directory)) from None
    return directory / "config.yaml"
