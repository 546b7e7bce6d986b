"""The frozen models of judges and dialogues: a client for OpenAI-compatible servers, a budget and a cache."""

import asyncio
import hashlib
import json
import logging
import math
import re
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from pawl.config.section import ChatSettings
from pawl.endpoint import ChatEndpoint, Refused, Unavailable
from pawl.errors import InputError, RunError, WarnOnce, did_you_mean
from pawl.text import whole_characters
from pawl.types import Chat, ChatError, ChatReply, ChatRequest, ContextTooLong

log = logging.getLogger(__name__)

T = TypeVar("T")


MOST_TOP_LOGPROBS = 20
"""As many as OpenAI and vLLM offer."""


_TOO_LONG = re.compile(r"context[ _](length|window|size)|max_model_len|too (long|large|many tokens)", re.IGNORECASE)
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


def disarmed(text: str) -> str:
    return _CONTROL_TOKEN.sub("\\g<0>\u200b", text)


class ServerChat:
    def __init__(self, name: str, settings: ChatSettings) -> None:
        assert settings.url is not None
        self._name, self._settings = name, settings
        has_its_own_field = set(settings.chat_template_kwargs or ()) == {"reasoning_effort"}
        optional = ["chat_template_kwargs"] if has_its_own_field else []
        self._endpoint = ChatEndpoint(name, settings.url, settings.api_key_env, settings.timeout, optional)
        self._served_by = ""
        self._truncation = TruncationCheck(self._complete)
        self._opens_thinking = False

    @property
    def identity(self) -> str:
        settings = self._settings
        return json.dumps([self._endpoint.url, settings.model, settings.chat_template_kwargs, self._served_by])

    async def reply(self, request: ChatRequest) -> ChatReply:
        try:
            return await self._truncation.checked(request, await self._complete(request))
        except Unavailable as failure:
            raise ChatError(f"{failure}, at the last of {self._settings.retries + 1} tries") from None
        except Refused as refusal:
            if refusal.is_final:
                raise RunError(f"{self._name}: {self._endpoint.url} now refuses requests. {refusal}") from None
            is_too_long = refusal.status == 413 or _TOO_LONG.search(f"{refusal.code} {refusal.message}")
            raise (ContextTooLong if is_too_long else ChatError)(str(refusal)) from None

    async def check(self, needs_probabilities: bool) -> None:
        """One short question, so that a wrong address, key or model name shows before anything else is paid for."""
        # With the real limits, lest a refusal of them be taken later for an episode that is too long.
        most, top_logprobs = (1, MOST_TOP_LOGPROBS) if needs_probabilities else (self._settings.max_tokens, 0)
        hello = ChatRequest(({"role": "user", "content": "Say yes."},), most, top_logprobs=top_logprobs)
        url = self._endpoint.url
        try:
            reply = await self._complete(hello)
        except (Unavailable, ChatError) as failure:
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

    def _with_opening_tag(self, reply: ChatReply) -> ChatReply:
        """Some templates write `<think>` for the model, so that reasoning which is cut off would pass for an answer."""
        self._opens_thinking |= "</think>" in reply.text and "<think>" not in reply.text
        is_reasoning = self._opens_thinking and reply.is_cut_off and "think>" not in reply.text
        return replace(reply, text=f"<think>{reply.text}") if is_reasoning else reply

    async def _complete(self, request: ChatRequest) -> ChatReply:
        return self._with_opening_tag(
            await self._endpoint.complete(self._body(request), read_reply, self._settings.retries)
        )

    def _body(self, request: ChatRequest) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self._settings.model,
            "messages": [{"role": one["role"], "content": disarmed(one["content"])} for one in request.messages],
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": request.seed % 2**31,
        }
        if request.top_logprobs:  # some servers report probabilities after temperature, which at 0 leaves one token
            body |= {"logprobs": True, "top_logprobs": request.top_logprobs, "temperature": 1.0, "top_p": 1.0}
            del body["seed"]  # the drawn token is not read, and a seed can crash vLLM's CPU build
        if variables := self._settings.chat_template_kwargs:
            body["chat_template_kwargs"] = variables
            if "reasoning_effort" in variables:
                body["reasoning_effort"] = variables["reasoning_effort"]
        return body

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
            names = await self._endpoint.models()
        except (Unavailable, Refused):
            return "Check `url`, which usually ends in /v1, and `model`."
        if self._settings.model in names:
            return "Check this entry's settings against the server's."
        return f"Check `model`.{did_you_mean(str(self._settings.model), names)} It offers: {', '.join(names[:10])}."


def read_reply(reply: Any) -> ChatReply:
    choice = reply["choices"][0]
    ending = choice.get("finish_reason")
    if ending in _BROKEN_OFF:
        raise Unavailable(f"the server broke off its reply ({ending})")
    if _WITHHELD.match(str(ending)) or choice["message"].get("refusal"):
        raise ChatError("the model declined, or the server's content filter withheld its reply")
    spent, read = (max(0, int((reply.get("usage") or {}).get(key) or 0)) for key in ("total_tokens", "prompt_tokens"))
    text = whole_characters(_text(choice["message"].get("content") or ""))
    served_by = " ".join(str(reply[key]) for key in ("model", "system_fingerprint") if reply.get(key))
    return ChatReply(text, ending in ("length", "model_length"), spent, _first_tokens(choice), read, served_by)


def _text(content: Any) -> str:
    """Mistral's reasoning models reply in parts, of which one is the reasoning."""
    return content if isinstance(content, str) else "".join(part["text"] for part in content if part["type"] == "text")


def _first_tokens(choice: Any) -> dict[str, float] | None:
    chances: dict[str, float] = {}
    for position in ((choice.get("logprobs") or {}).get("content") or [])[:1]:
        for entry in position.get("top_logprobs") or []:
            logprob = entry["logprob"]
            if logprob is not None and logprob < 1e-3:  # which NaN is not
                chances[str(entry["token"])] = chances.get(entry["token"], 0.0) + math.exp(logprob)
    return chances or None


_SMALLEST_CONTEXT = 256


class TruncationCheck:
    """Finds out that a server cut a prompt and answered all the same, as Ollama does.

    Nothing in such a reply says so but its count of the prompt's tokens. That is either far too low for the text, or
    it stays the same when the text is made longer.
    """

    def __init__(self, complete: Callable[[ChatRequest], Awaitable[ChatReply]]) -> None:
        self._complete, self._turn = complete, asyncio.Lock()
        self.least_tokens = 0
        """The count for a prompt of two words. A server that never reports more does not count."""
        self._tokens = self._characters = 0
        """A prompt of this size is known to be read whole."""

    async def checked(self, request: ChatRequest, reply: ChatReply) -> ChatReply:
        """Raises TooLong. Only a prompt that is longer than all before it costs a further request."""
        tokens = reply.prompt_tokens
        if tokens <= self.least_tokens:
            return reply
        text = " ".join(message["content"] for message in request.messages)
        is_cut = tokens < 0.8 * min(len(text.split()), len(text) / 5)  # no tokenizer takes less than a token a word
        if not is_cut and tokens >= _SMALLEST_CONTEXT:
            async with self._turn:
                is_known = tokens <= self._tokens and len(text) <= self._characters
                is_cut = not (is_known or await self._is_read_whole(request, tokens, len(text)))
        if is_cut:
            raise ContextTooLong(
                f"the server read only {tokens:,} tokens of its prompt. Give the server a longer context"
            )
        return reply

    async def _is_read_whole(self, request: ChatRequest, tokens: int, characters: int) -> bool:
        *earlier, last = request.messages
        padding = " and" * (tokens // 10)
        longer = replace(request, messages=(*earlier, last | {"content": last["content"] + padding}), max_tokens=16)
        try:
            counted = (await self._complete(longer)).prompt_tokens
        except (Refused, ChatError):  # a server that refuses what is too long does not cut it
            counted = 0
        if counted == tokens:
            return False
        grew = counted > tokens
        self._tokens = max(self._tokens, counted - 1 if grew else tokens)
        self._characters = max(self._characters, characters + (len(padding) // 2 if grew else 0))
        return True


class BudgetedChat:
    """Calls that are under way when the token budget runs out still finish, so it can be passed by that much."""

    def __init__(self, name: str, settings: ChatSettings, chat: Chat) -> None:
        self.name, self._settings, self._chat = name, settings, chat
        self.calls = self.tokens = 0
        at_once = (settings.url and settings.concurrency) or 2**31  # a local engine does its own batching
        self._places = asyncio.Semaphore(at_once)

    @property
    def identity(self) -> str:
        return self._chat.identity

    async def reply(self, request: ChatRequest) -> ChatReply:
        async with self._places:
            for setting, spent in (("max_calls", self.calls), ("max_spent_tokens", self.tokens)):
                budget = getattr(self._settings, setting)
                if budget is not None and spent >= budget:
                    cause = f"{self.name} has used its budget ({setting}: {budget:,})."
                    raise RunError(f"{cause} Raise it, or go on as it is: each command gets the budget anew.")
            self.calls += 1
            reply = await self._chat.reply(request)
            self.tokens += reply.spent_tokens or _estimated_tokens(request, reply)
            return reply


def _estimated_tokens(request: ChatRequest, reply: ChatReply) -> int:
    """For a server that reports no usage, whose budget would otherwise never run out."""
    return (sum(len(message["content"]) for message in request.messages) + len(reply.text)) // 4 + 1


class ReplyCache:
    """Replies on disk, by their question. A file each, so that any number of processes can share them."""

    def __init__(self, folder: Path, chat: Chat) -> None:
        self._folder, self._chat = folder, chat
        self._warn_once = WarnOnce(log)

    def get(self, request: ChatRequest) -> ChatReply | None:
        try:
            return ChatReply(**json.loads(self._path(request).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def put(self, request: ChatRequest, reply: ChatReply) -> None:
        path = self._path(request)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            staged = path.with_suffix(f".{uuid.uuid4().hex}")
            staged.write_text(json.dumps(asdict(reply)), encoding="utf-8")
            staged.replace(path)
        except OSError as error:
            self._warn_once("Replies cannot be kept in %s: %s.", self._folder, error.strerror)

    def _path(self, request: ChatRequest) -> Path:
        question = {name: value for name, value in asdict(request).items() if name != "group"}
        key = hashlib.sha256(json.dumps([self._chat.identity, question], sort_keys=True).encode()).hexdigest()
        return self._folder / key[:2] / f"{key[2:]}.json"


_MOST_REPEATS = 2


class ReplyReader:
    """Gets a reply that can be read: from the cache, or from the model in a few tries."""

    def __init__(self, chat: Chat, cache: ReplyCache | None, retries: int) -> None:
        self._chat, self._cache, self._repeats = chat, cache, min(retries, _MOST_REPEATS)
        self._under_way: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def __call__(self, request: ChatRequest, read: Callable[[ChatReply], T]) -> T:
        """`read` raises ValueError for a reply that is of no use. Such a reply is never kept."""
        if self._cache is None:
            return (await self._afresh(request, read))[1]
        # At the gate, two models often give the same answer at the same moment. They must get the same grade.
        async with self._under_way.setdefault(repr(request), asyncio.Lock()):
            if kept := self._cache.get(request):
                try:
                    return read(kept)
                except ValueError:
                    pass
            reply, result = await self._afresh(request, read)
            self._cache.put(request, reply)
            return result

    async def _afresh(self, request: ChatRequest, read: Callable[[ChatReply], T]) -> tuple[ChatReply, T]:
        """A greedy judge would fail in the same way again, so later tries are sampled."""
        for again in range(self._repeats + 1):
            variant = (
                replace(request, seed=request.seed + again, temperature=max(request.temperature, 0.7))
                if again
                else request
            )
            reply = await self._chat.reply(variant)
            try:
                return reply, read(reply)
            except ValueError as error:
                problem = f"its reply cannot be read, as {error}: {reply.text[-200:]!r}"
            if reply.first_tokens:  # sampling does not change them
                break
        raise ChatError(problem)
