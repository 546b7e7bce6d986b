"""AdamW on float32 adapters, with clipping, loss scaling for float16, and state that needs no pickle."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from pawl.config.settings import OptimizerSettings


class Optimizer:
    def __init__(self, parameters: list[Tensor], settings: OptimizerSettings, compute_dtype: torch.dtype) -> None:
        self._parameters, self._max_norm = parameters, settings.max_grad_norm or torch.inf
        self._adamw = torch.optim.AdamW(parameters, weight_decay=settings.weight_decay, fused=True)
        self.updates = 0
        """How many times this process has changed the parameters."""
        device = parameters[0].device.type
        self._scaler = torch.amp.GradScaler(device, init_scale=2.0**12, enabled=compute_dtype == torch.float16)

    def loss_scale(self) -> float:
        """What the loss must be multiplied by before the backward pass."""
        return self._scaler.scale(torch.ones((), device=self._parameters[0].device)).item()

    def step(self, learning_rate: float) -> float | None:
        """Apply the gradient and return its norm before clipping. One that is not finite is dropped: None."""
        self._adamw.param_groups[0]["lr"] = learning_rate
        self._scaler.unscale_(self._adamw)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._max_norm)
        if finite := bool(norm.isfinite()):
            self.updates += 1
            self._adamw.step()
        self._scaler.update()
        self.discard()
        return norm.item() if finite else None

    def discard(self) -> None:
        self._adamw.zero_grad()

    def save(self, path: Path) -> None:
        state = self._adamw.state_dict()["state"]
        tensors = {f"{index}.{name}": value.cpu() for index, entry in state.items() for name, value in entry.items()}
        path.write_bytes(save(tensors, metadata={"loss_scaler": json.dumps(self._scaler.state_dict())}))

    def load(self, path: Path) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is not a mapping)
                index, name = key.split(".")
                state.setdefault(int(index), {})[name] = file.get_tensor(key).clone()
            if scaler := json.loads(file.metadata()["loss_scaler"]):
                self._scaler.load_state_dict(scaler)
        self._adamw.load_state_dict(self._adamw.state_dict() | {"state": state})
