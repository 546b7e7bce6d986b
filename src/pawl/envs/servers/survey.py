"""Making the three splits from a server's resets.

Seeds count up from 0, and the first distinct problems are held out. So the held-out rows depend on neither
`train.seed` nor, unless the server runs out of problems, `env.num_prompts`.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

from pawl.data.keys import prompt_key
from pawl.envs.servers.dealer import ticket
from pawl.envs.servers.tasks import ProbedTask
from pawl.episode import Row
from pawl.errors import InputError
from pawl.threads import all_of

log = logging.getLogger(__name__)

Draw = Callable[[ProbedTask, int | None], Awaitable[Row]]
Rows = dict[str, list[Row]]
"""By split."""

REPEATS = 64
"""After so many seeds in a row with nothing new, a task is taken to have no more problems."""


@dataclass
class _Found:
    fresh: list[Row] = field(default_factory=list)
    """The distinct problems that no earlier task has shown."""
    repeats: list[Row] = field(default_factory=list)


async def survey(tasks: Sequence[ProbedTask], sizes: Mapping[str, int], draw: Draw) -> list[Rows]:
    """Each task's rows. `sizes` has the rows wanted for `train`, `watch` and `confirm`, over all tasks."""
    shares = {side: apportion(size, [task.wording.weight for task in tasks]) for side, size in sizes.items()}
    seen: set[bytes] = set()
    surveyed = []
    for index, task in enumerate(tasks):
        wanted = {side: share[index] for side, share in shares.items()}
        if task.is_seeded:
            surveyed.append(_split(task, await _find(task, sum(wanted.values()), draw, seen), wanted))
        else:
            example = await draw(task, None)
            surveyed.append({side: [ticket(example, side, n + 1) for n in range(wanted[side])] for side in wanted})

    held_out = {prompt_key(row) for rows in surveyed for side in ("watch", "confirm") for row in rows[side]}
    for rows, count in zip(surveyed, shares["train"], strict=True):
        # A task with few problems repeats them, so that it still has its share of the training.
        rows["train"] = list(islice(cycle(row for row in rows["train"] if prompt_key(row) not in held_out), count))
    if not any(rows["train"] for rows in surveyed):
        raise InputError("Every problem is held out, so none is left to train on. Lower data.eval_size.")
    return surveyed


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole shares that sum to `total`, by largest remainder."""
    exact = [total * (weight / max(weights)) / sum(other / max(weights) for other in weights) for weight in weights]
    shares = [int(share) for share in exact]
    for index in sorted(range(len(exact)), key=lambda index: shares[index] - exact[index])[: total - sum(shares)]:
        shares[index] += 1
    return shares


async def _find(task: ProbedTask, count: int, draw: Draw, seen: set[bytes]) -> _Found:
    found, own, seeds, repeats = _Found(), set[bytes](), range(0), 0
    while len(found.fresh) < count and repeats < REPEATS:
        seeds = range(seeds.stop, seeds.stop + min(count - len(found.fresh), REPEATS - repeats))
        for row in await all_of(draw(task, seed) for seed in seeds):
            key = prompt_key(row)
            repeats = repeats + 1 if key in own else 0
            (found.repeats if key in seen else found.fresh).append(row)
            own.add(key)
            seen.add(key)
    if len(own) == 1 < count and task.has_turns and task.sends_seed and "seed" not in task.wording.reset:
        log.warning(
            "task %s  Every seed opens the same way, so problems are told apart by their seeds. If the seed changes "
            "nothing that later turns show, the held-out problems are the training problem, and prove nothing.",
            task.wording.name,
        )
        return _Found([_by_seed([*found.fresh, *found.repeats][0], seed) for seed in range(count)])
    return found


def _by_seed(row: Row, seed: int) -> Row:
    place = f"task {row.task}, seed {seed}"
    return replace(row, values={**row.values, "seed": seed}, place=place, identity=place)


def _split(task: ProbedTask, found: _Found, wanted: Mapping[str, int]) -> Rows:
    fresh, confirm, watch = found.fresh, wanted["confirm"], wanted["watch"]
    if len(fresh) < sum(wanted.values()):
        confirm = min(confirm, len(fresh) // 2)
        watch = min(watch, (len(fresh) - confirm) // 5)
        message = "task %s  The server has %d distinct problems for it, not %d, so %d are held out."
        log.warning(message, task.wording.name, len(fresh), sum(wanted.values()), confirm + watch)
    rest = fresh[confirm + watch :] + found.repeats
    return {"confirm": fresh[:confirm], "watch": fresh[confirm : confirm + watch], "train": rest}
