"""AdamW, as it trains an adapter."""

import json
import math
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from pawl.config.schema import OptimizerSettings


class Optimizer:
    """AdamW on float32 adapters, with clipping, loss scaling for float16, and state that needs no pickle."""

    def __init__(self, parameters: list[Tensor], settings: OptimizerSettings, compute_dtype: torch.dtype) -> None:
        self._parameters, self._max_norm = parameters, settings.max_grad_norm or torch.inf
        betas = (_momentum(settings), 0.999)
        self._adamw = torch.optim.AdamW(parameters, betas=betas, weight_decay=settings.weight_decay, fused=True)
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

    def alignment(self) -> float | None:
        """The size of the cosine between the gradient and those of the last steps. Call it before `step`."""
        pairs = [(one.grad, self._adamw.state[one]["exp_avg"]) for one in self._parameters if one in self._adamw.state]
        if not pairs:
            return None
        now, earlier = (torch.cat([tensor.flatten() for tensor in side]) for side in zip(*pairs, strict=True))
        cosine = torch.cosine_similarity(now, earlier, dim=0, eps=1e-30).abs().item()
        return cosine if math.isfinite(cosine) else None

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


def _momentum(settings: OptimizerSettings) -> float:
    """At 0.9 the policy keeps moving for ten steps after its rewards have turned, which no limit on one step bounds."""
    if settings.adam_beta1 is not None:
        return settings.adam_beta1
    return 0.5 if settings.learning_rate == "auto" else 0.9
