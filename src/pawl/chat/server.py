"""A frozen model behind an OpenAI-compatible server."""

import json
import logging
import math
import re
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from pawl.chat.chat import MOST_ALTERNATIVES, Ask, Reply, TooLong, Unanswered
from pawl.chat.truncation import TruncationCheck
from pawl.config.chat import ChatSettings
from pawl.endpoint import Endpoint, Refused, Unavailable
from pawl.errors import InputError, RunError, did_you_mean
from pawl.text import whole_characters

log = logging.getLogger(__name__)

_TOO_LONG = re.compile(r"context[ _](length|window|size)|max_model_len|too (long|large|many tokens)", re.IGNORECASE)
_ABOUT_A_FIELD = re.compile("unsupported|not support|unknown|unrecognized|not permitted|deprecated", re.IGNORECASE)
# A server's tokenizer turns these into control tokens even inside a message, where they would end it.
_CONTROL_TOKEN = re.compile(
    r"""<(?= [|\uff5c][^\s<>]{1,40}> | \w{1,40}\|> | /?s> | (\w+:)?[be]os> | sop> | (start|end)_of_\w+>
            | (SPECIAL|extra_id)_\d+> )
      | \[(?= \|\w+\|\] | /?(INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|MODEL_SETTINGS|gMASK)\] )""",
    re.VERBOSE,
)
_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")
"""Finish reasons of vLLM, OpenRouter and DeepSeek that come with HTTP 200 and half a reply."""
_WITHHELD = re.compile("content_filter|refusal|safety|recitation|prohibited|blocklist|spii", re.IGNORECASE)
"""Gemini adds its reason, as in `content_filter: RECITATION`, and may then send no message."""


class ServerChat:
    def __init__(self, name: str, settings: ChatSettings) -> None:
        assert settings.url is not None
        address = urlsplit(settings.url)
        url = address._replace(path=address.path.removesuffix("/chat/completions") or "/v1").geturl()
        self._name, self._settings = name, settings
        self._endpoint = Endpoint(url, settings.api_key_env, settings.timeout)
        self._served_by = ""
        self._truncation = TruncationCheck(self._complete)
        self._left_out = {"max_completion_tokens"}
        self._optional = {"max_tokens", "temperature", "top_p", "seed"}
        if set(settings.chat_template_kwargs or ()) == {"reasoning_effort"}:  # which has a field of its own too
            self._optional.add("chat_template_kwargs")
        self._opens_thinking = False

    @property
    def identity(self) -> str:
        settings = self._settings
        return json.dumps([self._endpoint.url, settings.model, settings.chat_template_kwargs, self._served_by])

    async def reply(self, ask: Ask) -> Reply:
        try:
            return await self._truncation.checked(ask, await self._complete(ask))
        except Unavailable as failure:
            raise Unanswered(f"{failure}, at the last of {self._settings.retries + 1} tries") from None
        except Refused as refusal:
            is_flagged = re.search("flagged|moderation", refusal.message)  # OpenRouter answers 403 to one prompt
            if (refusal.status in (401, 402, 403, 404) and not is_flagged) or refusal.is_out_of_credit:
                raise RunError(f"{self._name}: {self._endpoint.url} now refuses requests. {refusal}") from None
            is_too_long = refusal.status == 413 or _TOO_LONG.search(f"{refusal.code} {refusal.message}")
            raise (TooLong if is_too_long else Unanswered)(str(refusal)) from None

    async def check(self, needs_probabilities: bool) -> None:
        """One short question, so that a wrong address, key or model name shows before anything else is paid for."""
        # With the real limits, lest a refusal of them be taken later for an episode that is too long.
        most, alternatives = (1, MOST_ALTERNATIVES) if needs_probabilities else (self._settings.max_tokens, 0)
        hello = Ask(({"role": "user", "content": "Say yes."},), most, alternatives=alternatives)
        url = self._endpoint.url
        try:
            reply = await self._complete(hello)
        except (Unavailable, Unanswered) as failure:
            fix = "Start the server, or correct `url`."
            raise InputError(f"{url} does not answer: {failure}. {fix}", self._name) from None
        except Refused as refusal:
            raise InputError(f"{url} refuses the request. {refusal}\n{await self._fix(refusal)}", self._name) from None
        self._served_by, self._truncation.least_tokens = reply.served_by, reply.prompt_tokens
        if needs_probabilities and not reply.first_tokens:
            raise InputError(f"{url} gives no token probabilities. Use `mode: grade`, or another server.", self._name)
        if not needs_probabilities and ("think>" in reply.text or (reply.is_cut_off and not reply.text)):
            fix = (
                "If it is cut off, raise that, or set chat_template_kwargs: {enable_thinking: false} "
                "or {reasoning_effort: low}, whichever the model takes."
            )
            log.warning("%s thinks before it answers, and its max_tokens is %d. %s", self._name, most, fix)

    async def close(self) -> None:
        await self._endpoint.close()

    def _with_opening_tag(self, reply: Reply) -> Reply:
        """Some templates write `<think>` for the model, so that reasoning which is cut off would pass for an answer."""
        self._opens_thinking |= "</think>" in reply.text and "<think>" not in reply.text
        is_reasoning = self._opens_thinking and reply.is_cut_off and "think>" not in reply.text
        return replace(reply, text=f"<think>{reply.text}") if is_reasoning else reply

    async def _complete(self, ask: Ask) -> Reply:
        """Servers differ in the optional fields that they take, and name the one that they refuse."""
        while True:
            body = self._body(ask)
            try:
                reply = await self._endpoint.call(
                    "/chat/completions", body, read=_reply, retries=self._settings.retries
                )
                return self._with_opening_tag(reply)
            except Refused as refusal:
                named = {field for field in self._optional & body.keys() if field in refusal.message}
                if "cannot both" in refusal.message:  # Anthropic's models take temperature or top_p
                    named &= {"top_p"}
                elif not _ABOUT_A_FIELD.search(refusal.message):
                    raise
                if not named:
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
        if variables := self._settings.chat_template_kwargs:
            body["chat_template_kwargs"] = variables
            if "reasoning_effort" in variables:
                body["reasoning_effort"] = variables["reasoning_effort"]
        return {field: value for field, value in body.items() if field not in self._left_out}

    async def _fix(self, refusal: Refused) -> str:
        if refusal.is_out_of_credit:
            return "Add credit to the account, or use another key."
        if "logprobs" in refusal.message:
            return "Use `mode: grade`, or a model that gives token probabilities."
        if refusal.status in (401, 403):
            variable = self._settings.api_key_env
            return (
                f"Check the key in {variable}." if variable else "Name the variable that holds its key in api_key_env."
            )
        try:
            names = await self._endpoint.call("/models", read=lambda reply: [str(m["id"]) for m in reply["data"]])
        except (Unavailable, Refused):
            return "Check `url`, which usually ends in /v1, and `model`."
        if self._settings.model in names:
            return "Check this entry's settings against the server's."
        return f"Check `model`.{did_you_mean(str(self._settings.model), names)} It offers: {', '.join(names[:10])}."


def _reply(reply: Any) -> Reply:
    choice = reply["choices"][0]
    ending = choice.get("finish_reason")
    if ending in _BROKEN_OFF:
        raise Unavailable(f"the server broke off its reply ({ending})")
    if _WITHHELD.match(str(ending)) or choice["message"].get("refusal"):
        raise Unanswered("the model declined, or the server's content filter withheld its reply")
    spent, read = (max(0, int((reply.get("usage") or {}).get(key) or 0)) for key in ("total_tokens", "prompt_tokens"))
    text = whole_characters(_text(choice["message"].get("content") or ""))
    served_by = " ".join(str(reply[key]) for key in ("model", "system_fingerprint") if reply.get(key))
    return Reply(text, ending in ("length", "model_length"), spent, _first_tokens(choice), read, served_by)


def _text(content: Any) -> str:
    """Mistral's reasoning models reply in parts, of which one is the reasoning."""
    return content if isinstance(content, str) else "".join(part["text"] for part in content if part["type"] == "text")


def _first_tokens(choice: Any) -> dict[str, float] | None:
    chances: dict[str, float] = {}
    for position in ((choice.get("logprobs") or {}).get("content") or [])[:1]:
        for entry in position.get("top_logprobs") or []:
            if (logprob := entry["logprob"]) is not None and logprob < 1e-3:  # which NaN is not
                chances[str(entry["token"])] = chances.get(entry["token"], 0.0) + math.exp(logprob)
    return chances or None
