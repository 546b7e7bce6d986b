"""Which rows a saved model was trained on. Their hashes go wherever it goes, short of the Hub."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pawl.data.keys import likenesses, loose_key, prompt_key
from pawl.episode import Row
from pawl.files import user_path
from pawl.runs.checkpoints import checkpoint_folders
from pawl.runs.folder import RunFolder

HISTORY_FILE = "trained_on.txt"

_KEY = re.compile("^[0-9a-f]{32}$", re.MULTILINE)
_PROMPT_KEY = re.compile(rb'"prompt_key": "((?:[0-9a-f]{2})+)"')


def read_history(*models: str | Path | None) -> set[bytes]:
    """Each is a run, a folder inside one, or an export. A Hub name has no history."""
    return {key for model in filter(None, models) for key in _keys(user_path(model).resolve())}


def write_history(folder: Path, keys: Collection[bytes]) -> None:
    (folder / HISTORY_FILE).write_text("".join(f"{key.hex()}\n" for key in sorted(keys)), encoding="ascii")


def among(rows: Sequence[Row], history: set[bytes]) -> list[Row]:
    return [row for row in rows if history and not history.isdisjoint((prompt_key(row), *likenesses(row)))]


def _keys(folder: Path) -> Iterator[bytes]:
    run = RunFolder(folder)
    for holder in (folder, run.adapter, *reversed(checkpoint_folders(run.checkpoints))):
        if (file := holder / HISTORY_FILE).is_file():
            return map(bytes.fromhex, _KEY.findall(file.read_text(encoding="ascii", errors="replace")))
    return (key for file in _rollout_files(folder) for key in _logged(file))


def _rollout_files(folder: Path) -> Iterator[Path]:
    """For a stored model without the file: the logs of its run, and of the runs that it started from."""
    seen = set()
    while (run := RunFolder.holding(folder)) and run.path not in seen:
        seen.add(run.path)
        yield from (*run.path.glob("rollouts.jsonl"), *run.path.glob("rounds/*/rollouts.jsonl"))
        folder = Path(run.read_settings().get("model", {}).get("adapter") or run.path)


def _logged(file: Path) -> Iterator[bytes]:
    """A long run has gigabytes of lines, and some may be torn, so only one is parsed for each prompt."""
    seen = set[bytes]()
    with file.open("rb") as lines:
        for line in lines:
            for key in set(_PROMPT_KEY.findall(line)) - seen:
                seen.add(key)
                yield bytes.fromhex(key.decode())
                with suppress(ValueError, LookupError, TypeError):
                    episode = json.loads(line)
                    opening = episode["messages"][: episode["opening"]]
                    yield loose_key(message["content"] for message in opening)
                    yield loose_key(message["content"] for message in opening if message["role"] != "system")
