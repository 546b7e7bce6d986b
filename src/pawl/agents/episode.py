"""One run of an agent. Each of its calls is sampled from the policy, and becomes a turn."""

import asyncio
import math
import reprlib
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pawl.agents.blame import blames_the_policy, mistake_in
from pawl.errors import RunError
from pawl.rollout import Actor, OutOfTime, new_cache_key, said, unscored, within
from pawl.seeds import derive_seed
from pawl.server.prompts import Prompt, Prompts, as_message, chat_fields, messages_of
from pawl.server.protocol import ChatBody, ChatMessage, ContextFull, Refusal
from pawl.server.reader import Piece, Reader
from pawl.threads import cancel
from pawl.types import Ending, EnvFailure, Episode, Message, Request, Row, Turn, prefill_of
from pawl.usercode import place_of, summary

_NO_CALL = "the agent made no call with the client that it was given"


@dataclass(frozen=True)
class Outcome:
    """What the agent returned, or raised."""

    value: Any = None
    error: BaseException | None = None


@dataclass(frozen=True)
class _Call:
    number: int
    body: ChatBody
    messages: Sequence[Message]
    cache_key: int
    turn: Turn
    piece: Piece
    """What the agent was told."""
    said: str

    def leads_to(self, messages: Sequence[Message]) -> bool:
        return len(self.messages) < len(messages) and messages[: len(self.messages)] == self.messages


class Gathering:
    """Calls trickle in over HTTP. Those that come close together start together, so equal answers still run once."""

    _GAP, _MOST_GAPS = 0.02, 25

    def __init__(self) -> None:
        self._arrivals = 0
        self._quiet: asyncio.Task[None] | None = None

    async def wait(self) -> None:
        self._arrivals += 1
        if self._quiet is None or self._quiet.done():
            self._quiet = asyncio.create_task(self._until_quiet())
        await asyncio.shield(self._quiet)

    async def _until_quiet(self) -> None:
        for _ in range(self._MOST_GAPS):
            before = self._arrivals
            await asyncio.sleep(self._GAP)
            if self._arrivals == before:
                return


class AgentEpisode:
    def __init__(self, actor: Actor, row: Row, draw: int, member: int, prompts: Prompts, gathering: Gathering) -> None:
        self._actor, self._row, self._draw, self._member = actor, row, draw, member
        self._prompts, self._gathering = prompts, gathering
        self._asked: Counter[int] = Counter()
        """How often each prompt has been, by its hash."""
        self._calls: list[_Call] = []
        self._unfollowed: list[_Call] = []
        """Those that the agent has not gone on from. If it makes one call at a time, that is the last."""
        self._is_parallel = False
        self._limit: tuple[Ending, str] | None = None
        """What its latest call was refused for."""
        self._sampling: set[asyncio.Task[Piece]] = set()
        self._cache_keys: list[int] = []
        self._aborted: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._is_over = False
        self._clock, self._seconds_left = asyncio.timeout(None), actor.limits.max_seconds

    async def follow(self, agent: asyncio.Future[Outcome]) -> Episode:
        """A call that is still being sampled when the agent ends is no turn."""
        try:
            async with self._clock:
                self._set_clock()
                ends: list[asyncio.Future[Any]] = [agent, self._aborted]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        except TimeoutError:
            return unscored(self._episode(), OutOfTime(self._actor.limits.max_seconds), self._actor, self._row)
        finally:
            self._is_over = True
            agent.cancel()
            await cancel(list(self._sampling))
            for key in self._cache_keys:
                self._actor.sampler.forget(key)
        if self._aborted.done():
            error = self._aborted.result()
            if isinstance(error, EnvFailure):  # a served model gave no answer
                return unscored(self._episode(), error, self._actor, self._row)
            raise error
        return self._concluded(agent.result())

    def abort(self, error: BaseException) -> None:
        """For what must stop the run, and that the agent might catch."""
        if not self._aborted.done():
            self._aborted.set_result(error)

    def answer(self, body: ChatBody) -> AsyncGenerator[Piece]:
        number, most = self._asked.total(), self._actor.limits.max_turns
        try:
            prompt = self._prompts.of_chat(body)
        except ContextFull:
            self._limit = ("max_total_tokens", "the context was full") if self._calls else None
            raise
        if number + body.n > most:
            self._limit = "max_turns", f"the agent asked for more than env.max_turns, which is {most}"
            raise Refusal(f"This episode has had its {most} turns (env.max_turns).")
        self._limit, self._is_parallel = None, self._is_parallel or number > len(self._calls)
        messages = messages_of(body)
        self._unfollowed = [call for call in self._unfollowed if self._is_parallel and not call.leads_to(messages)]
        # By the prompt, so that a seed does not depend on the order in which calls side by side arrive.
        name = hash(prompt.ids)
        repeats = range(self._asked[name], self._asked[name] + body.n)
        self._asked[name] += body.n
        seeds = [derive_seed(self._actor.seed, self._draw, self._member, name, repeat) for repeat in repeats]
        return self._pieces(partial(self._sample, body, messages, prompt, number), seeds)

    async def _pieces(
        self, sample: Callable[[int, int], Coroutine[Any, Any, Piece]], seeds: Sequence[int]
    ) -> AsyncGenerator[Piece]:
        """`sample` is given the index and the seed of each choice."""
        over = Refusal("This episode is over.", 401)
        if self._is_over:
            raise over
        tasks = [asyncio.create_task(sample(index, seed)) for index, seed in enumerate(seeds)]
        self._sampling.update(tasks)
        self._set_clock()
        try:
            await asyncio.wait(tasks)
        finally:
            self._sampling.difference_update(tasks)
            self._set_clock()
            for task in tasks:
                task.cancel()
        for task in tasks:
            if not task.cancelled() and (error := task.exception()):
                self.abort(error)
        if self._is_over or self._aborted.done():
            raise over
        for task in tasks:
            yield task.result()

    async def _sample(
        self, body: ChatBody, messages: Sequence[Message], prompt: Prompt, number: int, index: int, seed: int
    ) -> Piece:
        """The run's settings decide how tokens are drawn. The agent's stop strings count, as its loop needs them."""
        actor, renderer, key = self._actor, self._actor.encoder.renderer, new_cache_key()
        params = replace(
            within(actor.params, actor.encoder.context - len(prompt.ids)),
            stop_strings=(*actor.params.stop_strings, *body.stop),
            top_logprobs=max(actor.params.top_logprobs, body.top_logprobs * body.logprobs),
        )
        request = Request(
            prompt.ids, prompt.held(params), actor.slot, seed, self._draw, key, chat_fields(body, messages)
        )
        self._cache_keys.append(key)
        await self._gathering.wait()
        turn = await actor.sampler.sample(request)
        others = [dict(list(top.items())[: body.top_logprobs]) for top in turn.top_logprobs]
        reader = Reader(index, prompt.ids, request.params, renderer, body, seed)
        piece = reader.read(turn.sampled_ids, turn.logprobs, others, turn.stop_reason)
        call = _Call(number + index, body, messages, key, turn, piece, said(renderer, messages, turn))
        for earlier in self._calls:
            if earlier.leads_to(messages):
                actor.sampler.forget(earlier.cache_key)  # this call's cache holds what is still of use
        self._calls.append(call)
        self._unfollowed.append(call)
        return piece

    def _set_clock(self) -> None:
        """It runs only while no call is being sampled."""
        if self._seconds_left is None or self._is_over or self._clock.expired():
            return
        now, deadline = asyncio.get_running_loop().time(), self._clock.when()
        if deadline is not None:
            self._seconds_left = deadline - now
        self._clock.reschedule(None if self._sampling else now + self._seconds_left)

    def _concluded(self, outcome: Outcome) -> Episode:
        episode, error = self._episode(), outcome.error
        if self._limit:
            return self._forfeited(episode, *self._limit)
        if error is not None:
            place = place_of(error)
            raised = f"the agent raised {summary(error)}".rstrip(".") + (f" at {place}" if place else "")
            mistakes = [mistake_in(call.body, call.piece, call.said) for call in self._unfollowed]
            if mistake := next(filter(None, mistakes), None):
                return self._forfeited(episode, "policy_error", f"{mistake}, and {raised}")
            answers = [call.piece.text for call in self._unfollowed if not call.piece.calls]
            if self._calls and blames_the_policy(error, answers):
                return self._forfeited(episode, "policy_error", raised)
            return unscored(episode, EnvFailure(raised), self._actor, self._row)
        reward = self._as_reward(outcome.value)
        if not self._calls or not math.isfinite(reward or 0):
            failure = EnvFailure(f"the agent returned {reward}" if self._calls else _NO_CALL)
            return unscored(episode, failure, self._actor, self._row)
        earlier = (None,) * (len(self._calls) - 1)
        return replace(episode, turn_rewards=(*earlier, reward), has_env_reward=reward is not None)

    def _forfeited(self, episode: Episode, ending: Ending, cause: str) -> Episode:
        warning = "%s  An episode earns the lowest reward: %s. Later ones are noted in rollouts.jsonl only."
        self._actor.warn_once(warning, self._row.place, cause, kind=ending)
        return replace(episode, ending=ending, is_forfeited=True, notes={"env/error": cause})

    def _as_reward(self, value: Any) -> float | None:
        try:
            if isinstance(value, str | bytes):
                raise TypeError
            return None if value is None else float(value)
        except (TypeError, ValueError, OverflowError):
            fix = "It must return the episode's reward, or None to leave that to `rewards`."
            raise RunError(f"{self._row.place}  The agent returned {reprlib.repr(value)}. {fix}") from None

    def _episode(self) -> Episode:
        calls = sorted(self._calls, key=lambda call: call.number)
        if not calls:
            return Episode(self._row.messages, (), ())
        opening, *later = _new_messages(calls)
        replies: list[Message] = []
        for call, new in zip(calls, [[], *later], strict=True):
            replies += [*new, {"role": "assistant", "content": call.said}]
        return Episode(tuple(opening), tuple(replies), tuple(call.turn for call in calls))


def _new_messages(calls: Sequence[_Call]) -> list[list[Message]]:
    """For each call, its messages from where they leave every earlier call's conversation."""
    conversations: list[list[Any]] = []
    new = []
    for call in calls:
        messages = call.messages[:-1] if prefill_of(call.messages) else call.messages
        gists = list(map(_gist, messages))
        shown = max((_shared_length(gists, earlier) for earlier in conversations), default=0)
        new.append(list(messages[shown:]))
        told = ChatMessage(role="assistant", content=call.piece.text, tool_calls=list(call.piece.calls))
        conversations.append([*gists, _gist(as_message(told))])
    return new


def _shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    length = min(len(one), len(other))
    return next((index for index in range(length) if one[index] != other[index]), length)


def _gist(message: Message) -> tuple[Any, ...]:
    """What stays the same when a framework sends a message back."""
    return message["role"], message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())]
