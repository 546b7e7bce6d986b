"""`pawl sample` and `pawl serve`: answers from a saved model, to one prompt or over HTTP."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pawl import threads
from pawl.commands.loaded import sampling_for, settings_for
from pawl.config.schema import ModelConfig, SamplingConfig
from pawl.errors import InputError, WarnOnce
from pawl.files import user_path
from pawl.rollout import said
from pawl.runs.saved_model import find_model
from pawl.runs.saved_prompts import SavedPrompts
from pawl.runtime.model import builtin_sampler, load_policy, open_runtime
from pawl.runtime.spec import ModelSpec
from pawl.seeds import derive_seed
from pawl.server.generate import Catalog, Generator
from pawl.server.prompts import Prompts
from pawl.types import Message, Request

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answers:
    messages: tuple[Message, ...]
    """The prompt, after the templates that the model was trained with."""
    trained: str
    base: str | None
    """None for a model that names no base."""


def sample(
    model: str | Path,
    prompt: str | Mapping[str, Any],
    *,
    task: str | None = None,
    temperature: float = 0.0,
    max_tokens: int | None = None,
    seed: int = 0,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Answers:
    """`prompt` fills the template's one variable. Or it is a mapping, or a JSON object, of its variables.

    For a model that was trained on a server, `task` chooses the wording: by default, that of the first.
    """
    saved = find_model(model)
    row = SavedPrompts(saved.note, task).typed(prompt)
    weights, sampling = settings_for(saved, device, trust_remote_code), sampling_for(saved, temperature, max_tokens)

    warn_once = WarnOnce(log)

    async def answer(settings: ModelConfig, *adapters: Path | None) -> list[str]:
        answers = []
        async with open_runtime(ModelSpec.of(settings, sampling)) as runtime:
            encoder = runtime.spec.encoder
            prompt_ids = encoder.encode(row.messages, row.tools)
            request = Request(prompt_ids, encoder.serving(temperature), "asked", derive_seed(seed))
            for adapter in adapters:
                await runtime.sampler.update(request.slot, await runtime.read_adapter(adapter))
                turn = await runtime.sampler.sample(request)
                answers.append(said(encoder.renderer, row.messages, turn, row.tools))
                if turn.stop_reason == "length":
                    warn_once("An answer was cut off at %d tokens: see --max-tokens.", len(turn.sampled_ids))
        return answers

    if saved.adapter:
        return Answers(row.messages, *threads.run(answer(weights, saved.adapter, None)))
    (trained,), base = threads.run(answer(weights, None)), saved.note.get("base", {})
    if not base.get("name"):
        return Answers(row.messages, trained, None)
    held = {key: base.get(key) for key in ("name", "revision", "quantize")}
    return Answers(row.messages, trained, *threads.run(answer(weights.model_copy(update=held), None)))


def serve(
    model: str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    adapters: str | Path | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> None:
    """Serve until interrupted. Requests can load the adapters that are inside the folder `adapters`, and no others."""
    options = {"device": device, "dtype": dtype, "init_kwargs": {"trust_remote_code": trust_remote_code}}

    async def for_ever() -> None:
        async with serving(model, host, port, adapters, options | ({"revision": revision} if revision else {})) as url:
            log.info("Serving %s at %s/v1", model, url)
            await asyncio.Event().wait()

    threads.run(for_ever())


@asynccontextmanager
async def serving(
    model: str | Path, host: str, port: int, adapters: str | Path | None, options: dict[str, Any]
) -> AsyncIterator[str]:
    """Yields the server's address. `options` are settings of the `model` section."""
    if not all(map(find_spec, ("starlette", "uvicorn", "llguidance"))):
        raise InputError("pawl serve needs more packages: pip install 'pawl-rl[serve]'")
    from pawl.server.app import Service, build_app, required_key
    from pawl.server.http import bind, listening

    key, folder = required_key(host), None if adapters is None else user_path(adapters).absolute()
    if folder and folder.is_file():
        raise InputError("This is a file. Name the folder that will hold the adapters.", str(adapters))
    with bind(host, port) as bound, threads.ModelThread() as model_thread:
        saved = find_model(model)
        settings = _with_options(saved.weights, options)
        spec = ModelSpec.of(settings, SamplingConfig(max_completion_length=1))
        policy, renderer = await model_thread(load_policy, spec), spec.renderer
        context = min(spec.encoder.context, spec.limits(policy.estimate).cache_tokens)
        catalog = Catalog(
            policy, model_thread, settings.name if saved.adapter else str(model), settings.name, context, folder
        )
        if saved.adapter:
            await catalog.feature(str(model), saved.adapter)
        vocabulary = policy.model.config.get_text_config().vocab_size
        answerer = Generator(builtin_sampler(spec, policy, model_thread, serving=True), renderer, context, vocabulary)
        service = Service(catalog, Prompts(renderer, context), answerer, renderer.tokenizer)
        async with listening(build_app(service, key), bound) as url:
            yield url


def _with_options(weights: ModelConfig, options: dict[str, Any]) -> ModelConfig:
    try:
        return ModelConfig(**weights.model_dump() | options)
    except ValidationError as error:
        choices = {"device": "auto, cpu, mps, cuda or cuda:N", "dtype": "auto, float32, bfloat16 or float16"}
        option = str(error.errors()[0]["loc"][0])
        raise InputError(f"--{option} must be {choices.get(option, 'text')}.") from None
