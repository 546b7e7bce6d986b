"""`vllm-server`: which server answers a request, and what happens when it does not."""

import asyncio
import logging
from collections import Counter
from collections.abc import Hashable, Sequence

from pawl.endpoint import Refused, Unavailable
from pawl.episode import Turn
from pawl.errors import RunError
from pawl.sampling.sampler import Request
from pawl.sampling.vllm.sampler import Draw
from pawl.sampling.vllm.server import Server
from pawl.sampling.vllm.shelf import Shelved
from pawl.threads import cancel

log = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 2.0, 60.0
"""In seconds. vLLM takes a minute or more to restart."""


class Fleet:
    def __init__(self, servers: Sequence[Server], retries: int) -> None:
        self._servers, self._retries = servers, retries
        self.replicas = len(servers)
        self._busy: Counter[Server] = Counter()
        self._down: dict[Server, asyncio.Task[None]] = {}
        """Each with the task that waits for it to come back."""

    async def run(self, draw: Draw, request: Request, adapter: Shelved | None) -> Turn:
        failures: dict[Server, Unavailable] = {}
        for attempt in range(self._retries + 1):
            if attempt:
                await asyncio.sleep(min(FIRST_PAUSE * 2 ** min(attempt - 1, 16), LONGEST_PAUSE))
            failures = {}
            while untried := [server for server in self._servers if server not in failures]:
                server = self._choose(untried, request.group)
                self._busy[server] += 1
                try:
                    return await draw(await server.replica(adapter))
                except Unavailable as failure:
                    failures[server] = failure
                    self._set_aside(server, failure)
                except Refused as refusal:
                    raise RunError(f"{server.url} refuses a request. {refusal}") from None
                finally:
                    self._busy[server] -= 1
        reasons = "".join(f"\n  {server.url}: {failure}." for server, failure in failures.items())
        raise RunError(f"No server in sampling.urls answers, after {self._retries} more tries.{reasons}")

    async def unload(self, adapter: Shelved) -> bool:
        return all(await asyncio.gather(*(server.unload(adapter) for server in self._servers)))

    def forget(self, conversation: Hashable) -> None:
        """A server keeps its own cache."""

    async def aclose(self) -> None:
        await cancel(list(self._down.values()))
        for server in self._servers:
            await server.close()

    def _choose(self, untried: list[Server], group: int | None) -> Server:
        """A group has a home, which holds its prompt and its earlier turns. The homeless are spread over the rest."""
        candidates = [server for server in untried if server not in self._down] or untried
        if group is None:
            return min(candidates, key=self._busy.__getitem__)
        lap, home = divmod(group, len(self._servers))
        return self._servers[home] if self._servers[home] in candidates else candidates[lap % len(candidates)]

    def _set_aside(self, server: Server, failure: Unavailable) -> None:
        if server not in self._down:
            log.warning("%s is not sampling: %s.", server.url, failure)
            self._down[server] = asyncio.create_task(self._await_return(server))

    async def _await_return(self, server: Server) -> None:
        pause = FIRST_PAUSE
        while True:
            await asyncio.sleep(pause)
            try:
                await server.offer()
            except Unavailable:
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                log.info("%s answers again.", server.url)
                del self._down[server]
                return
