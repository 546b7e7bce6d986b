"""`pawl sample`: answers from a trained model and from its base, to the same prompt."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pawl import threads
from pawl.config.paths import CODE_IN_A_FILE
from pawl.config.settings import ModelConfig, SamplingConfig
from pawl.data.prompts import Templates, Templating
from pawl.data.records import find_column
from pawl.episode import Message, Row
from pawl.errors import InputError
from pawl.jobs.blueprint import Blueprint
from pawl.jobs.stage import open_stage
from pawl.json_text import json_object
from pawl.runs.saved_model import find_model
from pawl.sampling.sampler import Request
from pawl.seeds import derive_seed
from pawl.warn_once import WarnOnce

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
    if not 0 <= temperature < float("inf") or (max_tokens is not None and max_tokens < 1):
        raise InputError("--temperature must be 0 or more, and --max-tokens 1 or more.")
    saved = find_model(model)
    saved.require_base()
    row = _row(saved.note, task, prompt)
    trained_with = saved.note.get("sampling", {}) | ({"max_completion_length": max_tokens} if max_tokens else {})
    sampling = SamplingConfig().model_copy(update=trained_with)
    try:
        options = {"device": device, "init_kwargs": {"trust_remote_code": trust_remote_code}}
        weights = ModelConfig(**saved.weights.model_dump() | options)
    except ValidationError:
        raise InputError("--device must be auto, cpu, mps, cuda or cuda:N.") from None

    warn_once = WarnOnce(log)

    async def answer(settings: ModelConfig, *adapters: Path | None) -> list[str]:
        answers = []
        async with open_stage(Blueprint.of(settings, sampling)) as stage:
            prompter = stage.blueprint.prompter
            prompt_ids = prompter.encode(row.messages, row.tools)
            request = Request(prompt_ids, prompter.serving(temperature), "asked", derive_seed(seed))
            for adapter in adapters:
                await stage.sampler.update(request.slot, await stage.read_adapter(adapter))
                turn = await stage.sampler.sample(request)
                answers.append(prompter.renderer.answer(turn.prompt_ids, turn.sampled_ids))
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


def _row(note: Mapping[str, Any], task: str | None, prompt: str | Mapping[str, Any]) -> Row:
    """The prompt as training would have put it. `note` is the model's `pawl.json`."""
    variables = (json_object(prompt) or {}) if isinstance(prompt, str) else prompt
    templating = Templating(note.get("constants", {}), tools=note.get("tools", ()))
    templates = Templates(*_wording(note, task, "observation" in variables), templating)
    needed = sorted(templates.variables | ({"prompt"} & templates.columns))
    if isinstance(prompt, str) and not (variables and all(find_column(variables, name) for name in needed)):
        if len(needed) > 1:
            example = json.dumps(dict.fromkeys(needed, "..."))
            raise InputError(f"This model's prompt has several parts. Give them as JSON: '{example}'")
        variables = dict.fromkeys(needed, prompt)
    return templates.apply(variables, "PROMPT")


def _wording(note: Mapping[str, Any], name: str | None, has_observation: bool) -> tuple[Any, str | None]:
    """The templates of the prompt and of the system message."""
    tasks = {task["name"]: task for task in note.get("tasks", ())}
    if name is not None and name not in tasks:
        fix = f"Choose from: {', '.join(tasks)}." if tasks else "It was not trained on a server, so remove --task."
        raise InputError(f'This model has no task "{name}". {fix}')
    if not tasks:
        return note.get("prompt"), note.get("system")
    if name is None:
        name, *others = tasks
        if others:
            log.info("The task is %s. For %s, add --task.", name, " or ".join(others))
    prompt, system = tasks[name]["prompt"], tasks[name]["system"]
    if has_observation and (prompt is None or CODE_IN_A_FILE.fullmatch(prompt)):
        raise InputError(f'The task "{name}" has no prompt template. Give the text that the model would be shown.')
    return prompt if has_observation else None, note.get("system") if system is None else system
