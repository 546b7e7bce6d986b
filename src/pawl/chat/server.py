"""A frozen model behind an OpenAI-compatible server."""

import json
import logging
import math
import re
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from pawl.chat.chat import MOST_ALTERNATIVES, Ask, Reply, TooLong, Unanswered
from pawl.config.chat import ChatSettings
from pawl.endpoint import Endpoint, Refused, Unavailable
from pawl.errors import InputError, RunError, did_you_mean
from pawl.text import whole_characters

log = logging.getLogger(__name__)

_TOO_LONG = re.compile(r"context[ _](length|window|size)|max_model_len|too (long|large|many tokens)", re.IGNORECASE)
# A server's tokenizer turns these into control tokens even inside a message, where they would end it.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|\uff5c][^\s<>]{1,40}>|/?s>|[be]os>|(start|end)_of_turn>)|\[(?=/?(INST|SYSTEM_PROMPT)\])"
)


class ServerChat:
    def __init__(self, name: str, settings: ChatSettings) -> None:
        assert settings.url is not None
        address = urlsplit(settings.url)
        url = address._replace(path=address.path.removesuffix("/chat/completions") or "/v1").geturl()
        self._name, self._settings = name, settings
        self._endpoint = Endpoint(url, settings.api_key_env, settings.timeout)
        self.identity = json.dumps([url, settings.model, settings.chat_template_kwargs])
        self._left_out: set[str] = {"max_completion_tokens"}
        self._opens_thinking = False

    async def reply(self, ask: Ask) -> Reply:
        try:
            return self._with_opening_tag(await self._complete(ask, self._settings.retries))
        except Unavailable as failure:
            raise Unanswered(f"{failure}, at the last of {self._settings.retries + 1} tries") from None
        except Refused as refusal:
            if refusal.status in (401, 402, 403, 404):
                raise RunError(f"{self._name}: {self._endpoint.url} now refuses requests. {refusal}") from None
            is_too_long = refusal.status == 413 or _TOO_LONG.search(refusal.message)
            raise (TooLong if is_too_long else Unanswered)(str(refusal)) from None

    async def check(self, needs_probabilities: bool) -> None:
        """One short question, so that a wrong address, key or model name shows before anything else is paid for."""
        # With the real limits, lest a refusal of them be taken later for an episode that is too long.
        most, alternatives = (1, MOST_ALTERNATIVES) if needs_probabilities else (self._settings.max_tokens, 0)
        hello = Ask(({"role": "user", "content": "Say yes."},), most, alternatives=alternatives)
        url, variable = self._endpoint.url, self._settings.api_key_env
        try:
            reply = self._with_opening_tag(await self._complete(hello, self._settings.retries))
        except Unavailable as failure:
            raise InputError(
                f"{url} does not answer: {failure}. Start the server, or correct `url`.", self._name
            ) from None
        except Refused as refusal:
            key = (
                f"Check the key in {variable}." if variable else "Name the variable that holds its key in api_key_env."
            )
            fix = key if refusal.status in (401, 403) else await self._models_on_offer()
            raise InputError(f"{url} refuses the request. {refusal}\n{fix}", self._name) from None
        if needs_probabilities and not reply.first_tokens:
            raise InputError(f"{url} gives no token probabilities. Use `mode: grade`, or another server.", self._name)
        if not needs_probabilities and ("think>" in reply.text or (reply.is_cut_off and not reply.text)):
            fix = "If it is cut off, raise that, or set chat_template_kwargs: {enable_thinking: false}."
            log.warning("%s thinks before it answers, and its max_tokens is %d. %s", self._name, most, fix)

    async def close(self) -> None:
        await self._endpoint.close()

    def _with_opening_tag(self, reply: Reply) -> Reply:
        """Some templates write `<think>` for the model, so that reasoning which is cut off would pass for an answer."""
        self._opens_thinking |= "</think>" in reply.text and "<think>" not in reply.text
        is_reasoning = self._opens_thinking and reply.is_cut_off and "think>" not in reply.text
        return replace(reply, text=f"<think>{reply.text}") if is_reasoning else reply

    async def _complete(self, ask: Ask, retries: int) -> Reply:
        """Servers differ in the optional fields that they take, and name the one that they refuse."""
        while True:
            body = self._body(ask)
            try:
                return await self._endpoint.call("/chat/completions", body, read=_reply, retries=retries)
            except Refused as refusal:
                named = {field for field in ("max_tokens", "temperature", "top_p", "seed") if field in refusal.message}
                is_about_a_field = re.search("unsupported|not support|unknown|not permitted", refusal.message, re.I)
                if not (is_about_a_field and named & body.keys()):
                    raise
                for field in sorted(named & {"temperature", "top_p"} - self._left_out):
                    log.warning("%s: the server refuses `%s`, so its own default applies.", self._name, field)
                self._left_out |= named
                if "max_tokens" in named:
                    self._left_out.discard("max_completion_tokens")

    def _body(self, ask: Ask) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self._settings.model,
            "messages": [
                {"role": message["role"], "content": _CONTROL_TOKEN.sub("\\g<0>\u200b", message["content"])}
                for message in ask.messages
            ],
            "max_tokens": ask.max_tokens,
            "max_completion_tokens": ask.max_tokens,
            "temperature": ask.temperature,
            "top_p": ask.top_p,
            "seed": ask.seed % 2**31,
        }
        if ask.alternatives:  # some servers report probabilities after temperature, which at 0 leaves one token
            body |= {"logprobs": True, "top_logprobs": ask.alternatives, "temperature": 1.0, "top_p": 1.0}
            del body["seed"]  # the drawn token is not read, and a seed can crash vLLM's CPU build
        if self._settings.chat_template_kwargs:
            body["chat_template_kwargs"] = self._settings.chat_template_kwargs
        return {field: value for field, value in body.items() if field not in self._left_out}

    async def _models_on_offer(self) -> str:
        try:
            names = await self._endpoint.call("/models", read=lambda reply: [str(m["id"]) for m in reply["data"]])
        except (Unavailable, Refused):
            return "Check `url`, which usually ends in /v1, and `model`."
        if self._settings.model in names:
            return "Check this entry's settings against the server's."
        return f"Check `model`.{did_you_mean(str(self._settings.model), names)} It offers: {', '.join(names[:10])}."


def _reply(reply: Any) -> Reply:
    choice = reply["choices"][0]
    if not isinstance(text := choice["message"].get("content") or "", str):
        raise TypeError
    first_tokens: dict[str, float] = {}
    for position in ((choice.get("logprobs") or {}).get("content") or [])[:1]:
        for entry in position.get("top_logprobs") or []:
            if (logprob := entry["logprob"]) is not None and logprob < 1e-3:  # which NaN is not
                first_tokens[str(entry["token"])] = first_tokens.get(entry["token"], 0.0) + math.exp(logprob)
    spent = (reply.get("usage") or {}).get("total_tokens") or 0
    return Reply(
        whole_characters(text), choice.get("finish_reason") == "length", max(0, int(spent)), first_tokens or None
    )
