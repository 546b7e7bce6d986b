"""The ledger of `pawl improve`: a line for each round. Who is champion, and what to train next, follow from it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pawl.errors import InputError
from pawl.files import read_text, write_text
from pawl.verdict.record import Verdict


@dataclass(frozen=True)
class Round:
    """Models are named by the round that trained them, and the original is 0."""

    number: int
    parent: int
    """What it was trained from."""
    incumbent: int
    """The champion that it was gated against."""
    next_draw: int
    verdict: Verdict


def champion(rounds: Sequence[Round]) -> int:
    return max((round.number for round in rounds if round.verdict.promoted), default=0)


def next_parent(rounds: Sequence[Round]) -> int:
    """Only a rejection rolls back. Gains too small to prove one at a time can then add up to one that is not."""
    return champion(rounds) if not rounds or rounds[-1].verdict.verdict == "rejected" else rounds[-1].number


def read_ledger(path: Path) -> list[Round]:
    try:
        lines = [json.loads(line) for line in read_text(path).split("\n") if line] if path.exists() else []
        return [
            Round(line["round"], line["parent"], line["incumbent"], line["next_draw"], Verdict.from_json(line))
            for line in lines
        ]
    except (ValueError, KeyError) as error:
        raise InputError(f"The ledger is damaged ({error}). Restore it from a copy.", str(path)) from None


def write_ledger(path: Path, rounds: Sequence[Round]) -> None:
    lines = [
        {"round": round.number, "parent": round.parent, "incumbent": round.incumbent}
        | {"champion": champion(rounds[: round.number]), "next_draw": round.next_draw}
        | round.verdict.to_json()
        for round in rounds
    ]
    write_text(path, "".join(json.dumps(line) + "\n" for line in lines))
