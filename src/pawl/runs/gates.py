"""`gates.jsonl`: each verdict that `pawl gate` gave on a model of a run, with the two models that it compared."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from filelock import FileLock

from pawl.data.keys import likenesses, loose_key
from pawl.evaluation.verdict import Verdict
from pawl.files import read_text, write_text
from pawl.runs.folder import RunFolder, read_json
from pawl.types import Row

GATES_FILE = "gates.jsonl"


@dataclass(frozen=True)
class GateRecord:
    time: str
    candidate: str
    incumbent: str
    verdict: Verdict

    def to_json(self) -> dict[str, Any]:
        return {"time": self.time, "candidate": self.candidate, "incumbent": self.incumbent} | self.verdict.to_json()

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> Self:
        return cls(str(line["time"]), str(line["candidate"]), str(line["incumbent"]), Verdict.from_json(line))


def record_gate(run: RunFolder, record: GateRecord) -> None:
    """Unless that very verdict on those models is there."""
    path, line = run.path / GATES_FILE, json.dumps(record.to_json()) + "\n"
    with FileLock(run.path / ".looks.lock"):
        earlier = read_text(path) if path.exists() else ""
        if line.partition('"candidate"')[2] not in earlier:
            write_text(path, earlier + line)


def has_record(run: RunFolder, verdict: Verdict) -> bool:
    path = run.path / GATES_FILE
    return path.exists() and json.dumps(verdict.to_json()).removeprefix("{") in read_text(path)


def gated_among(rows: Sequence[Row], run: RunFolder) -> list[Row]:
    """Those that the run has been gated on. Rounds, and a stored run's gate, show only in their answers."""
    keys = {key for one in (read_json(run.looks) if run.looks.exists() else ()) for key in one["prompts"]}
    for file in (*run.path.glob("answers.jsonl"), *run.rounds.glob("*/answers.jsonl")):
        for line in file.read_bytes().splitlines():
            with suppress(ValueError, LookupError, TypeError):
                episode = json.loads(line)["before"]
                keys.add(loose_key(one["content"] for one in episode["messages"][: episode["opening"]]).hex()[:12])
    return [row for row in rows if any(key.hex()[:12] in keys for key in likenesses(row))]
