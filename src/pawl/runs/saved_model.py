"""What a MODEL argument names, and what travels with a saved model: how to prompt it, and what it trained on."""

import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import (
    get_token,
    hf_hub_download,
    snapshot_download,
)
from huggingface_hub.errors import HfHubHTTPError

from pawl.config.envs import ServerEnv, Task
from pawl.config.load import CODE_IN_A_FILE
from pawl.config.schema import Config, ModelConfig
from pawl.data.keys import likenesses, loose_key, prompt_key
from pawl.endpoint import shown
from pawl.errors import InputError, RunError
from pawl.files import read_text, user_path
from pawl.model.loading import NOTE_FILE
from pawl.model.lora import CONFIG_FILE, WEIGHTS_FILE
from pawl.runs.checkpoint import checkpoint_folders
from pawl.runs.folder import FORMAT, RunFolder, read_json
from pawl.types import Row

log = logging.getLogger(__name__)


TEMPLATE_FILE = "chat_template.jinja"
_SERVED = {"stop", "top_p", "top_k", "min_p", "repetition_penalty"}


@dataclass(frozen=True)
class SavedModel:
    weights: ModelConfig
    """Where the full weights are, how they are held, and how to render prompts for them."""
    adapter: Path | None
    note: dict[str, Any]
    """The contents of `pawl.json`; empty for a model that pawl did not write."""

    def require_base(self) -> None:
        if self.adapter and not self.weights.name:
            fix = f"In a copy of it, set base_model_name_or_path in {CONFIG_FILE}."
            raise InputError(f"This adapter does not name its base model. {fix}", str(self.adapter))


def find_model(name: str | Path) -> SavedModel:
    """`name` is a Hub name, a model folder, an adapter folder or a run folder."""
    if "://" in str(name):
        raise InputError("This needs the model's files. Only `pawl eval` and `pawl gate` take a URL.")
    folder = _folder(name)
    noted = folder or _folder_with(str(name), NOTE_FILE)
    note = read_note(noted) if noted else {}
    rendering = {key: note[key] for key in ("chat_template", "chat_template_kwargs") if key in note}
    if folder and (folder / TEMPLATE_FILE).exists() and rendering.get("chat_template") != "none":
        rendering["chat_template"] = str(folder / TEMPLATE_FILE)
    if folder is None or not (folder / CONFIG_FILE).exists():
        return SavedModel(ModelConfig(name=str(folder or name), **rendering), None, note)
    config = read_json(folder / CONFIG_FILE)
    held = {"revision": config.get("revision"), "quantize": note.get("base", {}).get("quantize")}
    base = ModelConfig(name=config.get("base_model_name_or_path") or "", **held, **rendering)
    return SavedModel(base, folder, note)


def saved_template(folder: Path) -> str | None:
    """Older versions of `transformers` kept it in the tokenizer's config."""
    if (folder / TEMPLATE_FILE).exists():
        return read_text(folder / TEMPLATE_FILE)
    settings = read_json(folder / "tokenizer_config.json") if (folder / "tokenizer_config.json").exists() else {}
    template = settings.get("chat_template")
    return template if isinstance(template, str) else None


def needs_float32(folder: Path) -> bool:
    """Whether pawl merged this model in float32. Loaded in 16 bits, it would lose what that kept."""
    return (folder / NOTE_FILE).exists() and read_json(folder / "config.json").get("dtype") == "float32"


def note_for(config: Config, base: ModelConfig) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "base": base_note(base),
        "trained_in": base.dtype,
        # A template from a file is saved with the tokenizer, which makes it the model's own.
        "chat_template": "none" if base.chat_template == "none" else "auto",
        "chat_template_kwargs": base.chat_template_kwargs,
        "prompt": config.data.prompt,
        "system": config.data.system,
        **({"prefill": True} if config.data.prefill else {}),
        **({"tasks": list(map(_wording, config.env.tasks))} if isinstance(config.env, ServerEnv) else {}),
        "constants": config.constants,
        "sampling": {
            "max_completion_length": config.sampling.completion_limit,
            **config.sampling.model_dump(include=_SERVED),
            "temperature": config.gate.temperature,
        },
    }


def _wording(task: Task) -> dict[str, Any]:
    """A function is named without the path to its file."""
    code = CODE_IN_A_FILE.fullmatch(task.prompt or "")
    return {"name": task.label, "system": task.system, "prompt": Path(code[0]).name if code else task.prompt}


def base_note(base: ModelConfig) -> dict[str, Any]:
    return {"name": base.name, "revision": base.revision, "quantize": base.quantize}


def read_note(folder: Path) -> dict[str, Any]:
    note = read_json(folder / NOTE_FILE) if (folder / NOTE_FILE).exists() else {}
    try:
        held = {"dtype": note.get("trained_in", "auto"), "quantize": note.get("base", {}).get("quantize")}
        ModelConfig(name="", chat_template_kwargs=note.get("chat_template_kwargs", {}), **held)
        if note.get("chat_template", "auto") not in ("auto", "none"):  # anything else would name a file on this machine
            raise ValueError
    except (AttributeError, ValueError):
        raise InputError("This is not as pawl wrote it. Restore it from a copy.", str(folder / NOTE_FILE)) from None
    return note


def write_note(folder: Path, note: dict[str, Any]) -> None:
    (folder / NOTE_FILE).write_bytes(as_json(note))


def as_json(data: dict[str, Any]) -> bytes:
    return (json.dumps(data, indent=2, ensure_ascii=False) + "\n").encode()


def _folder(name: str | Path) -> Path | None:
    """The folder that holds the model's own files. None for a full model on the Hub."""
    path = user_path(name).absolute()
    if not path.is_dir():
        if isinstance(name, Path) or name.startswith((".", "/", "~")) or name.count("/") > 1 or path.exists():
            runs = sorted(file.parent.name for file in path.parent.glob("*/run.json"))
            beside = f" The runs beside it: {', '.join(runs[:10])}." if runs else ""
            fix = f"Give a run, adapter or model folder, or a Hub name.{beside}"
            raise InputError(f"There is no such folder. {fix}", str(name))
        if ":" in name:
            fix = f"`pawl eval` and `pawl gate` take a model in Ollama as 'http://127.0.0.1:11434#{name}'."
            raise InputError(f"This is neither a folder nor a Hub name. {fix}", name)
        return _hub_adapter(name)
    run = RunFolder(path)
    if run.manifest:
        if run.adapter.is_dir():
            return run.adapter
        checkpoints = checkpoint_folders(run.checkpoints)
        if not checkpoints:
            raise InputError("This run has no adapter yet.", str(name))
        log.warning("%s has not finished, so this is its checkpoint %s.", name, checkpoints[-1].name)
        return checkpoints[-1]
    if not ((path / CONFIG_FILE).exists() or (path / "config.json").exists()):
        raise InputError(f"This folder has no run.json, {CONFIG_FILE} or config.json, so it holds no model.", str(name))
    return path


def _hub_adapter(name: str) -> Path | None:
    if _folder_with(name, CONFIG_FILE) is None:
        return None
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.txt", "*.model", WEIGHTS_FILE]))
    except Exception as error:  # the client's errors have no common class
        raise InputError(f"The adapter cannot be downloaded. {explain_hub_error(error)}", name) from error


def _folder_with(name: str, file: str) -> Path | None:
    """Download one file from the Hub. None if it is not to be had."""
    try:
        return Path(hf_hub_download(name, file)).parent
    except Exception:  # whatever the cause, loading it as a full model will either work or explain it
        return None


HISTORY_FILE = "trained_on.txt"

_KEY = re.compile("^[0-9a-f]{32}$", re.MULTILINE)
_PROMPT_KEY = re.compile(rb'"prompt_key": "((?:[0-9a-f]{2})+)"')


def read_history(*models: str | Path | None) -> set[bytes]:
    """Each is a run, a folder inside one, or an export. A Hub name has no history."""
    return {key for model in filter(None, models) for key in _keys(user_path(model).resolve())}


def write_history(folder: Path, keys: Collection[bytes]) -> None:
    (folder / HISTORY_FILE).write_text("".join(f"{key.hex()}\n" for key in sorted(keys)), encoding="ascii")


def among(rows: Sequence[Row], history: set[bytes]) -> list[Row]:
    return [row for row in rows if history and not history.isdisjoint((prompt_key(row), *likenesses(row)))]


def _keys(folder: Path) -> Iterator[bytes]:
    run = RunFolder(folder)
    for holder in (folder, run.adapter, *reversed(checkpoint_folders(run.checkpoints))):
        file = holder / HISTORY_FILE
        if file.is_file():
            return map(bytes.fromhex, _KEY.findall(file.read_text(encoding="ascii", errors="replace")))
    return (key for file in _rollout_files(folder) for key in _logged(file))


def _rollout_files(folder: Path) -> Iterator[Path]:
    """For a stored model without the file: the logs of its run, and of the runs that it started from."""
    seen = set()
    while (run := RunFolder.holding(folder)) and run.path not in seen:
        seen.add(run.path)
        yield from (*run.path.glob("rollouts.jsonl"), *run.path.glob("rounds/*/rollouts.jsonl"))
        folder = Path(run.read_settings().get("model", {}).get("adapter") or run.path)


def _logged(file: Path) -> Iterator[bytes]:
    """A long run has gigabytes of lines, and some may be torn, so only one is parsed for each prompt."""
    seen = set[bytes]()
    with file.open("rb") as lines:
        for line in lines:
            for key in set(_PROMPT_KEY.findall(line)) - seen:
                seen.add(key)
                yield bytes.fromhex(key.decode())
                with suppress(ValueError, LookupError, TypeError):
                    episode = json.loads(line)
                    opening = episode["messages"][: episode["opening"]]
                    yield loose_key(message["content"] for message in opening)
                    yield loose_key(message["content"] for message in opening if message["role"] != "system")


NEW_TOKEN = "Set HF_TOKEN to a token with write access, or run `hf auth login`."


def explain_hub_error(error: Exception) -> str:
    if isinstance(error, RunError):
        return str(error)
    if isinstance(error.__cause__, HfHubHTTPError) and not isinstance(error, HfHubHTTPError):
        return explain_hub_error(error.__cause__)
    if isinstance(error, HfHubHTTPError):
        status, said = error.response.status_code, _first_line(error.server_message or "")
        answer = f"The Hub answered {status}{f' ({said})' if said else ''}."
        return f"{answer} {NEW_TOKEN}" if status in (401, 403) else answer
    return f"The Hub's client says: {_first_line(str(error)) or type(error).__name__}."


def _first_line(text: str) -> str:
    return shown(text.strip().partition("\n")[0], get_token()).rstrip(".")
