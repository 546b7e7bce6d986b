"""Running a request's answers through the engine, and handing them out whole or as they grow."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass

from pawl.episode import Tokens
from pawl.model.renderer import Renderer
from pawl.sampling.builtin import BuiltinSampler
from pawl.sampling.sampler import Decoding, Request
from pawl.sampling.sequence import Sequence, Snapshot
from pawl.server.bodies import MAX_ANSWERS, SamplingBody
from pawl.server.refusal import Refusal

MAX_WAITING = 4096
"""Answers under way or in the queue."""


@dataclass(frozen=True)
class Piece:
    """What an answer has gained since its last piece."""

    index: int
    prompt: Tokens
    text: str
    tokens: list[int]
    logprobs: list[float]
    alternatives: list[Mapping[int, float]]
    is_first: bool
    finish_reason: str | None


class Answerer:
    def __init__(self, sampler: BuiltinSampler, renderer: Renderer, context: int, vocabulary: int) -> None:
        self._sampler, self._renderer, self._context, self._vocabulary = sampler, renderer, context, vocabulary
        self._waiting = 0

    def plan(
        self, prompts: list[Tokens], body: SamplingBody, max_tokens: int | None, alternatives: int, snapshot: Snapshot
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
            if (room := self._context - len(prompt)) < 1:
                raise Refusal(
                    f"The prompt has {len(prompt)} tokens, and this model's context length is {self._context}."
                )
            decoding = Decoding(
                max_tokens=min(max_tokens or room, room),
                min_tokens=body.min_tokens,
                temperature=max(body.temperature, 0.01) if body.temperature >= 1e-5 else 0.0,
                top_p=body.top_p,
                top_k=max(body.top_k, 0),
                min_p=body.min_p,
                repetition_penalty=body.repetition_penalty,
                stop_ids=frozenset(body.stop_token_ids).union(() if body.ignore_eos else self._renderer.stop_ids),
                stop_strings=tuple(body.stop),
                alternatives=alternatives,
            )
            sequences += [Sequence(Request(prompt, decoding, body.model, seed + n), snapshot) for n in range(body.n)]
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
        self._waiting += (unfinished := len(tasks))
        try:
            while unfinished:
                if isinstance(piece := await ready.get(), Exception):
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
        alternatives: list[Mapping[int, float]] = [*sequence.alternatives[start:]] or [{}] * len(tokens)
        finish = reason and ("length" if reason == "length" else "stop")
        return Piece(
            self._index, sequence.prompt, text, tokens, sequence.logprobs[start:], alternatives, not start, finish
        )

    def _settled_text(self) -> str:
        """Less what may yet prove to be part of a character, or of a stop string."""
        sequence, stops = self._sequence, self._sequence.decoding.stop_strings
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
