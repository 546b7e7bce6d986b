"""The problems that both servers pose: reports to the repair desk of a block of flats."""

import random
from typing import Any

FAULTS = {
    "plumber": (
        "the tap is dripping",
        "the toilet will not flush",
        "the sink is blocked",
        "a pipe has burst",
        "the shower runs cold",
        "the bath will not drain",
    ),
    "electrician": (
        "the light keeps flickering",
        "a socket is sparking",
        "the fuse has blown",
        "the power is out",
        "a wire is loose",
        "the switch is dead",
    ),
    "locksmith": (
        "my key has snapped",
        "the lock is jammed",
        "I am locked out",
        "the bolt is stuck",
        "the door will not lock",
        "the latch is broken",
    ),
    "cleaner": (
        "the stairs are filthy",
        "the bins are overflowing",
        "the carpet is stained",
        "the hall is full of litter",
        "the lobby is muddy",
        "the windows are dirty",
    ),
}
FLOORS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth")
OPENINGS = ("", "Hi.", "Hello.", "Good morning.", "Urgent!", "Me again.", "Sorry.", "Help!", "Dear desk.")

# A hard report also mentions a second fault or floor, which is not the one that counts.
WORDINGS = {
    ("assign", "easy"): ("{right}.", "I think {right}.", "Since Monday {right}."),
    ("assign", "hard"): ("Forget that {wrong}. Now {right}.", "{right}. Ignore my note that {wrong}."),
    ("locate", "easy"): ("On the {right} floor {fault}.", "{fault} on the {right} floor."),
    ("locate", "hard"): (
        "{fault} on the {right} floor. I live on the {wrong} floor.",
        "I live on the {wrong} floor. On the {right}, {fault}.",
        "On the {right} floor {fault}. The {wrong} floor is fine.",
    ),
}


def pose(task_id: str, difficulty: str, seed: int | None) -> tuple[str, dict[str, Any]]:
    """A report, and the action that is right for it."""
    if (task_id, difficulty) not in WORDINGS:
        raise ValueError(f"The tasks are {', '.join(map('/'.join, WORDINGS))}.")
    choose = random.Random(None if seed is None else f"{task_id} {difficulty} {seed}")
    trade, other_trade = choose.sample(sorted(FAULTS), 2)
    fault, floors = choose.choice(FAULTS[trade]), choose.sample(FLOORS, 2)
    right, wrong = (fault, choose.choice(FAULTS[other_trade])) if task_id == "assign" else floors
    text = choose.choice(WORDINGS[task_id, difficulty]).format(right=right, wrong=wrong, fault=fault)
    report = f"{choose.choice(OPENINGS)} {text[0].upper()}{text[1:]}".strip()
    return report, {"send": trade} if task_id == "assign" else {"floor": FLOORS.index(right) + 1}
