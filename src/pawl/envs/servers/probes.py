"""Finding out, before a model loads, how a server's episodes can be scored soundly."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from pawl.config.envs import ServerEnv
from pawl.endpoint import Unavailable, retrying
from pawl.envs.servers.actions import list_tools
from pawl.envs.servers.held import MUST_REPEAT
from pawl.envs.servers.session import Action, Rejected, Result, Session
from pawl.envs.servers.tasks import ProbedTask, Wording, without
from pawl.episode import Tools
from pawl.errors import InputError

log = logging.getLogger(__name__)

SEEDS = 8
TRIALS = 4


async def probe(session: Session, wording: Wording, action: Action, settings: ServerEnv) -> ProbedTask:
    place, sends_seed = f"task {wording.name}", True

    async def reset(seed: int) -> Any:
        result: Result = await retrying(settings.retries)(session.reset, wording.reset, seed if sends_seed else None)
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
    is_seeded = all(wording.opening(one, place) == wording.opening(other, place) for one, other in pairs)
    volatile = {field for pair in pairs for field in _differing(*pair)}
    tools: Tools = await retrying(settings.retries)(offered) if settings.use == "openenv" else ()

    accepted: list[Result] = []
    for seed in range(0 if tools else TRIALS):
        shown = await reset(seed)
        if isinstance(result := await _step(session, action), Result):
            accepted.append(result)
            if not is_seeded and (result.done or settings.use == "http" or settings.max_turns == 1):
                _compare(wording, shown, [result, await _step(session, action)], volatile)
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
    return ProbedTask(wording, sends_seed, is_seeded, volatile if is_seeded else (), has_turns, pays, tools)


async def _step(session: Session, action: Action) -> Result | Exception:
    """A made-up action may be refused, or may trip the environment."""
    try:
        return await session.step(action)
    except (Rejected, Unavailable) as failure:
        return failure


def _compare(wording: Wording, shown: Any, steps: Sequence[Any], varying: set[str]) -> None:
    first, second = steps
    if isinstance(second, Unavailable) and second.status not in (409, 500):
        return  # this says nothing of the episode
    if not isinstance(second, Result):
        finding = f"a second step failed ({second})"
    elif first.reward != second.reward:
        finding = f"the same action earned {first.reward} and then {second.reward}"
    elif _moves_on(wording, shown, [first.observation, second.observation], varying):
        finding = "each step showed a new problem"
    else:
        return
    raise InputError(f"The server takes no seed, and after one reset {finding}. {MUST_REPEAT}", f"task {wording.name}")


def _moves_on(wording: Wording, shown: Any, later: Sequence[Any], varying: set[str]) -> bool:
    """Whether the fields that hold the problem change with every step. Feedback in them would change only once."""
    if not all(isinstance(observation, dict) for observation in (shown, *later)):
        return False
    problems = [shown, *(shown | {field: seen[field] for field in varying & seen.keys()} for seen in later)]
    try:
        return len({repr(wording.opening(problem, "")) for problem in problems}) == len(problems)
    except InputError:
        return False


def _differing(one: Any, other: Any) -> set[str]:
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return set()
    return {field for field in without(one | other) if one.get(field) != other.get(field)}
