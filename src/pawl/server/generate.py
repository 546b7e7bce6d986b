"""From a request to its answers: the models on offer, their prompts, and the engine's output as it grows."""

import asyncio
import inspect
import secrets
from collections.abc import AsyncGenerator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from pawl.config.schema import ModelConfig
from pawl.errors import InputError
from pawl.model.lora import BASE, CONFIG_FILE, WEIGHTS_FILE, copy_adapter, load_adapter, tensors
from pawl.model.policy import Policy
from pawl.model.renderer import Renderer
from pawl.sampling.engine import BuiltinSampler
from pawl.sampling.sample import Sequence, Snapshot
from pawl.server.protocol import MAX_ANSWERS, ChatBody, CompletionBody, LoadBody, Piece, Refusal, SamplingBody
from pawl.threads import ModelThread
from pawl.types import Request, SamplingParams, Tokens

MAX_ADAPTERS = 64


class Catalog:
    """A request holds on to its snapshot, so it ends on the adapter that it began on whatever is unloaded."""

    def __init__(
        self, policy: Policy, model_thread: ModelThread, base: str, root: str, context: int, folder: Path | None
    ) -> None:
        """`base` names the weights in `root`. `folder` is the only place that requests can load adapters from."""
        self._policy, self._model_thread, self._base, self._context = policy, model_thread, base, context
        self.folder = folder
        self._fixed = {base: (Snapshot(BASE, 0), root)}
        self._loaded: dict[str, tuple[Snapshot, str]] = {}

    @property
    def default(self) -> str:
        return next(iter(self._fixed))

    async def feature(self, name: str, folder: Path) -> None:
        """Serve this adapter for good, and to requests that name no model."""
        self._fixed = {name: (await self._model_thread(self._read, folder), str(folder))} | self._fixed

    def find(self, name: str) -> Snapshot:
        if entry := self._fixed.get(name or self.default) or self._loaded.get(name):
            return entry[0]
        raise Refusal(f"The model `{name[:256]}` does not exist. This server has `{self.default}`.", 404, "model")

    def cards(self) -> list[dict[str, Any]]:
        common = {"object": "model", "created": 0, "owned_by": "pawl", "max_model_len": self._context}
        return [
            {"id": name, "root": root, "parent": None if name == self._base else self._base, **common}
            for name, (_, root) in (self._fixed | self._loaded).items()
        ]

    async def load(self, body: LoadBody) -> None:
        self._require_free(body)
        folder = self._allowed(body.lora_path)
        try:
            snapshot = await self._model_thread(self._read, folder)
        except InputError as error:
            raise Refusal(str(error), 500) from None
        self._require_free(body)
        self._loaded[body.lora_name] = snapshot, body.lora_path

    def unload(self, name: str) -> None:
        if self._loaded.pop(name, None) is None:
            raise Refusal(f"The lora adapter '{name}' cannot be found.", 404)

    def _require_free(self, body: LoadBody) -> None:
        name = body.lora_name
        if name in self._fixed:
            raise Refusal(f"The lora adapter '{name}' conflicts with a served model.")
        if name in self._loaded and not body.load_inplace:
            raise Refusal(f"The lora adapter '{name}' has already been loaded.")
        if name not in self._loaded and len(self._loaded) >= MAX_ADAPTERS:
            raise Refusal(f"This server holds {MAX_ADAPTERS} adapters already. Unload one, or restart it.", 500)

    def _allowed(self, path: str) -> Path:
        assert self.folder is not None
        try:
            folder = self.folder / path
            files = [(folder / name).resolve() for name in (CONFIG_FILE, WEIGHTS_FILE)]
            if not all(file.is_relative_to(self.folder.resolve()) for file in files):
                raise Refusal("Adapters are loaded only from the folder that --adapters names.", 403, "lora_path")
            if all(file.is_file() for file in files):
                return folder
        except (OSError, ValueError, RuntimeError):  # too long a name, a NUL, a loop of links
            pass
        raise Refusal("No adapter was found at lora_path.", 404, "lora_path")

    def _read(self, folder: Path) -> Snapshot:
        policy = self._policy
        adapter = copy_adapter(load_adapter(folder, policy.model), policy.device, policy.dtype)
        if not all(tensor.isfinite().all() for tensor in tensors(adapter)):  # it would fail the whole batch
            raise InputError("The adapter's weights are not finite.", str(folder))
        return Snapshot(adapter, 0)


_CHARACTERS_PER_TOKEN = 32
"""More than any real text has. Past this, a prompt is refused without being tokenized."""


class Prompts:
    def __init__(self, renderer: Renderer, settings: ModelConfig, context: int) -> None:
        self._renderer, self._settings, self._context = renderer, settings, context
        self._reserved = set(inspect.signature(renderer.tokenizer.apply_chat_template).parameters)
        self._renderer_with = lru_cache(maxsize=8)(self._build_renderer)

    def of_completion(self, body: CompletionBody) -> list[Tokens]:
        """Text is taken as it is, control tokens included."""
        self._require_short(max((len(prompt) for prompt in body.prompt if isinstance(prompt, str)), default=0))
        encode = self._renderer.tokenizer.encode
        return [tuple(encode(prompt, verbose=False) if isinstance(prompt, str) else prompt) for prompt in body.prompt]

    def of_chat(self, body: ChatBody) -> list[Tokens]:
        self._require_short(sum(len(message.content) for message in body.messages))
        if reserved := sorted(self._reserved & body.chat_template_kwargs.keys()):
            raise Refusal(f"chat_template_kwargs cannot set {reserved[0]}.", param="chat_template_kwargs")
        messages = [{"role": m.role.replace("developer", "system"), "content": m.content} for m in body.messages]
        try:
            return [self._renderer_with(tuple(body.chat_template_kwargs.items())).encode(messages)]
        except InputError as error:
            raise Refusal(str(error), param="messages") from None

    def _build_renderer(self, variables: tuple[tuple[str, object], ...]) -> Renderer:
        if not variables:
            return self._renderer
        # The tokenizer has the template already, even one that came from a file.
        template = "none" if self._settings.chat_template == "none" else "auto"
        changes = {
            "chat_template": template,
            "chat_template_kwargs": self._settings.chat_template_kwargs | dict(variables),
        }
        return Renderer(self._renderer.tokenizer, self._settings.model_copy(update=changes))

    def _require_short(self, characters: int) -> None:
        if characters > _CHARACTERS_PER_TOKEN * self._context:
            raise Refusal(f"The prompt is too long for this model's context length of {self._context} tokens.")


MAX_WAITING = 4096
"""Answers under way or in the queue."""


class Generator:
    def __init__(self, sampler: BuiltinSampler, renderer: Renderer, context: int, vocabulary: int) -> None:
        self._sampler, self._renderer, self._context, self._vocabulary = sampler, renderer, context, vocabulary
        self._waiting = 0

    def plan(
        self, prompts: list[Tokens], body: SamplingBody, max_tokens: int | None, top_logprobs: int, snapshot: Snapshot
    ) -> list[Sequence]:
        """Whatever could fail in the engine is refused here, because there it would fail everyone's batch."""
        if len(prompts) * body.n > MAX_ANSWERS:
            raise Refusal(f"A request can ask for {MAX_ANSWERS} answers at most.", param="n")
        if self._waiting + len(prompts) * body.n > MAX_WAITING:
            raise Refusal("The server has too many requests. Try again later.", 429)
        if not all(0 <= token < self._vocabulary for tokens in (*prompts, body.stop_token_ids) for token in tokens):
            raise Refusal(f"Token ids must be from 0 to {self._vocabulary - 1}.")
        seed, sequences = secrets.randbits(63) if body.seed == -1 else body.seed, []
        for prompt in prompts:
            if not prompt:
                raise Refusal("The prompt is empty.", param="prompt")
            room = self._context - len(prompt)
            if room < 1:
                raise Refusal(
                    f"The prompt has {len(prompt)} tokens, and this model's context length is {self._context}."
                )
            params = SamplingParams(
                max_tokens=min(max_tokens or room, room),
                min_tokens=body.min_tokens,
                temperature=max(body.temperature, 0.01) if body.temperature >= 1e-5 else 0.0,
                top_p=body.top_p,
                top_k=max(body.top_k, 0),
                min_p=body.min_p,
                repetition_penalty=body.repetition_penalty,
                stop_ids=frozenset(body.stop_token_ids).union(() if body.ignore_eos else self._renderer.stop_ids),
                stop_strings=tuple(body.stop),
                top_logprobs=top_logprobs,
            )
            sequences += [Sequence(Request(prompt, params, body.model, seed + n), snapshot) for n in range(body.n)]
        return sequences

    async def pieces(self, sequences: list[Sequence], body: SamplingBody, is_chat: bool) -> AsyncGenerator[Piece]:
        """One for each answer, unless the request is for a stream. Closing this abandons the answers."""
        ready: asyncio.Queue[Piece | Exception] = asyncio.Queue()

        async def follow(index: int, sequence: Sequence) -> None:
            reader = _Reader(index, sequence, self._renderer, is_chat, body.include_stop_str_in_output)

            def watch() -> None:
                if reader.has_news and not sequence.stop_reason:
                    ready.put_nowait(reader.read())

            try:
                await self._sampler.run(sequence, watch if body.stream else None)
                ready.put_nowait(reader.read())
            except Exception as error:
                ready.put_nowait(error)

        tasks = [asyncio.create_task(follow(*numbered)) for numbered in enumerate(sequences)]
        unfinished = len(tasks)
        self._waiting += unfinished
        try:
            while unfinished:
                piece = await ready.get()
                if isinstance(piece, Exception):
                    raise Refusal(f"The engine failed: {piece}", 500) from piece
                unfinished -= piece.finish_reason is not None
                yield piece
        finally:
            self._waiting -= len(tasks)
            for task in tasks:
                task.cancel()


class _Reader:
    """Keeps track of how much of one answer has been handed out."""

    def __init__(self, index: int, sequence: Sequence, renderer: Renderer, is_chat: bool, keeps_stop: bool) -> None:
        self._index, self._sequence, self._renderer = index, sequence, renderer
        self._is_chat, self._keeps_stop = is_chat, keeps_stop
        self._tokens = self._characters = 0

    @property
    def has_news(self) -> bool:
        return len(self._sequence.sampled) > self._tokens

    def read(self) -> Piece:
        sequence, start = self._sequence, self._tokens
        text = self._settled_text()[self._characters :]
        self._tokens, self._characters = len(sequence.sampled), self._characters + len(text)
        tokens, reason = sequence.sampled[start:], sequence.stop_reason
        top_logprobs: list[Mapping[int, float]] = [*sequence.top_logprobs[start:]] or [{}] * len(tokens)
        finish = reason and ("length" if reason == "length" else "stop")
        return Piece(
            self._index, sequence.prompt, text, tokens, sequence.logprobs[start:], top_logprobs, not start, finish
        )

    def _settled_text(self) -> str:
        """Less what may yet prove to be part of a character, or of a stop string."""
        sequence, stops = self._sequence, self._sequence.params.stop_strings
        text = self._text(sequence.sampled)
        if sequence.stop_reason is None:
            text = text.rstrip("\ufffd")
            return text[: max(0, len(text) + 1 - max(map(len, stops), default=1))]
        if sequence.stop_reason != "stop_string":
            return text
        earlier = len(self._text(sequence.sampled[:-1]).rstrip("\ufffd"))
        found = [
            (at, at + len(stop)) for stop in stops if (at := text.find(stop, max(0, earlier + 1 - len(stop)))) >= 0
        ]
        return text[: min(found)[self._keeps_stop]] if found else text

    def _text(self, sampled: list[int]) -> str:
        renderer, prompt = self._renderer, self._sequence.prompt
        if self._is_chat:
            return renderer.answer(prompt, tuple(sampled))
        lead = renderer.decode(prompt[-4:])  # some tokenizers drop the space that a text begins with
        whole = renderer.decode([*prompt[-4:], *sampled])
        return whole.removeprefix(lead) if whole.startswith(lead) else renderer.decode(sampled)
