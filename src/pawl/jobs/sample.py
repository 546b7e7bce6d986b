"""`pawl sample`: answers from a trained model and from its base, to the same prompt."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pawl import threads
from pawl.config.settings import ModelConfig, SamplingConfig
from pawl.data.prompts import Templates, Templating
from pawl.data.records import find_column
from pawl.episode import Message, Row
from pawl.errors import InputError
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.stage import open_stage
from pawl.json_text import last_json_object
from pawl.runs.saved_model import find_model
from pawl.sampling.sampler import Request
from pawl.seeds import derive_seed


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
    temperature: float = 0.0,
    max_tokens: int | None = None,
    seed: int = 0,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Answers:
    """`prompt` fills the template's one variable. Or it is a mapping, or a JSON object, of its variables."""
    if not 0 <= temperature < float("inf") or (max_tokens is not None and max_tokens < 1):
        raise InputError("--temperature must be 0 or more, and --max-tokens 1 or more.")
    saved = find_model(model)
    saved.require_base()
    row = _row(
        Templates(saved.note.get("prompt"), saved.note.get("system"), Templating(saved.note.get("constants", {}))),
        prompt,
    )
    trained_with = saved.note.get("sampling", {}) | ({"max_completion_length": max_tokens} if max_tokens else {})
    sampling = SamplingConfig().model_copy(update=trained_with)
    try:
        options = {"device": device, "init_kwargs": {"trust_remote_code": trust_remote_code}}
        weights = ModelConfig(**saved.weights.model_dump() | options)
    except ValidationError:
        raise InputError("--device must be auto, cpu, mps, cuda or cuda:N.") from None

    async def answer(settings: ModelConfig, *adapters: Path | None) -> list[str]:
        answers = []
        async with open_stage(Blueprint.of(settings, sampling)) as stage:
            prompter = stage.blueprint.prompter
            request = Request(prompter.encode(row.messages), prompter.serving(temperature), "asked", derive_seed(seed))
            for adapter in adapters:
                await stage.sampler.update(request.slot, await stage.read_adapter(adapter))
                turn = await stage.sampler.sample(request)
                answers.append(prompter.renderer.answer(turn.prompt_ids, turn.sampled_ids))
        return answers

    if saved.adapter:
        return Answers(row.messages, *threads.run(answer(weights, saved.adapter, None)))
    (trained,), base = threads.run(answer(weights, None)), saved.note.get("base", {})
    if not base.get("name"):
        return Answers(row.messages, trained, None)
    held = {key: base.get(key) for key in ("name", "revision", "quantize")}
    return Answers(row.messages, trained, *threads.run(answer(weights.model_copy(update=held), None)))


def _row(templates: Templates, prompt: str | Mapping[str, Any]) -> Row:
    needed = sorted(templates.variables | ({"prompt"} & templates.columns))
    if isinstance(prompt, str):
        parts = last_json_object(prompt) if prompt.lstrip().startswith("{") else None
        if parts and all(find_column(parts, name) for name in needed):
            prompt = parts
        elif len(needed) > 1:
            example = json.dumps(dict.fromkeys(needed, "..."))
            raise InputError(f"This model's prompt has several parts. Give them as JSON: '{example}'")
    return templates.apply(dict.fromkeys(needed, prompt) if isinstance(prompt, str) else prompt, "PROMPT")
