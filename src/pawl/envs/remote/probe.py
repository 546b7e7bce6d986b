"""Before a model loads: finding out how a server's episodes can be scored soundly, and drawing its problems.

Seeds count up from 0, and the first distinct problems are held out. So the held-out rows depend on neither
`train.seed` nor, unless the server runs out of problems, `env.num_prompts`.
"""

import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any

from pawl.config.envs import ServerEnv
from pawl.config.schema import Config
from pawl.data.keys import prompt_key
from pawl.data.splits import CONFIRM_ROWS, WATCH_ROWS, Splits
from pawl.endpoint import Unavailable, retrying
from pawl.envs.remote.episode import Connection, SeededEpisode
from pawl.envs.remote.flat import FlatServer
from pawl.envs.remote.openenv import OpenEnvServer
from pawl.envs.remote.tasks import (
    Action,
    ProbedTask,
    Rejected,
    Server,
    Session,
    StepResult,
    TaskTemplates,
    list_tools,
    without,
)
from pawl.envs.remote.unseeded import MUST_REPEAT, HashSplitter, UnseededTask, placeholder
from pawl.envs.single import Single
from pawl.errors import InputError, RunError
from pawl.threads import all_of
from pawl.types import EnvGroup, Row, Tools

log = logging.getLogger(__name__)


Reset = Callable[[ProbedTask, int | None], Awaitable[Row]]
RowsBySplit = dict[str, list[Row]]
"""By split."""


class RemoteEnvBuilder:
    def __init__(
        self, connection: Connection, tasks: Mapping[str, ProbedTask], held: Mapping[str, UnseededTask]
    ) -> None:
        self._connection, self._tasks, self._held = connection, tasks, held
        self.is_repeatable = not held

    @asynccontextmanager
    async def open_group(self, row: Row, seed: int) -> AsyncIterator[EnvGroup]:
        """A row brings its own seed, if the server takes one."""
        if row.task is None:  # from a gate metric's own data
            yield EnvGroup(row, lambda _: Single())
        elif row.task in self._held:
            async with self._held[row.task].open_group(row) as problem:
                yield problem
        else:
            task = self._tasks[row.task]
            yield EnvGroup(row, lambda _: SeededEpisode(self._connection, task))

    async def close(self) -> None:
        await self._connection.server.close()


def task_templates(config: Config, env: ServerEnv) -> list[TaskTemplates]:
    """This imports the user's files, so call it on the thread that called pawl."""
    return [
        TaskTemplates(task, f"env.tasks.{index}", config.data.system, config.constants)
        for index, task in enumerate(env.tasks)
    ]


async def open_remote(
    config: Config, env: ServerEnv, all_templates: Sequence[TaskTemplates], watch: bool
) -> tuple[RemoteEnvBuilder, Splits]:
    """Probe the server and draw its problems. Whatever goes wrong here is bad input, as nothing has started."""
    server = OpenEnvServer(env) if env.use == "openenv" else FlatServer(env)
    log.info("Drawing problems from %s.", env.url)
    try:
        tasks, surveyed = await _probe_and_draw(server, config, env, all_templates, watch)
    except RunError as error:
        raise InputError(str(error), "env") from None
    finally:
        await server.close()
    connection = Connection(server, env, is_sole_reward=all(reward.use == "env" for reward in config.rewards))
    held = {
        task.templates.name: UnseededTask(connection, task, HashSplitter([side for side in rows if rows[side]]))
        for task, rows in zip(tasks, surveyed, strict=True)
        if not task.is_seeded
    }
    train, watched, confirm = (
        tuple(row for rows in surveyed for row in rows[side]) for side in ("train", "watch", "confirm")
    )
    return RemoteEnvBuilder(connection, {task.templates.name: task for task in tasks}, held), Splits(
        train, watched, confirm
    )


async def _probe_and_draw(
    server: Server, config: Config, env: ServerEnv, all_templates: Sequence[TaskTemplates], watch: bool
) -> tuple[list[ProbedTask], list[RowsBySplit]]:
    action, tasks = await server.example_action(), []
    for templates in all_templates:
        async with _explained(env, templates), server.session() as session:
            tasks.append(await probe(session, templates, action, env))
    if isinstance(server, OpenEnvServer):
        await server.check_isolation(all_templates[0].reset, action)

    async def reset(task: ProbedTask, seed: int | None) -> Row:
        async with _explained(env, task.templates, seed), server.session() as session:
            sent = seed if task.sends_seed else None
            result: StepResult = await retrying(env.retries)(session.reset, task.templates.reset, sent)
        return task.row(result.observation, seed)

    data = config.data
    sizes = {
        "train": env.num_prompts,
        "watch": 0 if not watch else WATCH_ROWS if data.watch_size is None else data.watch_size,
        "confirm": CONFIRM_ROWS if data.eval_size is None else data.eval_size,
    }
    return tasks, await draw_splits(tasks, sizes, reset)


@asynccontextmanager
async def _explained(env: ServerEnv, templates: TaskTemplates, seed: int | None = None) -> AsyncIterator[None]:
    what = f'a reset of task "{templates.name}"' + ("" if seed is None else f" with seed {seed}")
    try:
        yield
    except Rejected as refusal:
        raise InputError(f"The server refused {what}: {refusal}.", f"{templates.setting}.reset") from None
    except Unavailable as failure:
        if failure.status == 500:
            raise InputError(f"The server failed at {what}: {failure}.", f"{templates.setting}.reset") from None
        fix = "Start the server, or check env.url and env.use."
        raise InputError(f"The server at {env.url} did not answer {what}: {failure}. {fix}", "env.url") from None


SEEDS = 8
TRIALS = 4


async def probe(session: Session, templates: TaskTemplates, action: Action, settings: ServerEnv) -> ProbedTask:
    place, sends_seed = f"task {templates.name}", True

    async def reset(seed: int) -> Any:
        result: StepResult = await retrying(settings.retries)(
            session.reset, templates.reset, seed if sends_seed else None
        )
        return result.observation

    async def offered() -> Tools:
        await reset(0)
        return await list_tools(session)

    try:
        await reset(0)
    except Rejected:
        sends_seed = False
    # The second pass runs backwards, so that a server which deals its problems in a cycle cannot look seeded.
    first = [await reset(seed) for seed in range(SEEDS)]
    pairs = list(zip(first, [await reset(seed) for seed in reversed(range(SEEDS))][::-1], strict=True))
    is_seeded = all(templates.opening(one, place) == templates.opening(other, place) for one, other in pairs)
    volatile = {field for pair in pairs for field in _differing(*pair)}
    tools: Tools = await retrying(settings.retries)(offered) if settings.use == "openenv" else ()

    accepted: list[StepResult] = []
    for seed in range(0 if tools else TRIALS):
        shown = await reset(seed)
        result = await _step(session, action)
        if isinstance(result, StepResult):
            accepted.append(result)
            if not is_seeded and (result.done or settings.use == "http" or settings.max_turns == 1):
                _compare(templates, shown, [result, await _step(session, action)], volatile)
        elif isinstance(result, Unavailable) and result.status is None:
            log.warning(
                "%s  The server did not answer a step with the action %s: %s.", place, json.dumps(action), result
            )
            break

    goes_on = settings.max_turns > 1 and (bool(tools) or any(not result.done for result in accepted))
    if not is_seeded:
        cause = f"Two resets with one seed differ in {', '.join(sorted(volatile)) or 'what they show'}"
        cause = cause if sends_seed else "The server refuses a seed"
        if tools or (goes_on and settings.use == "openenv"):
            raise InputError(
                f"{cause}, so the episodes of a group cannot be given the same problem. The server's reset must take "
                f"`seed` and draw the problem from it{'' if tools else '; or else set env.max_turns: 1'}.",
                place,
            )
        unproven = "" if accepted else " It refused the probe's action, so the policy's first actions test that."
        log.info("%s  %s, so answers get one turn, and are scored between resets.%s", place, cause, unproven)
    has_turns = goes_on or (settings.max_turns > 1 and not accepted and settings.use == "openenv")
    pays = any(result.reward is not None for result in accepted)
    return ProbedTask(templates, sends_seed, is_seeded, volatile if is_seeded else (), has_turns, pays, tools)


async def _step(session: Session, action: Action) -> StepResult | Exception:
    """A made-up action may be refused, or may trip the environment."""
    try:
        return await session.step(action)
    except (Rejected, Unavailable) as failure:
        return failure


def _compare(templates: TaskTemplates, shown: Any, steps: Sequence[Any], varying: set[str]) -> None:
    first, second = steps
    if isinstance(second, Unavailable) and second.status not in (409, 500):
        return  # this says nothing of the episode
    if not isinstance(second, StepResult):
        finding = f"a second step failed ({second})"
    elif first.reward != second.reward:
        finding = f"the same action earned {first.reward} and then {second.reward}"
    elif _moves_on(templates, shown, [first.observation, second.observation], varying):
        finding = "each step showed a new problem"
    else:
        return
    raise InputError(
        f"The server takes no seed, and after one reset {finding}. {MUST_REPEAT}", f"task {templates.name}"
    )


def _moves_on(templates: TaskTemplates, shown: Any, later: Sequence[Any], varying: set[str]) -> bool:
    """Whether the fields that hold the problem change with every step. Feedback in them would change only once."""
    if not all(isinstance(observation, dict) for observation in (shown, *later)):
        return False
    problems = [shown, *(shown | {field: seen[field] for field in varying & seen.keys()} for seen in later)]
    try:
        return len({repr(templates.opening(problem, "")) for problem in problems}) == len(problems)
    except InputError:
        return False


def _differing(one: Any, other: Any) -> set[str]:
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return set()
    return {field for field in without(one | other) if one.get(field) != other.get(field)}


REPEATS = 64
"""After so many seeds in a row with nothing new, a task is taken to have no more problems."""


@dataclass
class _Found:
    fresh: list[Row] = field(default_factory=list)
    """The distinct problems that no earlier task has shown."""
    repeats: list[Row] = field(default_factory=list)


async def draw_splits(tasks: Sequence[ProbedTask], sizes: Mapping[str, int], reset: Reset) -> list[RowsBySplit]:
    """Each task's rows. `sizes` has the rows wanted for `train`, `watch` and `confirm`, over all tasks."""
    shares = {side: apportion(size, [task.templates.weight for task in tasks]) for side, size in sizes.items()}
    seen: set[bytes] = set()
    surveyed = []
    for index, task in enumerate(tasks):
        wanted = {side: share[index] for side, share in shares.items()}
        if task.is_seeded:
            surveyed.append(_split(task, await _find(task, sum(wanted.values()), reset, seen), wanted))
        else:
            example = await reset(task, None)
            surveyed.append({side: [placeholder(example, side, n + 1) for n in range(wanted[side])] for side in wanted})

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


async def _find(task: ProbedTask, count: int, reset: Reset, seen: set[bytes]) -> _Found:
    found, own, seeds, repeats = _Found(), set[bytes](), range(0), 0
    while len(found.fresh) < count and repeats < REPEATS:
        seeds = range(seeds.stop, seeds.stop + min(count - len(found.fresh), REPEATS - repeats))
        for row in await all_of(reset(task, seed) for seed in seeds):
            key = prompt_key(row)
            repeats = repeats + 1 if key in own else 0
            (found.repeats if key in seen else found.fresh).append(row)
            own.add(key)
            seen.add(key)
    if len(own) == 1 < count and task.has_turns and task.sends_seed and "seed" not in task.templates.reset:
        log.warning(
            "task %s  Every seed opens the same way, so problems are told apart by their seeds. If the seed changes "
            "nothing that later turns show, the held-out problems are the training problem, and prove nothing.",
            task.templates.name,
        )
        return _Found([_by_seed([*found.fresh, *found.repeats][0], seed) for seed in range(count)])
    return found


def _by_seed(row: Row, seed: int) -> Row:
    place = f"task {row.task}, seed {seed}"
    return replace(row, values={**row.values, "seed": seed}, place=place, identity=place, key=place)


def _split(task: ProbedTask, found: _Found, wanted: Mapping[str, int]) -> RowsBySplit:
    fresh, confirm, watch = found.fresh, wanted["confirm"], wanted["watch"]
    if len(fresh) < sum(wanted.values()):
        confirm = min(confirm, len(fresh) // 2)
        watch = min(watch, (len(fresh) - confirm) // 5)
        message = "task %s  The server has %d distinct problems for it, not %d, so %d are held out."
        log.warning(message, task.templates.name, len(fresh), sum(wanted.values()), confirm + watch)
    rest = fresh[confirm + watch :] + found.repeats
    return {"confirm": fresh[:confirm], "watch": fresh[confirm : confirm + watch], "train": rest}
