"""Playing episodes: the sampler and an environment take turns."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from pawl.config.envs import ClassEnv, EnvConfig
from pawl.envs.env import Env, EnvFailure, Problem, World
from pawl.episode import Ending, Episode, Group, Message, Row, Tokens
from pawl.errors import InputError, RunError
from pawl.rollout.prompter import Prompter, PromptTooLong
from pawl.sampling.sampler import Decoding, Request, Sampler
from pawl.seeds import derive_seed
from pawl.threads import all_of
from pawl.warn_once import WarnOnce

T = TypeVar("T")

log = logging.getLogger(__name__)

_UNLIKE_OPENINGS = (
    "The episodes of one group opened differently, so luck is part of their advantages. "
    "Write reset(self, row, seed), and make every random choice from that seed."
)


@dataclass(frozen=True)
class Player:
    sampler: Sampler
    prompter: Prompter
    world: World
    limits: EnvConfig
    slot: str
    decoding: Decoding
    group_size: int
    seed: int
    _warn_once: WarnOnce = field(default_factory=lambda: WarnOnce(log))

    async def play(self, row: Row, draw: int) -> Group:
        return (await play_together([self], row, draw))[0]

    async def attempt(self, problem: Problem, draw: int) -> Group:
        episodes = await all_of(self._episode(problem, draw, member) for member in range(self.group_size))
        openings = [episode.opening for episode in episodes if episode.turns]
        if isinstance(self.limits, ClassEnv) and any(opening != openings[0] for opening in openings):
            self._warn_once("%s  %s", problem.row.place, _UNLIKE_OPENINGS, kind="openings")
        return Group(draw, problem.row, tuple(episodes))

    async def _episode(self, problem: Problem, draw: int, member: int) -> Episode:
        env = problem.new_env(derive_seed(self.seed, draw, member, "env"))
        match = _Match(self, env, problem.row, draw, member)
        try:
            return await match.play()
        except (EnvFailure, _OutOfTime) as failure:
            ending: Ending = "max_seconds" if isinstance(failure, _OutOfTime) else "env_error"
            warning = "%s  An episode is unscored: %s. Later ones are noted in rollouts.jsonl only."
            self._warn_once(warning, problem.row.place, str(failure), kind=ending)
            return replace(match.episode, ending=ending, notes={**match.episode.notes, "env/error": str(failure)})
        finally:
            self.sampler.forget(match)
            with suppress(TimeoutError):
                async with asyncio.timeout(self.limits.max_seconds):
                    await env.close()


async def play_together(players: Sequence[Player], row: Row, draw: int) -> list[Group]:
    """A group from each player, on one and the same problem."""
    async with players[0].world.pose(row, derive_seed(players[0].seed, draw, "problem")) as problem:
        return await all_of(player.attempt(problem, draw) for player in players)


class _OutOfTime(Exception):
    pass


class _Match:
    """One episode as it unfolds."""

    def __init__(self, player: Player, env: Env, row: Row, draw: int, member: int) -> None:
        self._player, self._env, self._row, self._draw, self._member = player, env, row, draw, member
        self._seconds_left = player.limits.max_seconds
        self.episode = Episode(row.messages, (), ())

    async def play(self) -> Episode:
        self.episode = Episode(await self._in_time(self._env.reset(self._row)), (), ())
        for _ in range(self._player.limits.max_turns):
            if (request := self._next_request()) is None:
                return replace(self.episode, ending="max_total_tokens")
            turn = await self._player.sampler.sample(request)
            said = self._player.prompter.renderer.answer(turn.prompt_ids, turn.sampled_ids)
            message, before = {"role": "assistant", "content": said}, self.episode
            self.episode = replace(before, replies=(*before.replies, message), turns=(*before.turns, turn))
            step = await self._in_time(self._env.step(message))
            self.episode = replace(
                self.episode,
                replies=(*self.episode.replies, *step.messages),
                turn_rewards=(*before.turn_rewards, step.reward),
                notes={**before.notes, **step.notes},
            )
            if turn.stop_reason == "length" and request.decoding.max_tokens < self._player.decoding.max_tokens:
                return replace(self.episode, ending="max_total_tokens")
            if step.done:
                return self.episode
        return replace(self.episode, ending="max_turns")

    def _next_request(self) -> Request | None:
        """None if the episode has no room for another turn."""
        player, episode, decoding = self._player, self.episode, self._player.decoding
        try:
            prompt = self._next_prompt()
        except PromptTooLong as error:
            raise EnvFailure(f"its environment's opening does not fit. {error}".rstrip(".")) from None
        except InputError as error:  # the environment's messages could not be checked before the run
            raise RunError(f"{self._row.place}  {error}") from error
        if (room := player.prompter.context - len(prompt)) < 1:
            return None
        if room < decoding.max_tokens:
            decoding = replace(decoding, max_tokens=room, min_tokens=min(decoding.min_tokens, room))
        seed = derive_seed(player.seed, self._draw, self._member, len(episode.turns))
        return Request(prompt, decoding, player.slot, seed, self._draw, self if player.limits.max_turns > 1 else None)

    def _next_prompt(self) -> Tokens:
        prompter, episode, tools = self._player.prompter, self.episode, self._row.tools
        if not episode.turns:
            return prompter.encode(episode.opening, tools)
        return prompter.renderer.continued(episode.turns[-1], (*self._opening_as_read, *episode.replies), tools)

    @cached_property
    def _opening_as_read(self) -> Sequence[Message]:
        return self._player.prompter.fitted(self.episode.opening, self._row.tools)

    async def _in_time(self, response: Awaitable[T]) -> T:
        """Only the environment's time counts: the sampler's depends on what else is in its queue."""
        if self._seconds_left is None:
            return await response
        started = time.monotonic()
        try:
            async with asyncio.timeout(self._seconds_left):
                return await response
        except TimeoutError:
            raise _OutOfTime(f"its environment took over {self._player.limits.max_seconds:g} s") from None
        finally:
            self._seconds_left -= time.monotonic() - started
