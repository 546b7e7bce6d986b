"""Getting a reply that can be read: from the cache, or from the judge in a few tries."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar
from weakref import WeakValueDictionary

from pawl.chat.cache import ReplyCache
from pawl.chat.chat import Ask, Chat, Reply, Unanswered

T = TypeVar("T")

_MOST_REPEATS = 2


class Asker:
    def __init__(self, chat: Chat, cache: ReplyCache | None, retries: int) -> None:
        self._chat, self._cache, self._repeats = chat, cache, min(retries, _MOST_REPEATS)
        self._under_way: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def __call__(self, ask: Ask, read: Callable[[Reply], T]) -> T:
        """`read` raises ValueError for a reply that is of no use. Such a reply is never kept."""
        if self._cache is None:
            return (await self._afresh(ask, read))[1]
        # At the gate, two models often give the same answer at the same moment. They must get the same grade.
        async with self._under_way.setdefault(repr(ask), asyncio.Lock()):
            if kept := self._cache.get(ask):
                try:
                    return read(kept)
                except ValueError:
                    pass
            reply, result = await self._afresh(ask, read)
            self._cache.put(ask, reply)
            return result

    async def _afresh(self, ask: Ask, read: Callable[[Reply], T]) -> tuple[Reply, T]:
        """A greedy judge would fail in the same way again, so later tries are sampled."""
        for again in range(self._repeats + 1):
            variant = replace(ask, seed=ask.seed + again, temperature=max(ask.temperature, 0.7)) if again else ask
            reply = await self._chat.reply(variant)
            try:
                return reply, read(reply)
            except ValueError as error:
                problem = f"its reply cannot be read, as {error}: {reply.text[-200:]!r}"
            if reply.first_tokens:  # sampling does not change them
                break
        raise Unanswered(problem)
