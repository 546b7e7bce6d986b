"""Filling in a hotel's guest card, which takes asking the guest the right question."""

import random

_DETAILS = {
    "city": ("Paris", "Tokyo", "Cairo", "Lima", "Oslo", "Boston", "Delhi", "Rome", "Sydney", "Berlin"),
    "job": ("baker", "nurse", "pilot", "teacher", "farmer", "dentist", "lawyer", "painter"),
    "pet": ("dog", "cat", "parrot", "rabbit", "turtle", "hamster"),
    "drink": ("tea", "coffee", "milk", "lemonade", "cocoa", "water"),
}


def data() -> dict[str, list[dict[str, str]]]:
    """A guest's details are random and only the counterpart is told them, so the policy has to ask."""
    choose, guests = random.Random(0), dict[tuple[str, ...], dict[str, str]]()
    while len(guests) < 600:
        details, missing = {key: choose.choice(values) for key, values in _DETAILS.items()}, choose.choice([*_DETAILS])
        guests[tuple(details.values())] = {**details, "missing": missing, "answer": details[missing]}
    return {"guests.jsonl": list(guests.values())}
