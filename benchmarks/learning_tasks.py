"""The learning benchmark's tasks. A target is a held-out score, from greedy answers."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pawl
from benchmarks import instructions, snips
from benchmarks.workloads import MODEL
from pawl.config.raw import format_yaml


@dataclass(frozen=True)
class Task:
    write: Callable[[Path, Path], Path]
    """Given a new folder and the SNIPS data, it writes a project and returns its config."""
    target: float
    steps: int


def _tickets(folder: Path, _: Path) -> Path:
    return pawl.init("tickets", folder)


def _tools(folder: Path, _: Path) -> Path:
    return pawl.init("tools", folder)


def _intents(folder: Path, source: Path) -> Path:
    snips.write_project(source, folder)
    return folder / "snips.yaml"


def _slots(folder: Path, source: Path) -> Path:
    def read(split: str) -> list[dict]:
        rows = []
        for intent in ("AddToPlaylist", "GetWeather", "PlayMusic"):
            for pieces in snips.read_requests(source, split, intent):
                slots = {piece["entity"]: piece["text"].strip() for piece in pieces if "entity" in piece}
                rows.append({"prompt": snips.text_of(pieces), "completion": json.dumps(slots), "intent": intent})
        random.Random(0).shuffle(rows)
        return rows

    train = read("train")
    config = {
        "data": {
            "train": "train.jsonl",
            "eval": "validate.jsonl",
            "eval_size": 200,
            "system": "Give the slots as JSON.",
        },
        "sft": {
            "data": "demonstrations.jsonl",
            "rows_per_step": 4,
            "learning_rate": 7e-4,
            "lr_scheduler_type": "linear",
        },
        "rewards": [{"use": "json", "column": "completion"}],
        "sampling": {"max_completion_length": 48},
        "train": {"prompts_per_step": 4},
        "gate": {"by": "intent"},
    }
    return _write(folder, config, demonstrations=train[:160], train=train[160:], validate=read("validate"))


def _instructions(folder: Path, _: Path) -> Path:
    config = {
        "data": {"train": "train.jsonl", "eval_size": 50},
        "rewards": [{"use": f"{instructions.__file__}:followed"}],
        "sampling": {"max_completion_length": 64},
        "train": {"prompts_per_step": 2},
        "gate": {"by": "first"},
    }
    return _write(folder, config, train=instructions.rows())


def _write(folder: Path, config: dict, **files: list[dict]) -> Path:
    folder.mkdir(parents=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "config.yaml").write_text(format_yaml({"model": {"name": MODEL}, **config}))
    return folder / "config.yaml"


TASKS = {
    "tickets": Task(_tickets, target=0.85, steps=60),
    "intents": Task(_intents, target=0.90, steps=60),
    "slots": Task(_slots, target=0.47, steps=24),
    "instructions": Task(_instructions, target=0.42, steps=24),
    "tools": Task(_tools, target=0.90, steps=12),
}
