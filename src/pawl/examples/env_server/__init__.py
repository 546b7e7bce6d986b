"""Answering the reports that a repair desk's server poses, after a warm start on easy ones."""

import json
from collections import Counter

from pawl.examples.env_server.desk import pose

_TASKS = {
    "assign": ("Send a plumber, electrician, locksmith or cleaner. Answer in JSON.", 18),
    "locate": ("Which floor is the fault on? Answer in JSON.", 2),
}
"""The system message, and how often each action is shown. GRPO would never find one that the warm start left rare."""


def data() -> dict[str, list[dict[str, str]]]:
    rows = []
    for task, (system, times) in _TASKS.items():
        # pawl holds out the problems of the lowest seeds.
        seen, shown = {pose(task, "easy", seed)[0] for seed in range(200)}, Counter[str]()
        for seed in range(1000, 1500):
            report, action = pose(task, "easy", seed)
            if report not in seen and shown[completion := json.dumps(action)] < times:
                seen.add(report)
                shown[completion] += 1
                rows.append({"system": system, "prompt": report, "completion": completion})
    return {"demonstrations.jsonl": rows}
