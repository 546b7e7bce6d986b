"""Checkpoints: each is an adapter folder, with the optimiser's state and the run's state beside the weights."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from pawl.errors import InputError
from pawl.files import staged_folder
from pawl.types import AutoRate

log = logging.getLogger(__name__)


OPTIMIZER_FILE = "optimizer.safetensors"
_STATE_FILE = "state.json"
BEST_FILE = "best.safetensors"
"""The adapter that has done best on the watch rows, if that is an earlier one."""
TRAINING_FILES = (OPTIMIZER_FILE, _STATE_FILE, BEST_FILE)


@dataclass(frozen=True)
class WatchState:
    """What the watch rows have shown, and what training has done since they were last scored."""

    best_step: int | None = None
    best_score: float | None = None
    scored_by: str | None = None
    """A hash of the settings and the code behind that score."""
    best_reward: float | None = None
    """The highest mean training reward between two scores."""
    progress_step: int = 0
    """When either was last beaten."""
    scores_since_progress: int = 0
    steps: int = 0
    work: float = 0.0
    """Of those steps, in times that the watch rows could have been scored."""
    reward_sum: float = 0.0
    rewards: int = 0

    def after_step(self, work: float, rewards: Sequence[float]) -> "WatchState":
        paid = replace(self, reward_sum=self.reward_sum + sum(rewards), rewards=self.rewards + len(rewards))
        return replace(paid, steps=self.steps + 1, work=self.work + work)


@dataclass(frozen=True)
class TrainState:
    """Where a run stands. The learning rate, the order of rows and every seed follow from it."""

    step: int = 0
    """Steps completed."""
    next_draw: int = 0
    auto_rate: AutoRate = field(default_factory=AutoRate)
    idle_steps: int = 0
    """Steps in a row that had nothing to learn from."""
    first_reward: float | None = None
    is_later_round: bool = False
    """Of `pawl improve`, where ties may mean that the task is mastered."""
    watched_step: int | None = None
    """The last step that was scored on the watch rows."""
    watch: WatchState = WatchState()
    stopped: str | None = None
    """Why training ended early."""
    collapsed: bool = False
    log_sizes: dict[str, int] = field(default_factory=dict)
    reward_span: list[float] = field(default_factory=list)
    """The lowest and the highest reward so far."""
    unlogged: dict[str, Any] | None = None
    """The last step's metrics, if the log could not take them."""

    @property
    def has_nothing_to_lose(self) -> bool:
        """No step has scored an answer, or learnt anything."""
        return self.first_reward is None and self.idle_steps == self.step


def checkpoint_folders(root: Path) -> list[Path]:
    """Oldest first."""
    return sorted(root.glob("step-" + "[0-9]" * 6 + "*"), key=lambda folder: (len(folder.name), folder.name))


def save_checkpoint(root: Path, state: TrainState, write: Callable[[Path], None], keep: int | None) -> None:
    """`write` puts the adapter and the optimiser in a folder. Older checkpoints go only once this one is whole."""
    with staged_folder(root / f"step-{state.step:06d}") as folder:
        write(folder)
        stored = {"position": asdict(state), "sha256": {file.name: _digest(file) for file in folder.iterdir()}}
        (folder / _STATE_FILE).write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")
    for old in checkpoint_folders(root)[: -keep if keep else 0]:
        shutil.rmtree(old)


def newest_checkpoint(root: Path, is_needed: bool = True) -> tuple[Path, TrainState] | None:
    """The newest whole one. Damaged ones after it are set aside, as the run will pass their steps again."""
    damaged: list[Path] = []
    for folder in reversed(checkpoint_folders(root)):
        found = _read(folder)
        if isinstance(found, Path):
            damaged.append(found)
            continue
        for file in damaged:
            name = file.parent.name
            log.warning("%s is damaged, in %s. The newest whole checkpoint is %s.", name, file, folder.name)
            aside = root / f"damaged-{name}"
            shutil.rmtree(aside, ignore_errors=True)
            file.parent.rename(aside)
        return folder, found
    if damaged and is_needed:
        fix = "Restore one, or start again in another run.dir."
        raise InputError(f"Every checkpoint is damaged, the newest in this file. {fix}", str(damaged[0]))
    return None


def last_whole_checkpoint(root: Path) -> tuple[Path, TrainState] | None:
    """The one that a resume would take. This changes nothing on the disk."""
    read = ((folder, _read(folder)) for folder in reversed(checkpoint_folders(root)))
    return next(((folder, state) for folder, state in read if isinstance(state, TrainState)), None)


def _read(folder: Path) -> TrainState | Path:
    """Or the file that is damaged."""
    try:
        stored = json.loads((folder / _STATE_FILE).read_bytes())
        for name, digest in stored["sha256"].items():
            if not (folder / name).is_file() or _digest(folder / name) != digest:
                return folder / name
        return TypeAdapter(TrainState).validate_python(stored["position"], extra="forbid")
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return folder / _STATE_FILE


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
