"""A run's looks at held-out rows, in `looks.json`. Those at one set share one error rate."""

import json
from collections.abc import Collection
from typing import Any

from filelock import FileLock

from pawl.errors import InputError
from pawl.files import write_text
from pawl.runs.folder import RunFolder, read_json
from pawl.runs.ledger import read_ledger


def take_look(run: RunFolder, prompts: Collection[bytes], evidence: str) -> int:
    """Record a look, and return its number among those at these prompts, from 1.

    A set that shares a prompt with an earlier one is that set, so adding or dropping rows buys no fresh budget. The
    same `evidence`, which is the same models with the same scores, shows nothing new and keeps its number.
    """
    keys = {key.hex()[:12] for key in prompts}
    try:
        with FileLock(run.path / ".looks.lock"):
            sets = _read(run)
            related = [one for one in sets if keys.intersection(one["prompts"])]
            looks = {name: number for one in related for name, number in one["looks"].items()}
            if evidence not in looks:
                # Looks that are not in the file: the rounds of `pawl improve`, and the count of a stored run.
                looks[evidence] = len(looks) + len(read_ledger(run.ledger)) + run.manifest.get("gates", 0) + 1
                joined = {"prompts": sorted(keys.union(*(one["prompts"] for one in related))), "looks": looks}
                write_text(run.looks, json.dumps([*(one for one in sets if one not in related), joined]) + "\n")
    except PermissionError:
        cause = "The gate counts each look at held-out rows in the run's folder, and cannot write here."
        raise InputError(f"{cause} Gate a copy of the run.", str(run.path)) from None
    return looks[evidence]


def count_looks(run: RunFolder) -> int:
    return sum(len(one["looks"]) for one in _read(run))


def _read(run: RunFolder) -> list[dict[str, Any]]:
    return read_json(run.looks) if run.looks.exists() else []
