"""Pushing a run's result, or an export, to the Hub."""

import logging
import shlex
from pathlib import Path

from pawl.config.settings import Config
from pawl.errors import RunError
from pawl.model.adapter_files import CONFIG_FILE
from pawl.model.loading import NOTE_FILE
from pawl.runs.card import model_card, verdict_on
from pawl.runs.checkpoints import TRAINING_FILES
from pawl.runs.folder import RunFolder, read_json
from pawl.runs.hub import Destination, check_access, is_hub_name, upload
from pawl.runs.saved_model import as_json, find_model

log = logging.getLogger(__name__)

_MODEL_FILES = (
    "*.safetensors",
    "*.json",
    "*.jinja",
    "*/*.jinja",
    "*.model",
    "*.tiktoken",
    "merges.txt",
    "vocab.txt",
    "*.py",
)


def check_push(config: Config) -> None:
    """Before training: raises InputError if `run.push_to_hub` is set and the token would not be let in."""
    if config.run.push_to_hub is not None:
        check_access(Destination(config.run.push_to_hub, config.run.hub_private), "run.push_to_hub")


def push_run(config: Config) -> str | None:
    """After `train` or `improve`: push the merged model, or else the adapter. Returns its address, if it was pushed."""
    if config.run.push_to_hub is None:
        return None
    run = RunFolder(config.run_dir)
    folder = run.model if run.model.exists() else run.adapter
    verdict = verdict_on(folder)
    if not (verdict.promoted if verdict else not config.gate.enabled):
        log.info("Nothing was pushed to %s, as the gate promoted no model.", config.run.push_to_hub)
        return None
    return push_folder(folder, Destination(config.run.push_to_hub, config.run.hub_private))


def push_folder(folder: Path, to: Destination) -> str:
    """`folder` holds a model or an adapter, and is left as it is. Returns the repository's address."""
    saved, verdict = find_model(folder), verdict_on(folder)
    if verdict and not verdict.promoted:
        log.warning("The gate's verdict on this model is %s, and its card says so.", verdict.verdict)
    base = saved.weights.name if saved.adapter else saved.note.get("base", {}).get("name") or ""
    public_base = base if is_hub_name(base) and not Path(base).exists() else None

    found = sorted(file for pattern in _MODEL_FILES for file in folder.glob(pattern))
    named = {file.relative_to(folder).as_posix(): file for file in found if file.name not in TRAINING_FILES}
    files: dict[str, Path | bytes] = {name: file for name, file in named.items() if not name.startswith(".")}
    files["README.md"] = model_card(to.repo, public_base, saved.note, verdict, bool(saved.adapter)).encode()
    if saved.note:
        evidence = {"gate": verdict.to_json()} if verdict else {}
        files[NOTE_FILE] = as_json(saved.note | evidence | {"base": saved.note.get("base", {}) | {"name": public_base}})
    if saved.adapter:
        files[CONFIG_FILE] = as_json(read_json(folder / CONFIG_FILE) | {"base_model_name_or_path": public_base})

    log.info("Pushing the %s to %s.", "adapter" if saved.adapter else "merged model", to.repo)
    try:
        address = upload(files, to)
    except RunError as error:
        flags = ["--adapter"] * bool(saved.adapter) + ["--public"] * (not to.private)
        again = shlex.join(["pawl", "export", str(folder), "--push", to.repo, *flags])
        raise RunError(f"{error}\nNothing is lost. To push it again:\n  {again}") from error
    log.info("Pushed to %s", address)
    return address
