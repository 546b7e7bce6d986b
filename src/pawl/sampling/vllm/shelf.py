"""The folder through which adapters reach vLLM, which reads them from disk."""

import itertools
import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pawl.config.settings import ModelConfig
from pawl.model.adapter_files import save_adapter
from pawl.model.lora import Adapter, Lora


@dataclass(frozen=True)
class Shelved:
    """vLLM keys its caches by these three and not by the weights, so none of them is ever used twice."""

    number: int
    name: str
    folder: Path


class Shelf:
    """Several jobs can share a folder, and a server."""

    def __init__(self, folder: Path, model: Any, base: ModelConfig) -> None:
        """`model` is the base, or its skeleton."""
        self.folder, self._model, self._base = folder.resolve(), model, base
        self._job, self._numbers = secrets.token_hex(6), itertools.count(1)
        self._made = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        self.held: set[Shelved] = set()

    @torch.no_grad()
    def put(self, adapter: Adapter, version: int, dtype: torch.dtype) -> Shelved:
        number = next(self._numbers)
        name = f"pawl-{self._job}-{number}-v{version}"
        self.held.add(shelved := Shelved(number, name, self.folder / name))
        shelved.folder.mkdir(parents=True)
        # Older vLLM gives every layer the same scale, so the scales go into the weights.
        unscaled = {
            path: Lora(lora.down.to(dtype), (lora.up * lora.scale).to(dtype), lora.rank)
            for path, lora in adapter.items()
        }
        save_adapter(unscaled, shelved.folder, self._model, self._base, only_for_vllm=True)
        return shelved

    def remove(self, shelved: Shelved) -> None:
        """Only once no engine can ask for it: a request for an adapter whose files are gone kills vLLM."""
        shutil.rmtree(shelved.folder, ignore_errors=True)
        self.held.discard(shelved)

    def close(self) -> None:
        for folder in self._made:
            with suppress(OSError):  # it is in use
                folder.rmdir()
