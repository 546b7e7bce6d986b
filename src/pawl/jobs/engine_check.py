"""Whether `sampling.engine` can do a job, found out before any weights load."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from shlex import join
from urllib.parse import urlsplit

from pawl import threads
from pawl.config.settings import Config
from pawl.endpoint import Unavailable
from pawl.episode import Row
from pawl.errors import InputError
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.engines import blank_adapter
from pawl.sampling.vllm.launch import command_line, engine_options
from pawl.sampling.vllm.modes import is_correctable
from pawl.sampling.vllm.server import Server, Unsuitable
from pawl.sampling.vllm.shelf import Shelf, Shelved


def check_engine(
    config: Config, blueprint: Blueprint, scratch: Path, rows: Sequence[Row], rank: int, training: bool = True
) -> None:
    """Raises InputError, with the command that starts a suitable server.

    `scratch` and `rank` are those of `open_stage`, and `rows` are all that the job will prompt with.
    """
    settings = config.sampling
    if settings.engine == "builtin":
        return
    engine_options(config.model, blueprint.prompter.decoding, rank, config.train.max_staleness)
    for place, temperature in (("sampling", settings.temperature), ("gate", config.gate.temperature)):
        if temperature and not 0.01 <= temperature <= 2:
            raise InputError("vLLM samples only at temperatures from 0.01 to 2.", f"{place}.temperature")
    if settings.engine == "vllm-colocate":
        if find_spec("vllm") is None:
            raise InputError("vllm-colocate needs vLLM in this environment: pip install vllm", "sampling.engine")
        return

    shelf = Shelf(scratch, blueprint.skeleton, blueprint.base)
    trial = threads.on_passing_thread(lambda: shelf.put(blank_adapter(blueprint, rank), 0, blueprint.dtype))
    longest = cache(partial(_longest_episode, config, blueprint, rows))
    try:
        for url in settings.urls:
            try:
                threads.run(_try_out(url, config, blueprint, trial, longest, training))
            except Unavailable as failure:
                verdict = "does not suit this job" if isinstance(failure, Unsuitable) else "does not answer"
                raise InputError(
                    f"{url} {verdict}: {failure}.\nStart it with:\n  {vllm_command(config, blueprint, rank, url)}\n"
                    f"or, where there is no vLLM:\n  {serve_command(config, scratch, url)}",
                    "sampling.urls",
                ) from None
    finally:
        shelf.remove(trial)  # no request has named it
        shelf.close()


def vllm_command(config: Config, blueprint: Blueprint, rank: int, url: str) -> str:
    """The shell line that starts vLLM at `url` for this job."""
    model, variable = blueprint.base, config.sampling.api_key_env
    options = _address(url) | engine_options(model, blueprint.prompter.decoding, rank, config.train.max_staleness)
    dtype = None if config.model.dtype == "auto" else model.dtype
    line = command_line(model.name, options | {"dtype": dtype, "max_model_len": "auto"})
    return f'VLLM_API_KEY="${variable}" {line}' if variable else line


def serve_command(config: Config, scratch: Path, url: str) -> str:
    """The same for `pawl serve`."""
    model, variable = config.model, config.sampling.api_key_env
    words = ["pawl", "serve", model.name, "--adapters", str(scratch)]
    for option, value in (_address(url) | {"dtype": model.dtype, "revision": model.revision}).items():
        words += [] if value in ("auto", None) else [f"--{option}", str(value)]
    line = join(words + ["--trust-remote-code"] * bool(model.init_kwargs.get("trust_remote_code")))
    return f'PAWL_API_KEY="${variable}" {line}' if variable else line


def _address(url: str) -> dict[str, str | int | None]:
    """Without a host, vLLM would listen on every interface."""
    parts = urlsplit(url)
    return {"host": parts.hostname, "port": parts.port or (8000 if parts.scheme == "https" else 80)}


async def _try_out(
    url: str, config: Config, blueprint: Blueprint, trial: Shelved, longest: Callable[[], int], training: bool
) -> None:
    server, prompter = Server(url, config.model.name, config.sampling), blueprint.prompter
    try:
        offer = await server.offer()
        if training and not is_correctable(offer.mode, prompter.decoding):
            raise Unsuitable(
                "with --logprobs-mode processed_logprobs, its log-probabilities cannot be trained on together with "
                "sampling.repetition_penalty or min_completion_length"
            )
        if offer.context < prompter.context and offer.context < longest():
            raise Unsuitable(
                f"its context holds {offer.context:,} tokens, and an episode can have {longest():,}. Give it more "
                f"(--max-model-len), or set env.max_total_tokens: {offer.context}"
            )
        await server.replica(trial)
        await server.unload(trial)
    finally:
        await server.close()


def _longest_episode(config: Config, blueprint: Blueprint, rows: Sequence[Row]) -> int:
    """Only where the environment adds nothing can the rows say how long a prompt is."""
    prompter = blueprint.prompter
    if config.env.max_turns > 1:
        return prompter.context
    longest = max(map(prompter.length, rows), default=0) if config.env.use == "single" else prompter.limit
    return min(longest, prompter.limit) + config.sampling.max_completion_length
