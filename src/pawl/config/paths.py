"""Making the paths in a config absolute, each from the folder that it was written in."""

# Unlike pathlib, os.path does not raise on text that cannot be a path, such as a pasted template.
# ruff: noqa: PTH111, PTH112, PTH113

import os
import re
from collections.abc import Iterator

from pawl.config.draft import Draft, Key, dotted
from pawl.errors import InputError

_NOT_A_HUB_NAME = re.compile(r"^[./~]|\\|/.*/|/$")


def resolve_paths(draft: Draft) -> Iterator[InputError]:
    """Rewrites the paths in place, and yields an error for each model folder or chat template that is missing."""

    def written(*keys: Key) -> Iterator[tuple[Key, str]]:
        return ((key, text) for key in keys if isinstance(text := draft.get(key), str) and text)

    def absolute(key: Key, text: str) -> str:
        return os.path.normpath(draft.origin(key).folder / os.path.expanduser(text))

    lists = {key: draft.get(key) for key in (("rewards",), ("gate", "metrics"))}
    entries = [(*key, index) for key, items in lists.items() if isinstance(items, list) for index in range(len(items))]
    entry_files = [(*entry, name) for entry in entries for name in ("schema", "data")]

    for key, text in written(("data", "train"), ("data", "eval"), ("run", "dir"), *entry_files):
        if "://" not in text:
            draft.put(key, absolute(key, text))

    for key, text in written(*((*entry, "use") for entry in entries)):
        file, _, function = text.rpartition(":")
        if file.endswith(".py"):
            draft.put(key, f"{absolute(key, file)}:{function}")

    for key, text in written(("model", "name"), ("model", "adapter")):
        if os.path.isdir(folder := absolute(key, text)):
            draft.put(key, folder)
        elif _NOT_A_HUB_NAME.search(text):
            cause = f"{dotted(key)} must be a folder or a Hub name (owner/name), and there is no folder {folder}."
            yield InputError(cause, draft.origin(key).place)

    for key, text in written(("model", "chat_template")):
        if text in ("auto", "none"):
            continue
        if os.path.isfile(file := absolute(key, text)):
            draft.put(key, file)
        else:
            cause = f"{dotted(key)} must be auto, none or a Jinja file, and there is no file {file}."
            yield InputError(cause, draft.origin(key).place)
