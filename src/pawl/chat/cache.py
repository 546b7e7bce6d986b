"""Replies on disk, by the content of their question. A file each, so that any number of processes can share them."""

import hashlib
import json
import logging
import uuid
from dataclasses import asdict
from pathlib import Path

from pawl.chat.chat import Ask, Chat, Reply
from pawl.warn_once import WarnOnce

log = logging.getLogger(__name__)


class ReplyCache:
    def __init__(self, folder: Path, chat: Chat) -> None:
        self._folder, self._chat = folder, chat
        self._warn_once = WarnOnce(log)

    def get(self, ask: Ask) -> Reply | None:
        try:
            return Reply(**json.loads(self._path(ask).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def put(self, ask: Ask, reply: Reply) -> None:
        path = self._path(ask)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            staged = path.with_suffix(f".{uuid.uuid4().hex}")
            staged.write_text(json.dumps(asdict(reply)), encoding="utf-8")
            staged.replace(path)
        except OSError as error:
            self._warn_once("Replies cannot be kept in %s: %s.", self._folder, error.strerror)

    def _path(self, ask: Ask) -> Path:
        question = {name: value for name, value in asdict(ask).items() if name != "group"}
        key = hashlib.sha256(json.dumps([self._chat.identity, question], sort_keys=True).encode()).hexdigest()
        return self._folder / key[:2] / f"{key[2:]}.json"
