"""Making the paths in a config absolute, each from the folder that it was written in."""

# Unlike pathlib, os.path does not raise on text that cannot be a path, such as a pasted template.
# ruff: noqa: PTH111, PTH112, PTH113

import os
import re
from collections.abc import Iterator

from pawl.config.draft import Draft, Key, dotted
from pawl.errors import InputError

CODE_IN_A_FILE = re.compile(r"(?P<file>[^\n{]+\.py):(?P<name>[\w.]*)")
_NOT_A_HUB_NAME = re.compile(r"^[./~]|\\|/.*/|/$")


def resolve_paths(draft: Draft) -> Iterator[InputError]:
    """Rewrites the paths in place, and yields an error for each model folder or chat template that is missing."""

    def written(*keys: Key) -> Iterator[tuple[Key, str]]:
        return ((key, text) for key in keys if isinstance(text := draft.get(key), str) and text)

    def absolute(key: Key, text: str) -> str:
        if "\0" in text:
            raise InputError(
                f"{dotted(key)} holds a NUL character, which no path can. Retype it.", draft.origin(key).place
            )
        return os.path.normpath(draft.origin(key).folder / os.path.expanduser(text))

    def items(*key: str) -> list[Key]:
        return [(*key, index) for index in range(len(found))] if isinstance(found := draft.get(key), list) else []

    entries = [*items("rewards"), *items("gate", "metrics")]
    files = [(*entry, name) for entry in entries for name in ("schema", "data")]
    for key, text in written(("data", "train"), ("data", "eval"), ("sft", "data"), ("run", "dir"), *files):
        if "://" not in text:
            draft.put(key, absolute(key, text))

    code = [(*entry, name) for entry in entries for name in ("use", "to_reward")]
    code += [("env", "use"), *items("env", "tools"), *((*task, "prompt") for task in items("env", "tasks"))]
    for key, text in written(*code):
        if found := CODE_IN_A_FILE.fullmatch(text):
            draft.put(key, f"{absolute(key, found['file'])}:{found['name']}")

    local = [(*chat, "model") for chat in (*entries, ("env", "counterpart")) if not draft.get((*chat, "url"))]
    for key, text in written(("model", "name"), ("model", "adapter"), *local):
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
