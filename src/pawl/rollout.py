"""Playing episodes: a sampler and an environment take turns, within the limits that `sampling` and `env` set."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from pawl.config.envs import CustomEnv, EnvConfig
from pawl.config.schema import SamplingConfig
from pawl.errors import InputError, RunError, WarnOnce
from pawl.model.renderer import Renderer, shortened
from pawl.seeds import derive_seed
from pawl.threads import all_of
from pawl.types import (
    AgentGroup,
    Ending,
    EnvFailure,
    EnvGroup,
    EnvGroupBuilder,
    Episode,
    Group,
    Message,
    Request,
    Row,
    Sampler,
    SamplingParams,
    Tokens,
    Tools,
    Turn,
    prefill_of,
)

T = TypeVar("T")
log = logging.getLogger(__name__)

_UNLIKE_OPENINGS = (
    "The episodes of one group opened differently, so luck is part of their advantages. "
    "Write reset(self, row, seed), and make every random choice from that seed."
)
new_cache_key = itertools.count().__next__


@dataclass(frozen=True)
class Actor:
    """A policy, and all that it needs to play."""

    sampler: Sampler
    encoder: "PromptEncoder"
    env_builder: EnvGroupBuilder
    limits: EnvConfig
    slot: str
    params: SamplingParams
    group_size: int
    seed: int
    first_member: int = 0
    """Above 0, it adds to a group that has been played."""
    cache_key: int | None = None
    """Under this, the sampler keeps the prompt of a single turn until whoever set the key has it forgotten."""
    warn_once: WarnOnce = field(default_factory=lambda: WarnOnce(log))


async def rollout_row(actors: Sequence[Actor], row: Row, draw: int) -> list[Group]:
    """A group from each actor, on one and the same problem."""
    first = actors[0]
    async with first.env_builder.open_group(row, derive_seed(first.seed, draw, "problem")) as envs:
        return await all_of(rollout_group(actor, envs, draw) for actor in actors)


async def rollout_group(actor: Actor, envs: EnvGroup | AgentGroup, draw: int) -> Group:
    members = range(actor.first_member, actor.first_member + actor.group_size)
    if isinstance(envs, AgentGroup):
        return Group(draw, envs.row, tuple(await all_of(envs.play(actor, draw, member) for member in members)))
    episodes = await all_of(rollout(actor, envs, draw, member) for member in members)
    openings = [episode.opening for episode in episodes if episode.turns]
    if isinstance(actor.limits, CustomEnv) and any(opening != openings[0] for opening in openings):
        actor.warn_once("%s  %s", envs.row.place, _UNLIKE_OPENINGS, kind="openings")
    return Group(draw, envs.row, tuple(episodes))


async def rollout(actor: Actor, envs: EnvGroup, draw: int, member: int) -> Episode:
    row, limits = envs.row, actor.limits
    env = envs.new_env(derive_seed(actor.seed, draw, member, "env"))
    conversation = new_cache_key() if limits.max_turns > 1 else None
    clock = _EnvClock(limits.max_seconds)
    episode = Episode(row.messages, (), ())
    try:
        opening = await clock.timed(env.reset(row))
        prefill = prefill_of(opening)
        episode = Episode(opening[:-1] if prefill else opening, (), (), prefill=prefill)
        for number in range(limits.max_turns):
            prompt = _next_prompt(actor.encoder, opening, episode, row)
            room = actor.encoder.context - len(prompt)
            if room < 1:
                return replace(episode, ending="max_total_tokens")
            seed = derive_seed(actor.seed, draw, member, number)
            cache_key = actor.cache_key if conversation is None else conversation
            chat = {"messages": episode.messages if number else opening, "tools": row.tools}
            request = Request(prompt, within(actor.params, room), actor.slot, seed, draw, cache_key, chat)
            turn = await actor.sampler.sample(request)
            message = {
                "role": "assistant",
                "content": said(actor.encoder.renderer, () if number else opening, turn, row.tools),
            }
            episode = replace(episode, replies=(*episode.replies, message), turns=(*episode.turns, turn))
            step = await clock.timed(env.step(message))
            episode = replace(
                episode,
                replies=(*episode.replies, *step.messages),
                turn_rewards=(*episode.turn_rewards, step.reward),
                notes={**episode.notes, **step.notes},
            )
            if turn.stop_reason == "length" and room < actor.params.max_tokens:
                return replace(episode, ending="max_total_tokens")
            if step.done:
                return episode
        return replace(episode, ending="max_turns")
    except EnvFailure as failure:
        return unscored(episode, failure, actor, row)
    finally:
        if conversation is not None:
            actor.sampler.forget(conversation)
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.max_seconds):
                await env.close()


def said(renderer: Renderer, messages: Sequence[Message], turn: Turn, tools: Tools = ()) -> str:
    """The assistant's whole message, with any prefill that `messages` end in."""
    if prefill_of(messages):
        return renderer.begun(messages, tools) + renderer.continuation(turn.prompt_ids, turn.sampled_ids)
    return renderer.answer(turn.prompt_ids, turn.sampled_ids)


def unscored(episode: Episode, failure: EnvFailure, actor: Actor, row: Row) -> Episode:
    ending: Ending = "max_seconds" if isinstance(failure, OutOfTime) else "env_error"
    warning = "%s  An episode is unscored: %s. Later ones are noted in rollouts.jsonl only."
    actor.warn_once(warning, row.place, str(failure), kind=ending)
    return replace(episode, ending=ending, notes={**episode.notes, "env/error": str(failure)})


def _next_prompt(encoder: "PromptEncoder", opening: Sequence[Message], episode: Episode, row: Row) -> Tokens:
    try:
        if not episode.turns:
            return encoder.encode(opening, row.tools)
        messages = (*encoder.fitted(episode.opening, row.tools), *episode.replies)
        if episode.prefill and len(episode.turns) == 1:  # that turn's prompt ends in the middle of its message
            return encoder.renderer.encode(messages, row.tools)
        return encoder.renderer.continued(episode.turns[-1], messages, row.tools)
    except PromptTooLong as error:
        raise EnvFailure(f"its environment's opening does not fit. {error}".rstrip(".")) from None
    except InputError as error:  # the environment's messages could not be checked before the run
        raise RunError(f"{row.place}  {error}") from error


def within(params: SamplingParams, room: int) -> SamplingParams:
    if room >= params.max_tokens:
        return params
    return replace(params, max_tokens=room, min_tokens=min(params.min_tokens, room))


class OutOfTime(EnvFailure):
    def __init__(self, limit: float | None) -> None:
        super().__init__(f"its environment took over {limit:g} s")


class _EnvClock:
    """Only the environment's time counts: the sampler's depends on what else is in its queue."""

    def __init__(self, limit: float | None) -> None:
        self._limit = self._left = limit

    async def timed(self, response: Awaitable[T]) -> T:
        if self._left is None:
            return await response
        started = time.monotonic()
        try:
            async with asyncio.timeout(self._left):
                return await response
        except TimeoutError:
            raise OutOfTime(self._limit) from None
        finally:
            self._left -= time.monotonic() - started


class PromptTooLong(InputError):
    """An opening is over the limit, and `long_prompts` does not allow it to be cut."""


class PromptEncoder:
    """The `sampling` settings, applied to one model: how long a prompt may be, and how answers are drawn."""

    def __init__(
        self,
        renderer: Renderer,
        settings: SamplingConfig,
        context_length: int | None,
        max_total_tokens: int | None = None,
    ) -> None:
        self.renderer, self._settings = renderer, settings
        self._contexts = context_length, max_total_tokens
        self.context = min(context_length or 2**31, max_total_tokens or 2**31)
        """The most tokens in an episode."""
        room = self.context - settings.completion_limit
        if room < (settings.max_prompt_length or 1):
            bound = "env.max_total_tokens, which is" if self.context == max_total_tokens else "this model's context of"
            other = " or max_prompt_length" if settings.max_prompt_length else ""
            raise InputError(
                f"The prompt and the answer must together fit {bound} {self.context} tokens. "
                f"Lower sampling.max_completion_length{other}."
            )
        self.limit = settings.max_prompt_length or room
        self._has_cut, self._warn_once = False, WarnOnce(log)
        self._last: tuple[tuple[Sequence[Message], Tools], Tokens] | None = None
        self.params = SamplingParams(
            max_tokens=settings.completion_limit,
            min_tokens=settings.min_completion_length,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            min_p=settings.min_p,
            repetition_penalty=settings.repetition_penalty,
            stop_ids=renderer.stop_ids,
            stop_strings=tuple(settings.stop),
        )

    def with_settings(self, settings: SamplingConfig) -> "PromptEncoder":
        return PromptEncoder(self.renderer, settings, *self._contexts)

    def serving(self, temperature: float) -> SamplingParams:
        """As the model will be used: a minimum length could hide that it has learnt to say nothing."""
        return replace(self.params, temperature=temperature, min_tokens=0)

    def encode(self, messages: Sequence[Message], tools: Tools = ()) -> Tokens:
        asked = tuple(messages), tools
        if self._last is None or self._last[0] != asked:  # the members of a group ask one after another
            ids = self.renderer.encode(messages, tools)
            if len(ids) > self.limit and self._settings.long_prompts != "truncate":
                cause = f"The prompt has {len(ids):,} tokens, and the limit is {self.limit:,}."
                raise PromptTooLong(f"{cause} {self._fix(len(ids))}")
            if len(ids) > self.limit:
                self._warn_once(
                    "A prompt has %d tokens. Such prompts are cut from the left to %d.", len(ids), self.limit
                )
                self._has_cut = True
                ids = self.renderer.encode(self.fitted(messages, tools), tools)
            self._last = asked, ids
        return self._last[1]

    def was_cut(self, messages: Sequence[Message], tools: Tools = ()) -> bool:
        """For an opening that has been through `encode`. This costs nothing in a run that cuts none."""
        return self._has_cut and len(self.renderer.encode(messages, tools)) > self.limit

    def fitted(self, messages: Sequence[Message], tools: Tools = ()) -> Sequence[Message]:
        """What `encode` keeps of an opening. Later turns go on from that."""
        if not self.was_cut(messages, tools):
            return messages
        return shortened(self.renderer, messages, self.limit, tools)

    def length(self, row: Row) -> int:
        """In tokens, before any cut. 0 for a row that leaves the opening to its environment."""
        return len(self.renderer.encode(row.messages, row.tools)) if row.has_prompt else 0

    def usable(self, rows: Sequence[Row]) -> list[Row]:
        """Apply `long_prompts`, and refuse what the model cannot be shown."""
        long = self.too_long(rows)
        if self._settings.long_prompts == "truncate" or not long:
            return list(rows)
        cause = f"{len(long):,} of {len(rows):,} prompts are over the limit of {self.limit:,} tokens."
        if self._settings.long_prompts == "error":
            row, longest = max(long, key=lambda entry: entry[1])
            raise InputError(f"{cause} This, the longest, has {longest:,} tokens. {self._fix(longest)}", row.place)
        log.warning("%s They are dropped.", cause)
        dropped = {row.key for row, _ in long}
        return [row for row in rows if row.key not in dropped]

    def too_long(self, rows: Sequence[Row]) -> list[tuple[Row, int]]:
        """With their lengths. It also tries the chat template on each order of roles."""
        long = []
        overheads: dict[tuple[str, ...], int] = {}
        for row in rows:
            roles = tuple(message["role"] for message in row.messages)
            try:
                self.renderer.require_embeddings(row.messages)
                # A token is a byte or more, so most rows are seen to fit without being tokenized.
                size = sum(len(str(value).encode()) + 1 for message in row.messages for value in message.values())
                if roles in overheads and overheads[roles] + size <= self.limit:
                    continue
                length = self.length(row)
                if roles not in overheads and length > self.limit and self._settings.long_prompts == "truncate":
                    shortened(self.renderer, row.messages, self.limit, row.tools)
            except InputError as error:
                raise InputError(str(error), row.place) from None
            overheads[roles] = min(length, overheads.get(roles, length))
            if length > self.limit:
                long.append((row, length))
        return long

    def _fix(self, length: int) -> str:
        choices = "set sampling.long_prompts to truncate or drop."
        if length + self._settings.completion_limit <= self.context:
            return f"Set sampling.max_prompt_length to {length}, or {choices}"
        if length < self.context:
            raised = f" and max_prompt_length to {length}" if self._settings.max_prompt_length else ""
            return f"Set sampling.max_completion_length to {self.context - length} or less{raised}, or {choices}"
        return f"An episode holds {self.context:,} tokens in all. Shorten the prompts, or {choices}"
