"""A server as a `World`, and the rows that go with it."""

import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from pawl.config.envs import ServerEnv
from pawl.config.settings import Config
from pawl.data.splits import CONFIRM_ROWS, WATCH_ROWS, Splits
from pawl.endpoint import Unavailable, retrying
from pawl.envs.env import Problem
from pawl.envs.servers.dealer import Dealer
from pawl.envs.servers.flat import FlatServer
from pawl.envs.servers.held import HeldTask
from pawl.envs.servers.link import Link
from pawl.envs.servers.openenv import OpenEnvServer
from pawl.envs.servers.probes import probe
from pawl.envs.servers.seeded import SeededEpisode
from pawl.envs.servers.session import Rejected, Result, Server
from pawl.envs.servers.survey import Rows, survey
from pawl.envs.servers.tasks import ProbedTask, Wording
from pawl.envs.single import Single
from pawl.episode import Row
from pawl.errors import InputError, RunError

log = logging.getLogger(__name__)


class ServerWorld:
    def __init__(self, link: Link, tasks: Mapping[str, ProbedTask], held: Mapping[str, HeldTask]) -> None:
        self._link, self._tasks, self._held = link, tasks, held
        self.is_repeatable = not held

    @asynccontextmanager
    async def pose(self, row: Row, seed: int) -> AsyncIterator[Problem]:
        """A row brings its own seed, if the server takes one."""
        if row.task is None:  # from a gate metric's own data
            yield Problem(row, lambda _: Single())
        elif row.task in self._held:
            async with self._held[row.task].pose(row) as problem:
                yield problem
        else:
            task = self._tasks[row.task]
            yield Problem(row, lambda _: SeededEpisode(self._link, task))

    async def close(self) -> None:
        await self._link.server.close()


def wordings(config: Config, env: ServerEnv) -> list[Wording]:
    """This imports the user's files, so call it on the thread that called pawl."""
    return [
        Wording(task, f"env.tasks.{index}", config.data.system, config.constants)
        for index, task in enumerate(env.tasks)
    ]


async def explore(config: Config, env: ServerEnv, worded: Sequence[Wording], watch: bool) -> tuple[ServerWorld, Splits]:
    """Probe the server and draw its problems. Whatever goes wrong here is bad input, as nothing has started."""
    server = OpenEnvServer(env) if env.use == "openenv" else FlatServer(env)
    log.info("Drawing problems from %s.", env.url)
    try:
        tasks, surveyed = await _explore(server, config, env, worded, watch)
    except RunError as error:
        raise InputError(str(error), "env") from None
    finally:
        await server.close()
    link = Link(server, env, is_sole_reward=all(reward.use == "env" for reward in config.rewards))
    held = {
        task.wording.name: HeldTask(link, task, Dealer([side for side in rows if rows[side]]))
        for task, rows in zip(tasks, surveyed, strict=True)
        if not task.is_seeded
    }
    train, watched, confirm = (
        tuple(row for rows in surveyed for row in rows[side]) for side in ("train", "watch", "confirm")
    )
    return ServerWorld(link, {task.wording.name: task for task in tasks}, held), Splits(train, watched, confirm)


async def _explore(
    server: Server, config: Config, env: ServerEnv, worded: Sequence[Wording], watch: bool
) -> tuple[list[ProbedTask], list[Rows]]:
    action, tasks = await server.example_action(), []
    for wording in worded:
        async with _explained(env, wording), server.session() as session:
            tasks.append(await probe(session, wording, action, env))
    if isinstance(server, OpenEnvServer):
        await server.check_isolation(worded[0].reset, action)

    async def draw(task: ProbedTask, seed: int | None) -> Row:
        async with _explained(env, task.wording, seed), server.session() as session:
            sent = seed if task.sends_seed else None
            result: Result = await retrying(env.retries)(session.reset, task.wording.reset, sent)
        return task.row(result.observation, seed)

    data = config.data
    sizes = {
        "train": env.num_prompts,
        "watch": 0 if not watch else WATCH_ROWS if data.watch_size is None else data.watch_size,
        "confirm": CONFIRM_ROWS if data.eval_size is None else data.eval_size,
    }
    return tasks, await survey(tasks, sizes, draw)


@asynccontextmanager
async def _explained(env: ServerEnv, wording: Wording, seed: int | None = None) -> AsyncIterator[None]:
    what = f'a reset of task "{wording.name}"' + ("" if seed is None else f" with seed {seed}")
    try:
        yield
    except Rejected as refusal:
        raise InputError(f"The server refused {what}: {refusal}.", f"{wording.setting}.reset") from None
    except Unavailable as failure:
        if failure.status == 500:
            raise InputError(f"The server failed at {what}: {failure}.", f"{wording.setting}.reset") from None
        fix = "Start the server, or check env.url and env.use."
        raise InputError(f"The server at {env.url} did not answer {what}: {failure}. {fix}", "env.url") from None
