"""The one place where messages become tokens, and sampled tokens become text."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from datetime import datetime
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from pawl.config.schema import ModelConfig
from pawl.errors import InputError
from pawl.files import read_text
from pawl.model.chat_template import Markup, ToolSupport
from pawl.model.grammar import Grammars, Schema
from pawl.model.trie import shared_length
from pawl.text import CHANNEL_TAG, REASONING_OPENING, reasoning_closing, spoken
from pawl.types import Message, Tokens, Tools, Turn, prefill_of

_PREFILL_TOKENS = 96


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        settings: ModelConfig,
        eos_ids: Collection[int] = (),
        embeddings: int | None = None,
        now: datetime | None = None,
    ) -> None:
        """A template that writes the date gets `now`, so that a prompt is the same on each day of a run."""
        self.now, self._embeddings = now or datetime.now(), embeddings
        self._raw = settings.chat_template == "none"
        if settings.chat_template not in ("auto", "none"):
            tokenizer.chat_template = read_text(Path(settings.chat_template))
        self.tokenizer, self._markup = tokenizer, Markup(tokenizer, embeddings)
        self.has_template = bool(tokenizer.chat_template) and not self._raw
        self._template_options = settings.chat_template_kwargs
        self._grammars: Grammars | None = None
        self.stop_ids = frozenset(i for i in (*eos_ids, tokenizer.eos_token_id, self._end_of_turn()) if i is not None)
        """Every token that ends a turn."""
        self._unspoken = self.stop_ids | set(self._markup.framing(self._sample_conversation()).values())

    def text(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """The prompt that asks for the next assistant turn, or for the rest of one that is marked as a prefill."""
        if prefill := prefill_of(messages):
            asking, opening = self.text(messages[:-1], tools), REASONING_OPENING.match(prefill)
            if opening and asking.rstrip().endswith(opening[0]):  # the template opens the reasoning too
                asking = asking.rstrip().removesuffix(opening[0])
            return asking + prefill
        if tools or any(message.get("tool_calls") for message in messages):
            messages, tools = self._tool_support.fitted(messages, tools)
        if self.has_template:
            return self._apply_template(messages, tools)
        if [message["role"] for message in messages] in (["user"], ["system", "user"]):
            return "\n\n".join(message["content"] for message in messages)
        # A sampled turn brings its own space.
        lines = [f"{message['role'].capitalize()}: {message['content'].removeprefix(' ')}" for message in messages]
        return "\n\n".join([*lines, "Assistant:"])

    def encode(self, messages: Sequence[Message], tools: Tools = ()) -> Tokens:
        """`text` as tokens. Content that spells a control token stays text, unless the user formats raw prompts."""
        ids, bos = self._markup.tokens(self._disarmed_text(messages, tools)), self.tokenizer.bos_token_id
        if self._embeddings and max(ids, default=0) >= self._embeddings:
            raise _no_embedding(self.tokenizer.convert_ids_to_tokens(max(ids)))
        if not self.has_template and ids[:1] != (bos,) and self.adds_bos:
            return (bos, *ids)  # a template writes its own
        return ids

    @cached_property
    def adds_bos(self) -> bool:
        """Whether the tokenizer begins plain text with a token of its own."""
        return bool(self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id])

    def continued(self, last: Turn, messages: Sequence[Message], tools: Tools = ()) -> Tokens:
        """The prompt for the turn after `last`. `messages` is the whole conversation, what `last` said included.

        Where the template keeps the history as it was, so do the ids, even if the policy spelt its words in tokens
        that the tokenizer would not choose. The history is then computed once, in sampling and in training.
        """
        said = self.answer(last.prompt_ids, last.sampled_ids)
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        index = max((i for i in turns if messages[i]["content"] == said), default=turns[-1])
        messages = [_without_channels(message) for message in messages]
        if not self._takes_silence:
            messages = [m | {"content": m["content"] or "..."} if m["role"] == "assistant" else m for m in messages]
        before, now = self._disarmed_text(messages[:index], tools), self._disarmed_text(messages, tools)
        sampled = last.sampled_ids[:-1] if last.sampled_ids[-1] in self.stop_ids else last.sampled_ids
        for kept in (sampled, ()):  # a template may change only the last turn, as by trimming it
            known = before + self._markup.disarmed(self.decode(kept))
            if now.startswith(known):
                return last.prompt_ids + kept + self._markup.tokens(now[len(known) :])
        return self.encode(messages, tools)

    def encode_content(self, content: str) -> Tokens:
        """Without the template. What spells a control token stays text."""
        return self._markup.tokens(self._markup.disarmed(content))

    def decode(self, ids: Sequence[int]) -> str:
        spoken = [token for token in ids if token not in self._unspoken]
        return self.tokenizer.decode(spoken, clean_up_tokenization_spaces=False)

    def answer(self, prompt_ids: Tokens, sampled_ids: Tokens) -> str:
        """The whole assistant turn: with the start of its reasoning, if the prompt wrote that for the model."""
        return self._opened_reasoning(prompt_ids) + self.decode(sampled_ids)

    def continuation(self, prompt_ids: Tokens, sampled_ids: Sequence[int]) -> str:
        """What was sampled, with any space that it begins with, which some tokenizers drop from a text's start."""
        lead, whole = self.decode(prompt_ids[-4:]), self.decode([*prompt_ids[-4:], *sampled_ids])
        return whole.removeprefix(lead) if whole.startswith(lead) else self.decode(sampled_ids)

    def begun(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """The start of the assistant's turn, for `messages` that end in a prefill."""
        prefill = prefill_of(messages)
        opened = "" if REASONING_OPENING.match(prefill) else self._opened_reasoning(self.encode(messages[:-1], tools))
        return opened + prefill

    def with_variables(self, variables: Mapping[str, Any]) -> "Renderer":
        """The same, with these for the chat template too."""
        other = copy(self)
        other._template_options = {**self._template_options, **variables}
        return other

    def grammars(self) -> Grammars:
        """Made when first needed, as that takes about a second."""
        self._grammars = self._grammars or Grammars(self.tokenizer, self._embeddings or 0, self.stop_ids)
        return self._grammars

    def grammar(
        self, prompt_ids: Tokens, schema: Schema | None, functions: Mapping[str, Schema], is_parallel: bool
    ) -> str:
        """For an answer that fits `schema` or calls `functions`. A model that reasons first still may."""
        reasoning = None
        if opening := REASONING_OPENING.match(self._opened_reasoning(prompt_ids)):
            reasoning = opening[0], True
        elif "<think>" in str(self.tokenizer.chat_template) and "</think>" not in self.decode(prompt_ids[-12:]):
            reasoning = "<think>", False
        return self.grammars().of_answer(schema, functions, self._tool_support.call_form, is_parallel, reasoning)

    def _opened_reasoning(self, prompt_ids: Tokens) -> str:
        """A tag opens a block if it ends the prompt or begins the assistant's turn. Elsewhere it is only spoken of."""
        tail = self.tokenizer.decode(prompt_ids[-_PREFILL_TOKENS:], clean_up_tokenization_spaces=False)
        *_, last = None, *REASONING_OPENING.finditer(tail)
        if last is None:
            return ""
        rest = tail[last.end() :]
        if reasoning_closing(last[0]) in rest or self._markup.control.search(rest):
            return ""
        begins_the_turn = re.search(r"(assistant|model)\W*(end_header_id\W*)?\Z", tail[: last.start()], re.IGNORECASE)
        return tail[last.start() :] if begins_the_turn or rest.strip() in ("", "thought") else ""

    def markers_in(self, messages: Sequence[Message]) -> list[str]:
        """The control tokens that the content spells out, a sign that it was rendered once already."""
        found = [marker for message in messages for marker in self._markup.control.findall(str(message["content"]))]
        return [] if self._raw else list(dict.fromkeys(found))

    def require_embeddings(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if found := self._markup.unembedded.search(message["content"]):
                raise _no_embedding(found[0])

    def _disarmed_text(self, messages: Sequence[Message], tools: Tools) -> str:
        """Of a raw prompt, only what comes before the first answer is the user's own."""
        roles = [message["role"] for message in messages]
        trusted = [*roles, "assistant"].index("assistant") if self._raw else 0
        return self.text(
            [*messages[:trusted], *self._markup.disarmed(messages[trusted:])], self._markup.disarmed(tools)
        )

    @cached_property
    def _tool_support(self) -> ToolSupport:
        frames = {text for text, token_id in self._markup.special.items() if token_id in self._unspoken}

        def render(messages: Sequence[Message], tools: Tools, asking: bool) -> str:
            pieces = self._markup.control.split(self._apply_template(messages, tools, asking))
            return "".join(piece for piece in pieces if piece not in frames)

        return ToolSupport.of(render) if self.has_template else ToolSupport()

    @cached_property
    def _takes_silence(self) -> bool:
        """Mistral's templates refuse an empty turn, which a policy can sample at any time."""
        hello = {"role": "user", "content": "Hello"}
        try:
            self.text([hello, {"role": "assistant", "content": ""}, hello])
        except InputError:
            return False
        return True

    def _sample_conversation(self) -> str:
        """In the model's template, even if the user renders the prompts."""
        hello, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Farewell"}
        for messages in (
            [{"role": "system", "content": "A rule"}, hello, reply, hello],
            [hello, reply, hello],
            [hello],
        ):
            with suppress(InputError):
                return self._apply_template(messages) if self.tokenizer.chat_template else ""
        return ""

    def _end_of_turn(self) -> int | None:
        """The control token that the template writes straight after an assistant's words."""
        if not self.has_template:
            return None
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Farewell"}]
        after = self._apply_template(exchange, asking=False).partition("Farewell")[2]
        found = self._markup.control.match(after.lstrip())
        return self._markup.special.get(found[0]) if found else None

    def _apply_template(self, messages: Sequence[Message], tools: Tools = (), asking: bool = True) -> str:
        request: dict[str, Any] = {"tokenize": False, "add_generation_prompt": asking}
        request |= {"tools": list(tools)} if tools else {}
        try:
            template = self.tokenizer.get_chat_template(None, request.get("tools"))
            if "strftime_now" in template:
                request["chat_template"] = _date_macro(self.now) + template
            return self.tokenizer.apply_chat_template(list(messages), **request | self._template_options)
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages)
            cause = f"The chat template refuses these messages ({roles}): {error}."
            raise InputError(f"{cause} Change the messages, or model.chat_template.") from error


@cache
def _date_macro(now: datetime) -> str:
    """It stands in for the function that gives templates the date, as `transformers` passes them no other."""
    values = {f"%{letter}": now.strftime(f"%{letter}") for letter in "aAbBcdHIjmMpSxXyYZ"}
    values |= {"%-d": str(now.day), "%-m": str(now.month), "%e": f"{now.day:2}", "%F": now.date().isoformat()}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}"


def _without_channels(message: Message) -> Message:
    """A template writes an earlier turn's channels itself, and takes only what was said."""
    if message["role"] == "assistant" and CHANNEL_TAG.search(message["content"]):
        return message | {"content": spoken(message["content"])}
    return message


def _no_embedding(token: str) -> InputError:
    cause = f"The tokenizer has the token {token}, and the model has no embedding for it."
    return InputError(
        f"{cause} Use the model's own tokenizer, or call resize_token_embeddings and save the model again."
    )


def shortened(renderer: Renderer, messages: Sequence[Message], limit: int, tools: Tools = ()) -> list[Message]:
    """Cut from the left until the prompt fits: first whole early exchanges, then the start of the longest content.

    Only messages are cut, never the rendered prompt, so the role markers and the generation prompt survive.
    """
    encode = partial(renderer.encode, tools=tools)
    system = [message for message in messages[:1] if message["role"] == "system"]
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [len(system)]

    def exchanges(count: int) -> list[Message]:
        return [*system, *messages[starts[-count] :]]

    def endings(characters: int) -> list[Message]:
        return [message | {"content": (message["content"] or "")[-characters:]} for message in exchanges(1)]

    longest = max(len(message["content"] or "") for message in exchanges(1))
    for shorten, most in ((exchanges, len(starts)), (endings, longest)):
        if kept := bisect_right(range(1, most + 1), limit, key=lambda size: len(encode(shorten(size)))):
            return shorten(kept)
    needed = len(encode(endings(1)))
    raise InputError(f"The chat template alone takes {needed} tokens. Raise sampling.max_prompt_length above {limit}.")


class SftTokenizer:
    def __init__(self, renderer: Renderer, settings: ModelConfig) -> None:
        self._renderer, self._tokenizer = renderer, renderer.tokenizer
        options = settings.chat_template_kwargs | {"add_generation_prompt": False}
        finished = settings.model_copy(update={"chat_template_kwargs": options})
        self._finished = Renderer(renderer.tokenizer, finished, now=renderer.now)
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
        as_written = self._finished.encode(exchange) if renderer.has_template else ()
        ends = [self._tokenizer.eos_token_id, *(token for token in as_written if token in renderer.stop_ids)]
        self._end: Tokens = () if ends[-1] is None else (ends[-1],)

    def turns(self, opening: Sequence[Message], replies: Sequence[Message], tools: Tools = ()) -> Iterator[Turn]:
        """Each assistant turn in the context that sampling would give it, so a template may drop earlier reasoning."""
        messages, last = list(opening), None
        for reply in replies:
            if reply["role"] == "assistant":
                renderer = self._renderer
                prompt = renderer.continued(last, messages, tools) if last else renderer.encode(messages, tools)
                if prefill := prefill_of(messages):  # a demonstration may repeat it, or go on from it
                    rest = reply["content"].removeprefix(prefill)
                    yield Turn(prompt, renderer.encode_content(rest) + self._end, (), 0, "eos")
                    messages[-1] = reply | {"content": prefill + rest}
                    continue
                answer = self._as_templated(messages, reply, tools) or self._as_written(prompt, reply["content"])
                last = Turn(prompt, answer, (), 0, "eos")
                yield last
            messages.append(reply)

    def _as_templated(self, messages: Sequence[Message], reply: Message, tools: Tools) -> Tokens | None:
        """What the template adds for `reply`, up to the token that ends the turn. It may spell out a tool call."""
        if not self._renderer.has_template:
            return None
        prompt, whole = self._renderer.encode(messages, tools), self._finished.encode([*messages, reply], tools)
        shared = shared_length(prompt, whole)
        # The prompt's last characters and the answer's first may have become one token.
        seam = self._tokenizer.decode(prompt[shared:])
        for end in range(shared, min(len(whole), len(prompt) + 4)):
            spelt = self._tokenizer.decode(whole[shared:end])
            if spelt.startswith(seam):
                answer = (*self._renderer.encode_content(spelt[len(seam) :]), *whole[end:])
                stop = next((index for index, token in enumerate(answer) if token in self._renderer.stop_ids), None)
                return answer + self._end if stop is None else answer[: stop + 1]
        return None

    def _as_written(self, prompt: Tokens, content: str) -> Tokens:
        return self._renderer.encode_content(content.removeprefix(self._renderer.answer(prompt, ()))) + self._end
