"""What a launcher has told this process about its place. The terminal asks too, so this imports no torch."""

import os


def is_launched() -> bool:
    """Whether this process is one of several ranks."""
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def is_follower() -> bool:
    return is_launched() and os.environ["RANK"] != "0"
