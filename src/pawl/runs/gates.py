"""`gates.jsonl`: each verdict that `pawl gate` gave on a model of a run, with the two models that it compared."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from filelock import FileLock

from pawl.evaluation.verdict import Verdict
from pawl.files import write_text
from pawl.runs.folder import RunFolder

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
    path = run.path / GATES_FILE
    with FileLock(run.path / ".looks.lock"):
        earlier = path.read_text(encoding="utf-8") if path.exists() else ""
        write_text(path, earlier + json.dumps(record.to_json()) + "\n")
