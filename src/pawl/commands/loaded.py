"""`pawl.load`: a saved model, loaded once, that answers rows as its gate had it answer."""

import asyncio
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from pawl import threads
from pawl.config.schema import ModelConfig, SamplingConfig
from pawl.data.readers import stream_records
from pawl.data.records import Record
from pawl.errors import InputError
from pawl.rollout import said, within
from pawl.runs.saved_model import SavedModel, find_model
from pawl.runs.saved_prompts import SavedPrompts
from pawl.runtime.model import builtin_sampler, explaining_out_of_memory, load_policy
from pawl.runtime.spec import ModelSpec
from pawl.sampling.engine import BuiltinSampler
from pawl.seeds import derive_seed
from pawl.text import count
from pawl.types import Request, Row, SamplingParams

log = logging.getLogger(__name__)

_SLOT = "loaded"
_BATCHES_AHEAD = 8
"""Answers come out in order, so this many go on while a long one holds up the rest."""
_ROWS_CHECKED_AT_ONCE = 1024


def settings_for(saved: SavedModel, device: str, trust_remote_code: bool) -> ModelConfig:
    saved.require_base()
    options = {"device": device, "init_kwargs": {"trust_remote_code": trust_remote_code}}
    try:
        return ModelConfig(**saved.weights.model_dump() | options)
    except ValidationError:
        raise InputError("--device must be auto, cpu, mps, cuda or cuda:N.") from None


def sampling_for(saved: SavedModel, temperature: float | None, max_tokens: int | None) -> SamplingConfig:
    """The gate's decoding, unless these say otherwise."""
    if not 0 <= (temperature or 0) < math.inf or (max_tokens is not None and max_tokens < 1):
        raise InputError("--temperature must be 0 or more, and --max-tokens 1 or more.")
    given = {"temperature": temperature, "max_completion_length": max_tokens}
    changes = {name: value for name, value in given.items() if value is not None}
    return SamplingConfig().model_copy(update={"temperature": 0.0} | saved.note.get("sampling", {}) | changes)


@dataclass(frozen=True)
class Answer:
    text: str
    is_cut_off: bool


class Prepared:
    """A saved model, and all that can be checked before its weights load."""

    def __init__(self, model: str | Path, task: str | None, device: str, trust_remote_code: bool) -> None:
        self.saved = find_model(model)
        self.prompts = SavedPrompts(self.saved.note, task)
        # The least room, so that only a prompt that leaves none for its answer is too long.
        self.spec = ModelSpec.of(settings_for(self.saved, device, trust_remote_code), sampling_for(self.saved, None, 1))

    def params(self, temperature: float | None, max_tokens: int | None) -> SamplingParams:
        sampling = sampling_for(self.saved, temperature, max_tokens)
        return replace(self.spec.encoder.serving(sampling.temperature), max_tokens=sampling.completion_limit)

    def checked(self, records: Iterable[Record]) -> Iterator[Row]:
        encoder, rows = self.spec.encoder, map(self.prompts.row, records)
        while batch := list(islice(rows, _ROWS_CHECKED_AT_ONCE)):
            for row, length in encoder.too_long(batch):
                cause = f"This prompt has {length:,} tokens, and the model's context holds {encoder.context:,}."
                raise InputError(f"{cause} Shorten it or remove the row.", row.place)
            yield from batch


class Model:
    """From `pawl.load`. It holds the weights until it is closed or collected."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self._one_call = prepared, threading.Lock()
        self._thread = threads.ModelThread()
        with explaining_out_of_memory():
            self._sampler: BuiltinSampler | None = threads.run(self._load())

    async def _load(self) -> BuiltinSampler:
        spec, thread = self._prepared.spec, self._thread
        adapter = await thread(spec.read_adapter, self._prepared.saved.adapter)
        policy = await thread(load_policy, spec)
        self._window = _BATCHES_AHEAD * spec.limits(policy.estimate).batch_size
        sampler = builtin_sampler(spec, policy, thread)
        await sampler.update(_SLOT, adapter)
        return sampler

    def generate(
        self, rows: Iterable[Any], *, temperature: float | None = None, max_tokens: int | None = None, seed: int = 0
    ) -> list[str]:
        """An answer for each row, in order. A row is a mapping, or the text of the template's one variable."""
        if isinstance(rows, str | Path):
            raise InputError("Pass a list of rows, such as [prompt]. For a file, use pawl.predict.")
        if isinstance(rows, list | tuple) and not rows:
            return []
        params, answers = self._prepared.params(temperature, max_tokens), list[Answer]()
        self.stream(enumerate(list(self._prepared.checked(stream_records(rows)))), params, seed, answers.append)
        warn_of_cuts(sum(answer.is_cut_off for answer in answers), params, "max_tokens")
        return [answer.text for answer in answers]

    def close(self) -> None:
        with self._one_call, self._thread:
            self._sampler = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stream(
        self, rows: Iterable[tuple[int, Row]], params: SamplingParams, seed: int, take: Callable[[Answer], None]
    ) -> None:
        """`take` gets the answers in order. A row's number decides its draws."""
        encoder = self._prepared.spec.encoder

        async def answer(sampler: BuiltinSampler, number: int, row: Row) -> Answer:
            prompt = encoder.encode(row.messages, row.tools)
            fitting = within(params, encoder.context - len(prompt))
            turn = await sampler.sample(Request(prompt, fitting, _SLOT, derive_seed(seed, number)))
            return Answer(said(encoder.renderer, row.messages, turn, row.tools), turn.stop_reason == "length")

        async def answer_all(sampler: BuiltinSampler) -> None:
            under_way: deque[asyncio.Task[Answer]] = deque()
            try:
                for number, row in rows:
                    under_way.append(asyncio.create_task(answer(sampler, number, row)))
                    if len(under_way) == self._window:
                        take(await under_way.popleft())
                while under_way:
                    take(await under_way.popleft())
            finally:
                await threads.cancel(under_way)

        with self._one_call, explaining_out_of_memory():
            if self._sampler is None:
                raise InputError("This model is closed. Load it again.")
            threads.run(answer_all(self._sampler))


def load(model: str | Path, *, task: str | None = None, device: str = "auto", trust_remote_code: bool = False) -> Model:
    """Load a model once, to answer rows with the templates and the decoding that it was gated with."""
    return Model(Prepared(model, task, device, trust_remote_code))


def warn_of_cuts(cut_off: int, params: SamplingParams, option: str) -> None:
    if cut_off:
        log.warning("The limit of %d tokens cut off %s: see %s.", params.max_tokens, count(cut_off, "answer"), option)
