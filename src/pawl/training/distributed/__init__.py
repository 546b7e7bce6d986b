"""Training on several processes. Rank 0 runs the job and alone writes; the others lend it their devices."""

import os


def is_launched() -> bool:
    """Whether this process is one of several ranks."""
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def is_worker() -> bool:
    return is_launched() and os.environ["RANK"] != "0"
