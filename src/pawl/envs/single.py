"""One prompt, one answer."""

from pawl.envs.env import Env, Step
from pawl.episode import Message, Row


class Single(Env):
    async def reset(self, row: Row) -> tuple[Message, ...]:
        return row.messages

    async def step(self, message: Message) -> Step:
        return Step(done=True)
