"""The models on offer, by name: the base, and adapters over it."""

from pathlib import Path
from typing import Any

from pawl.errors import InputError
from pawl.model.adapter_files import CONFIG_FILE, WEIGHTS_FILE, load_adapter
from pawl.model.lora import BASE, copy_adapter, tensors
from pawl.model.policy import Policy
from pawl.sampling.sequence import Snapshot
from pawl.server.bodies import LoadBody
from pawl.server.refusal import Refusal
from pawl.threads import Worker

MAX_ADAPTERS = 64


class Catalog:
    """A request holds on to its snapshot, so it ends on the adapter that it began on whatever is unloaded."""

    def __init__(self, policy: Policy, worker: Worker, base: str, root: str, context: int, folder: Path | None) -> None:
        """`base` names the weights in `root`. `folder` is the only place that requests can load adapters from."""
        self._policy, self._worker, self._base, self._context = policy, worker, base, context
        self.folder = folder
        self._fixed = {base: (Snapshot(BASE, 0), root)}
        self._loaded: dict[str, tuple[Snapshot, str]] = {}

    @property
    def default(self) -> str:
        return next(iter(self._fixed))

    async def feature(self, name: str, folder: Path) -> None:
        """Serve this adapter for good, and to requests that name no model."""
        self._fixed = {name: (await self._worker(self._read, folder), str(folder))} | self._fixed

    def find(self, name: str) -> Snapshot:
        if entry := self._fixed.get(name or self.default) or self._loaded.get(name):
            return entry[0]
        raise Refusal(f"The model `{name[:256]}` does not exist. This server has `{self.default}`.", 404, "model")

    def cards(self) -> list[dict[str, Any]]:
        common = {"object": "model", "created": 0, "owned_by": "pawl", "max_model_len": self._context}
        return [
            {"id": name, "root": root, "parent": None if name == self._base else self._base, **common}
            for name, (_, root) in (self._fixed | self._loaded).items()
        ]

    async def load(self, body: LoadBody) -> None:
        self._require_free(body)
        folder = self._allowed(body.lora_path)
        try:
            snapshot = await self._worker(self._read, folder)
        except InputError as error:
            raise Refusal(str(error), 500) from None
        self._require_free(body)
        self._loaded[body.lora_name] = snapshot, body.lora_path

    def unload(self, name: str) -> None:
        if self._loaded.pop(name, None) is None:
            raise Refusal(f"The lora adapter '{name}' cannot be found.", 404)

    def _require_free(self, body: LoadBody) -> None:
        name = body.lora_name
        if name in self._fixed:
            raise Refusal(f"The lora adapter '{name}' conflicts with a served model.")
        if name in self._loaded and not body.load_inplace:
            raise Refusal(f"The lora adapter '{name}' has already been loaded.")
        if name not in self._loaded and len(self._loaded) >= MAX_ADAPTERS:
            raise Refusal(f"This server holds {MAX_ADAPTERS} adapters already. Unload one, or restart it.", 500)

    def _allowed(self, path: str) -> Path:
        assert self.folder is not None
        try:
            folder = self.folder / path
            files = [(folder / name).resolve() for name in (CONFIG_FILE, WEIGHTS_FILE)]
            if not all(file.is_relative_to(self.folder.resolve()) for file in files):
                raise Refusal("Adapters are loaded only from the folder that --adapters names.", 403, "lora_path")
            if all(file.is_file() for file in files):
                return folder
        except (OSError, ValueError, RuntimeError):  # too long a name, a NUL, a loop of links
            pass
        raise Refusal("No adapter was found at lora_path.", 404, "lora_path")

    def _read(self, folder: Path) -> Snapshot:
        policy = self._policy
        adapter = copy_adapter(load_adapter(folder, policy.model), policy.device, policy.dtype)
        if not all(tensor.isfinite().all() for tensor in tensors(adapter)):  # it would fail the whole batch
            raise InputError("The adapter's weights are not finite.", str(folder))
        return Snapshot(adapter, 0)
