"""Pushing a model to the Hub: whether it would be let in, which files go, and its card."""

import logging
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCardData, ModelInfo, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from pawl.config.schema import Config
from pawl.errors import InputError, RunError
from pawl.evaluation.stats import Comparison
from pawl.evaluation.verdict import Verdict, comparisons
from pawl.model.loading import NOTE_FILE
from pawl.model.lora import CONFIG_FILE
from pawl.runs.checkpoint import TRAINING_FILES
from pawl.runs.folder import RunFolder, read_json
from pawl.runs.saved_model import NEW_TOKEN, as_json, explain_hub_error, find_model, read_note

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


TIMEOUT = 60

# Loaders go by which of these exist, so one left from an earlier push could be loaded in place of the new model.
_DECIDES_WHAT_LOADS = re.compile(
    r"((adapter_|generation_|tokenizer_)?config|tokenizer|special_tokens_map|added_tokens|pawl)\.json"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
    r"|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)


@dataclass(frozen=True)
class Destination:
    repo: str
    private: bool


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
        flags = [flag for flag, is_set in (("--adapter", saved.adapter), ("--public", not to.private)) if is_set]
        again = shlex.join(["pawl", "export", str(folder), "--push", to.repo, *flags])
        raise RunError(f"{error}\nNothing is lost. To push it again:\n  {again}") from error
    log.info("Pushed to %s", address)
    return address


def is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def check_access(to: Destination, place: str) -> None:
    """Raises InputError if a push is sure to fail. Nothing is created."""
    if "/" not in to.repo or not is_hub_name(to.repo):
        raise InputError(f'"{to.repo}" is not a repository\'s name. Write it as owner/name.', place)
    if not get_token():
        raise InputError(f"Pushing to the Hub needs a token. {NEW_TOKEN}", place)
    try:
        obstacle = _obstacle(HfApi(), to)
    except Exception as error:  # the client's errors have no common class
        obstacle = explain_hub_error(error)
    if obstacle:
        raise InputError(f"Cannot push to {to.repo}. {obstacle}", place)


def upload(files: Mapping[str, Path | bytes], to: Destination) -> str:
    """Returns the repository's address. If this fails, the repository holds what it held before."""
    api = HfApi()
    try:
        existing = _find(api, to)
        if obstacle := _exposure(existing, to):
            raise RunError(obstacle)
        if existing is None:
            api.create_repo(to.repo, private=to.private, exist_ok=True)
        there = {file.rfilename for file in (existing and existing.siblings) or ()}
        stale = [name for name in sorted(there - files.keys()) if _DECIDES_WHAT_LOADS.fullmatch(name)]
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(to.repo, [*additions, *map(CommitOperationDelete, stale)], commit_message="Upload with pawl")
    except Exception as error:
        raise RunError(f"The push to {to.repo} failed. {explain_hub_error(error)}") from error
    return f"{api.endpoint}/{to.repo}"


def _find(api: HfApi, to: Destination) -> ModelInfo | None:
    """This comes first, as it is the one call that takes a time-out."""
    try:
        return api.model_info(to.repo, timeout=TIMEOUT)
    except RepositoryNotFoundError:
        return None


def _obstacle(api: HfApi, to: Destination) -> str | None:
    if existing := _find(api, to):
        api.auth_check(to.repo, write=True)
        return _exposure(existing, to)
    owner, account = to.repo.partition("/")[0], api.whoami()
    if not _may_create(account, owner.lower()):
        return f"The token, which is {account['name']}'s, cannot create repositories under {owner}. {NEW_TOKEN}"
    return None


def _exposure(existing: ModelInfo | None, to: Destination) -> str | None:
    if existing and to.private and not existing.private:
        return "It is public already. To publish there, set run.hub_private: false, or give `pawl export` --public."
    return None


def _may_create(account: Mapping[str, Any], owner: str) -> bool:
    token = account.get("auth", {}).get("accessToken", {})
    if "fineGrained" in token:
        scopes = [scope for scope in token["fineGrained"].get("scoped", ()) if "repo.write" in scope["permissions"]]
        return any(scope["entity"].get("name", owner).lower() == owner for scope in scopes)
    teams = [team["name"] for team in account.get("orgs", ()) if team.get("roleInOrg") != "read"]
    return token.get("role") != "read" and owner in [name.lower() for name in (account["name"], *teams)]


EARLIER_PROMOTION = '"Before" is the model that this run promoted earlier.'

_OUTCOMES = {
    "promoted": "The gate **promoted** this model.",
    "rejected": "The gate **rejected** this model. It was published all the same.",
    "inconclusive": "The gate was **inconclusive**: it did not show that this model is better.",
}


def verdict_on(folder: Path) -> Verdict | None:
    """What the gate said of the model in `folder`, less file names, prompts and answers. None if it never saw it."""
    run = RunFolder(folder.resolve().parent)
    if not (folder.resolve() in (run.adapter, run.model, run.candidate) and run.manifest):
        try:
            kept = read_note(folder).get("gate")
            return Verdict.from_json(kept) if kept else None
        except (KeyError, TypeError, ValueError):
            raise InputError("Its `gate` is damaged. Restore it from a copy.", str(folder / NOTE_FILE)) from None
    if champion := run.manifest.get("champion"):
        run = RunFolder(run.path / "rounds" / f"{champion:03d}")
    promotion = None if folder.resolve() == run.candidate else run.read_promotion()
    verdict = promotion or run.read_verdict()
    if verdict is None:
        return None
    incumbent = "the model that training started from"
    if run.path.parent.name == "rounds" and run.path.name.isdecimal():
        incumbent = f"the best model before round {int(run.path.name)} of pawl improve, which trained this one"
    quoting = {guard.reason: f"The guard {name} vetoed it." for name, guard in verdict.guards.items()}
    return replace(
        verdict,
        reasons=tuple(quoting.get(reason, reason) for reason in verdict.reasons),
        notes=verdict.notes if EARLIER_PROMOTION in verdict.notes else (f'"Before" is {incumbent}.', *verdict.notes),
        guards={name: replace(guard, reason=None) for name, guard in verdict.guards.items()},
        hacking=None,
    )


def model_card(repo: str, base: str | None, note: Mapping[str, Any], verdict: Verdict | None, is_adapter: bool) -> str:
    """`base` is a Hub name, if the base has one."""
    metadata = ModelCardData(
        base_model=base,
        base_model_relation=base and ("adapter" if is_adapter else "finetune"),
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["pawl", "lora"],
    )
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_text(repo)}",
        _origin(base, note.get("base", {}).get("quantize"), is_adapter),
        "## Held-out evidence",
        *(
            _evidence(verdict)
            if verdict
            else ["The gate has not judged this model, so nothing shows that it is better."]
        ),
        "## Use",
        f'```\npawl sample {repo} "PROMPT"\n```',
    ]
    if note.get("system") or note.get("prompt") or note.get("tasks"):
        parts.append(
            f"It was trained with the `system` and `prompt` templates in `{NOTE_FILE}`. Apply them when serving."
        )
    return "\n\n".join(parts) + "\n"


def _origin(base: str | None, bits: str | None, is_adapter: bool) -> str:
    named = f"`{base}`" if base else "a base that is not named here"
    origin = f"A LoRA adapter for {named}." if is_adapter else f"A LoRA adapter merged into {named}."
    if not bits:
        return origin
    sequel = "Load it the same way." if is_adapter else "These weights are that base dequantised, plus the adapter."
    return f"{origin} In training, and for the scores below, the base was held in {_text(bits)}. {sequel}"


def _evidence(verdict: Verdict) -> Iterator[str]:
    rows = comparisons(verdict, type_prefix=f"{verdict.deciding_metric}, type ")
    yield " ".join([_OUTCOMES[verdict.verdict], *map(_text, verdict.reasons)])
    header = ["| Metric | Before | After | Gain | Bounds | Prompts |", "|---|---|---|---|---|---|"]
    yield "\n".join([*header, *(_row(name, result) for name, result in rows)])
    notes = [f"The first metric decides. Each of its bounds is wrong at most {100 * verdict.alpha:.3g}% of the time."]
    if passed := [name for name, guard in verdict.guards.items() if guard.passed]:
        notes.append(f"Guards passed: {', '.join(passed)}.")
    yield "\n".join(f"- {_text(note)}" for note in (*notes, *verdict.notes))


def _row(name: str, result: Comparison) -> str:
    means = ["-"] * 3 if result.gain is None else [f"{result.before:.3f}", f"{result.after:.3f}", f"{result.gain:+.3f}"]
    return f"| {' | '.join([_text(name), *means, f'{result.low:+.3f} to {result.high:+.3f}', f'{result.rows:,}'])} |"


def _text(text: str) -> str:
    """On one line, and never read as Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", " ".join(text.split()))
