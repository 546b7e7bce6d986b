"""The Hugging Face Hub: whether a push would be let in, and the push as one commit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from pawl.endpoint import shown
from pawl.errors import InputError, RunError

TIMEOUT = 60

# Loaders go by which of these exist, so one left from an earlier push could be loaded in place of the new model.
_DECIDES_WHAT_LOADS = re.compile(
    r"((adapter_|generation_|tokenizer_)?config|tokenizer|special_tokens_map|added_tokens|pawl)\.json"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
    r"|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_NEW_TOKEN = "Set HF_TOKEN to a token with write access, or run `hf auth login`."


@dataclass(frozen=True)
class Destination:
    repo: str
    private: bool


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
        raise InputError(f"Pushing to the Hub needs a token. {_NEW_TOKEN}", place)
    try:
        obstacle = _obstacle(HfApi(), to)
    except Exception as error:  # the client's errors have no common class
        obstacle = explained(error)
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
        raise RunError(f"The push to {to.repo} failed. {explained(error)}") from error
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
        return f"The token, which is {account['name']}'s, cannot create repositories under {owner}. {_NEW_TOKEN}"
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


def explained(error: Exception) -> str:
    if isinstance(error, RunError):
        return str(error)
    if isinstance(error.__cause__, HfHubHTTPError) and not isinstance(error, HfHubHTTPError):
        return explained(error.__cause__)
    if isinstance(error, HfHubHTTPError):
        status, said = error.response.status_code, _first_line(error.server_message or "")
        answer = f"The Hub answered {status}{f' ({said})' if said else ''}."
        return f"{answer} {_NEW_TOKEN}" if status in (401, 403) else answer
    return f"The Hub's client says: {_first_line(str(error)) or type(error).__name__}."


def _first_line(text: str) -> str:
    return shown(text.strip().partition("\n")[0], get_token()).rstrip(".")
