"""The policy talks to a frozen counterpart. Each side sees itself as the assistant, and the other as the user."""

from collections.abc import Mapping
from typing import Any

from pawl.chat.chat import Ask, Chat, Unanswered
from pawl.config.envs import DialogueEnv
from pawl.data.prompts import RowTemplate
from pawl.envs.env import Env, EnvFailure, Step
from pawl.episode import Message, Row, spoken
from pawl.errors import InputError, RunError

_SILENCE = "..."  # many servers refuse an empty message


class Script:
    """The settings, compiled."""

    def __init__(self, settings: DialogueEnv, chat: Chat, constants: Mapping[str, Any]) -> None:
        self.settings, self.chat, counterpart = settings, chat, settings.counterpart
        self.system = RowTemplate(counterpart.system or "", "env.counterpart.system", constants)
        self.prompt = RowTemplate(counterpart.prompt, "env.counterpart.prompt", constants)
        condition = settings.stop_when or "False"
        self._stop = RowTemplate(
            condition if "{" in condition else f"{{{{ {condition} }}}}", "env.stop_when", constants
        )
        self.variables = self.system.variables | self.prompt.variables
        """The columns that the counterpart is told of."""

    def check(self, row: Row) -> None:
        self.system.render(row.values, row.place)
        self.prompt.render(row.values, row.place)
        self.stops(row, "", "")

    def stops(self, row: Row, message: str, reply: str) -> bool:
        verdict = self._stop.render({**row.values, "message": message, "reply": reply}, row.place).strip().lower()
        if verdict not in ("true", "false", ""):
            raise InputError(f'env.stop_when gives "{verdict[:40]}". Write a condition: "\'bye\' in reply".', row.place)
        return verdict == "true"


class Dialogue(Env):
    def __init__(self, script: Script, group_seed: int, seed: int) -> None:
        self._script, self._group_seed, self._seed = script, group_seed, seed
        self._view: list[Message] = []

    async def reset(self, row: Row) -> tuple[Message, ...]:
        self._row, script = row, self._script
        if (system := script.system.render(row.values, row.place)).strip():
            self._view.append({"role": "system", "content": system})
        if script.settings.opens == "policy":
            return row.messages
        # With the group's seed, so that its members answer the same opening.
        first = await self._hear(script.prompt.render(row.values, row.place), self._group_seed)
        if not row.has_prompt:
            return (*row.messages, {"role": "user", "content": first})
        *earlier, last = row.messages
        return (*earlier, {**last, "content": f"{last['content']}\n\n{first}"})

    async def step(self, message: Message) -> Step:
        said = spoken(message["content"])
        reply = await self._hear(said, self._seed + len(self._view))
        try:
            return Step(({"role": "user", "content": reply},), done=self._script.stops(self._row, said, reply))
        except InputError as error:
            raise RunError(str(error)) from error

    async def _hear(self, said: str, seed: int) -> str:
        settings = self._script.settings.counterpart
        self._view.append({"role": "user", "content": said or _SILENCE})
        try:
            ask = Ask(tuple(self._view), settings.max_tokens, settings.temperature, settings.top_p, seed)
            reply = spoken((await self._script.chat.reply(ask)).text) or _SILENCE
        except Unanswered as failure:
            raise EnvFailure(f"the counterpart did not answer: {failure}") from None
        self._view.append({"role": "assistant", "content": reply})
        return reply
