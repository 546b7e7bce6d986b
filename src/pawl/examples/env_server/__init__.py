"""Answering the reports that a repair desk's server poses, after a warm start on the easy ones."""

import json

from pawl.examples.env_server.desk import pose

_SYSTEM = {
    "assign": "Send a plumber, electrician, locksmith or cleaner. Answer in JSON.",
    "locate": "Which floor is the fault on? Answer in JSON.",
}
_EACH = 32
_HELD_OUT_SEEDS = range(200)
"""pawl holds out the problems of the lowest seeds, so no demonstration may be one of them."""


def data() -> dict[str, list[dict[str, str]]]:
    rows: list[dict[str, str]] = []
    for task, system in _SYSTEM.items():
        held_out = {pose(task, "easy", seed)[0] for seed in _HELD_OUT_SEEDS}
        problems = dict(pose(task, "easy", seed) for seed in range(1000, 1200))
        reports = [report for report in problems if report not in held_out][:_EACH]
        rows += [{"system": system, "prompt": r, "completion": json.dumps(problems[r])} for r in reports]
    return {"demonstrations.jsonl": rows}
