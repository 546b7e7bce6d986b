"""`pawl serve`: the built-in engine as a server, for training through and for trying a model out."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pawl import threads
from pawl.config.settings import ModelConfig, SamplingConfig
from pawl.errors import InputError
from pawl.files import user_path
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.engines import builtin_sampler
from pawl.jobs.stage import load_policy
from pawl.runs.saved_model import find_model
from pawl.server.answers import Answerer
from pawl.server.catalog import Catalog
from pawl.server.prompts import Prompts

log = logging.getLogger(__name__)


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
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise InputError("pawl serve needs two more packages: pip install 'pawl-rl[serve]'")
    from pawl.server.app import Service, build_app
    from pawl.server.listening import bind, listening, required_key

    key, folder = required_key(host), None if adapters is None else user_path(adapters).absolute()
    if folder and folder.is_file():
        raise InputError("This is a file. Name the folder that will hold the adapters.", str(adapters))
    with bind(host, port) as bound, threads.Worker() as worker:
        saved = find_model(model)
        settings = _with_options(saved.weights, options)
        blueprint = Blueprint.of(settings, SamplingConfig(max_completion_length=1))
        policy, renderer = await worker(load_policy, blueprint), blueprint.prompter.renderer
        context = min(blueprint.prompter.context, blueprint.limits(policy.footprint).cache_tokens)
        catalog = Catalog(
            policy, worker, settings.name if saved.adapter else str(model), settings.name, context, folder
        )
        if saved.adapter:
            await catalog.feature(str(model), saved.adapter)
        vocabulary = policy.model.config.get_text_config().vocab_size
        answerer = Answerer(builtin_sampler(blueprint, policy, worker, serving=True), renderer, context, vocabulary)
        service = Service(catalog, Prompts(renderer, settings, context), answerer, renderer.tokenizer)
        async with listening(build_app(service, key), bound) as url:
            yield url


def _with_options(weights: ModelConfig, options: dict[str, Any]) -> ModelConfig:
    try:
        return ModelConfig(**weights.model_dump() | options)
    except ValidationError as error:
        choices = {"device": "auto, cpu, mps, cuda or cuda:N", "dtype": "auto, float32, bfloat16 or float16"}
        option = str(error.errors()[0]["loc"][0])
        raise InputError(f"--{option} must be {choices.get(option, 'text')}.") from None
