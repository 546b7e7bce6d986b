"""A reward is a plain function. Any further argument is filled from the column of that name."""

import pawl

TEAMS = {"payment", "delivery", "return", "login", "website"}


@pawl.reward(range=(0, 1))
def names_a_team(completion: str) -> float:
    """A little credit for the right form, even with the wrong team."""
    return float(completion.strip().lower() in TEAMS)
