"""A tool is a plain function. The model is shown its name, its type hints and its docstring."""

import json
from functools import cache
from pathlib import Path
from typing import Literal


def order(number: int, field: Literal["item", "buyer", "city", "day"]) -> str:
    """Look up an order."""
    if number not in _orders():
        raise ValueError(f"there is no order {number}")  # the model is told
    return _orders()[number][field]


@cache
def _orders() -> dict[int, dict[str, str]]:
    lines = Path(__file__).with_name("orders.jsonl").read_text(encoding="utf-8").splitlines()
    return {record["number"]: record for record in map(json.loads, lines)}
