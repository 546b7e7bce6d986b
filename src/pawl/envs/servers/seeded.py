"""An episode on a server that gives the same problem for the same seed."""

from contextlib import AsyncExitStack

from pawl.envs.env import Env, EnvFailure, Step
from pawl.envs.servers.actions import json_action, tool_actions, tool_message
from pawl.envs.servers.link import Link
from pawl.envs.servers.session import Action, Rejected, Result, Session
from pawl.envs.servers.tasks import ProbedTask
from pawl.episode import Message, Row


class SeededEpisode(Env):
    """It takes a session only once it has an action, so a server with room for one does not hold up sampling."""

    def __init__(self, link: Link, task: ProbedTask) -> None:
        self._link, self._task, self._open = link, task, AsyncExitStack()
        self._session: Session | None = None
        self._history: list[tuple[Action, Result]] = []
        self._is_in_step = False
        """Whether the server's episode is where this one is."""

    async def reset(self, row: Row) -> tuple[Message, ...]:
        self._row = row
        return row.messages

    async def step(self, message: Message) -> Step:
        results: list[Result] = []
        try:
            actions = tool_actions(message, self._task.tools) if self._task.tools else [json_action(message)]
            if not (actions or self._history):
                raise Rejected("the answer calls no tool")
            for action in actions:
                results.append(await self._act(action))
                if results[-1].done:
                    break
        except Rejected as refusal:
            return self._link.invalid(refusal, _total(results) or 0.0)
        if not results:
            return Step(done=True)
        if results[-1].done:
            was_paid = _total([result for _, result in self._history]) is not None
            return self._link.last(self._task, results[-1], _total(results), was_paid)
        return Step(tuple(map(self._shown, results)), _total(results))

    async def close(self) -> None:
        await self._open.aclose()

    async def _act(self, action: Action) -> Result:
        session = self._session = self._session or await self._open.enter_async_context(self._link.server.session())

        async def attempt() -> Result:
            # A step that failed may have been taken all the same, so it is never simply sent again.
            was_in_step, self._is_in_step = self._is_in_step, False
            if not was_in_step:
                await self._replay(session)
            result = await session.step(action)
            self._is_in_step = True
            return result

        try:
            result = await self._link.patiently(attempt)
        except Rejected:
            self._link.answered()
            raise
        self._link.answered()
        self._history.append((action, result))
        return result

    async def _replay(self, session: Session) -> None:
        """Bring a fresh episode to where this one is, and check that it shows all that the policy was shown."""
        if (await self._link.reset(session, self._task, self._row.values["seed"])).messages != self._row.messages:
            raise EnvFailure("its seed now gives another problem. Has the server changed, or has it another client?")
        for action, before in self._history:
            try:
                now = await session.step(action)
            except Rejected:
                now = None
            if not now or (now.reward, now.done, self._shown(now)) != (before.reward, False, self._shown(before)):
                raise EnvFailure("the server failed part-way, and the episode went another way when it was replayed")

    def _shown(self, result: Result) -> Message:
        if self._task.tools:
            return tool_message(result.observation)
        return self._task.wording.later(result.observation, self._row.place)


def _total(results: list[Result]) -> float | None:
    rewards = [result.reward for result in results if result.reward is not None]
    return sum(rewards) if rewards else None
