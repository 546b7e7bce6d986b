"""From a prompt to its answers: the models on offer, and the engine's output as it grows."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from pawl.errors import InputError, WarnOnce
from pawl.model.lora import BASE, CONFIG_FILE, WEIGHTS_FILE, copy_adapter, load_adapter, tensors
from pawl.model.policy import Policy
from pawl.model.renderer import Renderer
from pawl.sampling.engine import BuiltinSampler
from pawl.sampling.sample import Sequence, Snapshot
from pawl.server.prompts import Prompt
from pawl.server.protocol import MAX_ANSWERS, LoadBody, Refusal, SamplingBody
from pawl.server.reader import Piece, Reader
from pawl.threads import ModelThread
from pawl.types import Request, SamplingParams

log = logging.getLogger(__name__)

MAX_ADAPTERS = 64


class Catalog:
    """A request holds on to its snapshot, so it ends on the adapter that it began on whatever is unloaded."""

    def __init__(
        self, policy: Policy, model_thread: ModelThread, base: str, root: str, context: int, folder: Path | None
    ) -> None:
        """`base` names the weights in `root`. `folder` is the only place that requests can load adapters from."""
        self._policy, self._model_thread, self._base, self._context = policy, model_thread, base, context
        self.folder, self._warn_once = folder, WarnOnce(log)
        self._fixed = {base: (Snapshot(BASE, 0), root)}
        self._loaded: dict[str, tuple[Snapshot, str]] = {}

    @property
    def default(self) -> str:
        return next(iter(self._fixed))

    async def feature(self, name: str, folder: Path) -> None:
        """Serve this adapter for good, and to requests that name no model."""
        self._fixed = {name: (await self._model_thread(self._read, folder), str(folder))} | self._fixed

    def name_for(self, asked: str) -> str:
        """An agent runs unchanged, whichever model it asks for. But a name that may yet be loaded must be exact."""
        if not asked or asked in self._fixed or self.folder:
            return asked or self.default
        self._warn_once("A request is for %r. Such requests are answered by %s.", asked[:100], self.default)
        return self.default

    def find(self, name: str) -> Snapshot:
        if entry := self._fixed.get(self.name_for(name)) or self._loaded.get(name):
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


MAX_WAITING = 4096
"""Answers under way or in the queue."""


class Generator:
    def __init__(self, sampler: BuiltinSampler, renderer: Renderer, context: int, vocabulary: int) -> None:
        self._sampler, self._renderer, self._context, self._vocabulary = sampler, renderer, context, vocabulary
        self._waiting = 0

    def plan(
        self, prompts: list[Prompt], body: SamplingBody, max_tokens: int | None, top_logprobs: int, snapshot: Snapshot
    ) -> list[Sequence]:
        """Whatever could fail in the engine is refused here, because there it would fail everyone's batch."""
        for name in ("presence_penalty", "frequency_penalty", "logit_bias"):
            if getattr(body, name):
                raise Refusal(f"pawl serve does not support {name}.", param=name)
        if len(prompts) * body.n > MAX_ANSWERS:
            raise Refusal(f"A request can ask for {MAX_ANSWERS} answers at most.", param="n")
        if self._waiting + len(prompts) * body.n > MAX_WAITING:
            raise Refusal("The server has too many requests. Try again later.", 429)
        given = [body.stop_token_ids, *(prompt.ids for prompt in prompts)]
        if not all(0 <= token < self._vocabulary for tokens in given for token in tokens):
            raise Refusal(f"Token ids must be from 0 to {self._vocabulary - 1}.")
        seed, sequences = secrets.randbits(63) if body.seed == -1 else body.seed, []
        for prompt in prompts:
            room = self._context - len(prompt.ids)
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
            requests = (Request(prompt.ids, prompt.held(params), body.model, seed + n) for n in range(body.n))
            sequences += [self._sampler.sequence(request, snapshot) for request in requests]
        return sequences

    async def pieces(self, sequences: list[Sequence], body: SamplingBody) -> AsyncGenerator[Piece]:
        """One for each answer, unless the request is for a stream. Closing this abandons the answers."""
        ready: asyncio.Queue[Piece | Exception] = asyncio.Queue()

        async def follow(index: int, sequence: Sequence) -> None:
            reader = Reader(index, sequence.prompt, sequence.params, self._renderer, body, secrets.randbits(63))

            def watch() -> None:
                if len(sequence.sampled) > reader.tokens and not sequence.stop_reason:
                    ready.put_nowait(reader.read(sequence.sampled, sequence.logprobs, sequence.top_logprobs, None))

            try:
                turn = await self._sampler.run(sequence, watch if body.stream else None)
                ready.put_nowait(reader.read(turn.sampled_ids, turn.logprobs, turn.top_logprobs, turn.stop_reason))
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
