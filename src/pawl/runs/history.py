"""Which rows a saved model was trained on, as far as its run folder tells."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pawl.data.splits import prompt_key
from pawl.episode import Row
from pawl.files import user_path
from pawl.runs.folder import RunFolder

_PROMPT_KEY = re.compile(rb'"prompt_key": "((?:[0-9a-f]{2})+)"')


def trained_on(model: str | Path, rows: Sequence[Row]) -> list[Row]:
    """Those of `rows` whose prompt is in the rollouts of `model`'s run. Empty if it is not in a run folder."""
    seen = {key for file in _rollout_files(user_path(model).resolve()) for key in _prompts(file)}
    return [row for row in rows if prompt_key(row) in seen]


def _rollout_files(folder: Path) -> Iterator[Path]:
    """`folder` may be a run, its `adapter/` or `model/`, or a checkpoint. The runs that it started from count too."""
    seen = set()
    while folder.is_dir():
        run = next((path for path in (folder, *folder.parents[:2]) if RunFolder(path).manifest), None)
        if run is None or run in seen:
            return
        seen.add(run)
        yield from (*run.glob("rollouts.jsonl"), *run.glob("rounds/*/rollouts.jsonl"))
        folder = Path(RunFolder(run).read_settings().get("model", {}).get("adapter") or run)


def _prompts(file: Path) -> Iterator[bytes]:
    """A long run has gigabytes of lines, and some may be torn, so they are searched and not parsed."""
    with file.open("rb") as lines:
        for line in lines:
            yield from (bytes.fromhex(key.decode()) for key in _PROMPT_KEY.findall(line))
