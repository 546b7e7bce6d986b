"""The policy talks to a frozen counterpart. Each side sees itself as the assistant, and the other as the user."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from pawl.config.envs import DialogueEnv
from pawl.data.prompts import RowTemplate
from pawl.data.records import find_column, missing_column
from pawl.errors import InputError, RunError
from pawl.seeds import derive_seed
from pawl.text import as_text, spoken
from pawl.types import Chat, ChatError, ChatRequest, Env, EnvFailure, Message, Row, Step

_SILENCE = "..."  # many servers refuse an empty message


class UserSimulator:
    """The counterpart, and its templates."""

    def __init__(self, settings: DialogueEnv, chat: Chat, constants: Mapping[str, Any]) -> None:
        self.settings, self.chat, counterpart = settings, chat, settings.counterpart
        self.system = RowTemplate(counterpart.system or "", "env.counterpart.system", constants)
        self.prompt = RowTemplate(counterpart.prompt, "env.counterpart.prompt", constants)
        condition = settings.stop_when or "False"
        is_template = "{{" in condition or "{%" in condition
        self._stop = RowTemplate(condition if is_template else f"{{{{ {condition} }}}}", "env.stop_when", constants)
        self.variables = self.system.variables | self.prompt.variables
        """The columns that the counterpart is told of."""
        self._columns_to_stop = self._stop.variables - {"message", "reply", *constants}
        self._openings: dict[int, asyncio.Task[str]] = {}

    def check(self, row: Row) -> None:
        self.system.render(row.values, row.place)
        self.prompt.render(row.values, row.place)
        for name in sorted(self._columns_to_stop):  # a trial would not reach those behind an `and`
            if not find_column(row.values, name):
                raise missing_column("env.stop_when", name, row.values, row.place)
        self.stops(row, _SILENCE, _SILENCE)

    def stops(self, row: Row, message: str, reply: str) -> bool:
        verdict = self._stop.render({**row.values, "message": message, "reply": reply}, row.place).strip().lower()
        if verdict not in ("true", "false", ""):
            raise InputError(f'env.stop_when gives "{verdict[:40]}". Write a condition: "\'bye\' in reply".', row.place)
        return verdict == "true"

    async def reply(self, view: Sequence[Message], seed: int) -> str:
        """What the counterpart says, without its reasoning."""
        settings = self.settings.counterpart
        try:
            reply = await self.chat.reply(
                ChatRequest(tuple(view), settings.max_tokens, settings.temperature, settings.top_p, seed)
            )
        except ChatError as failure:
            raise EnvFailure(f"the counterpart did not answer: {failure}") from None
        except InputError as error:
            raise RunError(f"env.counterpart  {error}") from error
        said = as_text(spoken(reply.text))
        if not said and reply.is_cut_off:
            fix = "Raise its max_tokens, or turn its thinking off in chat_template_kwargs"
            raise EnvFailure(f"the counterpart was cut off before it had said anything. {fix}")
        return said or _SILENCE

    async def opening(self, view: Sequence[Message], group_seed: int) -> str:
        """Asked once for a whole group, whose members begin together. A seed alone does not bind a server."""

        def settle(task: asyncio.Task[str]) -> None:
            del self._openings[group_seed]
            if not task.cancelled():
                task.exception()  # there may be nobody left to hear of it

        if group_seed not in self._openings:
            self._openings[group_seed] = asyncio.create_task(self.reply(view, group_seed))
            self._openings[group_seed].add_done_callback(settle)
        return await asyncio.shield(self._openings[group_seed])


class Dialogue(Env):
    def __init__(self, user: UserSimulator, group_seed: int, seed: int) -> None:
        self._user, self._group_seed, self._seed = user, group_seed, seed
        self._view: list[Message] = []

    async def reset(self, row: Row) -> tuple[Message, ...]:
        self._row, user = row, self._user
        system = user.system.render(row.values, row.place)
        if system.strip():
            self._view.append({"role": "system", "content": system})
        if user.settings.opens == "policy":
            return row.messages
        self._view.append({"role": "user", "content": user.prompt.render(row.values, row.place) or _SILENCE})
        first = await user.opening(tuple(self._view), self._group_seed)
        self._view.append({"role": "assistant", "content": first})
        if not row.has_prompt:
            return (*row.messages, {"role": "user", "content": first})
        *earlier, last = row.messages
        return (*earlier, {**last, "content": f"{last['content']}\n\n{first}"})

    async def step(self, message: Message) -> Step:
        said = spoken(message["content"])
        self._view.append({"role": "user", "content": said or _SILENCE})
        reply = await self._user.reply(self._view, derive_seed(self._seed, len(self._view)))
        self._view.append({"role": "assistant", "content": reply})
        try:
            return Step(({"role": "user", "content": reply},), done=self._user.stops(self._row, said, reply))
        except InputError as error:
            raise RunError(str(error)) from error
