"""How far a step moves the adapter: AdamW, the schedule, and a learning rate that holds each update to a KL."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from pawl.config.schema import OptimizerSettings, TrainConfig
from pawl.model.lora import Adapter, Lora, copy_adapter, tensors
from pawl.model.policy import Policy
from pawl.training.losses import kl
from pawl.training.packing import Example, Pack

FIRST_RATE, HIGHEST_RATE = 2e-4, 1e-3
"""Under `learning_rate: auto`."""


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


def schedule(settings: OptimizerSettings, step: int, total_steps: int) -> float:
    """The share of the peak rate. `step` counts from 1. No step gets 0, which would waste the batch that it sampled."""
    warmup = settings.warmup_steps or math.ceil(settings.warmup_ratio * total_steps)
    if step <= warmup:
        return step / (warmup + 1)
    progress = (step - 1 - warmup) / (total_steps - warmup)
    shapes = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return shapes[settings.lr_scheduler_type]


@dataclass(frozen=True)
class StepSize:
    learning_rate: float
    target_kl: float | None = None
    """In nats an episode. None leaves the update as the rate makes it."""


def step_size(settings: OptimizerSettings, step: int, total_steps: int, auto_rate: float | None) -> StepSize:
    """`auto_rate` is the peak rate that the earlier steps have found."""
    share = schedule(settings, step, total_steps)
    if settings.learning_rate != "auto":
        return StepSize(settings.learning_rate * share)
    assert isinstance(settings, TrainConfig)
    return StepSize((auto_rate or FIRST_RATE) * share, settings.target_kl * share**2)


@dataclass(frozen=True)
class HeldUpdate:
    kl: float
    """Of the update as it stands."""
    kept: float
    """The share of the optimiser's update that stands."""
    rate_factor: float
    """For the next step's rate."""


def next_rate(auto_rate: float | None, update: HeldUpdate | None) -> float | None:
    return min((auto_rate or FIRST_RATE) * update.rate_factor, HIGHEST_RATE) if update else auto_rate


_MOST_EPISODES, _LEAST_EPISODES, _ENOUGH_TOKENS = 16, 4, 256
_TOO_LARGE = 3
"""Times the target."""
_MOST_CUTS, _DEEPEST_CUT = 6, 0.25
_WEIGHT_OF_A_STEP = 0.3
_CLEAR_OF_ROUNDING = 0.02
"""A KL a token that is well above what 16-bit arithmetic puts between any two passes."""


def kl_sample(examples: Sequence[Example]) -> Sequence[Example]:
    """The few episodes that an update is measured on. They depend on neither the packs nor the ranks."""
    tokens = 0
    for count, example in enumerate(examples, 1):
        tokens += example.sampled_tokens
        if count >= _MOST_EPISODES or (count >= _LEAST_EPISODES and tokens >= _ENOUGH_TOKENS):
            return examples[:count]
    return examples


class TrustRegion:
    """Made before an update, it then measures the KL between the two policies, and cuts back an update that is large.

    A long answer spreads that KL so thinly that rounding would drown it. So the update is measured stretched, and its
    KL, which grows with the square, is scaled back.
    """

    def __init__(
        self, policy: Policy, adapter: Adapter, packs: Sequence[Pack], logp: Tensor, temperature: float
    ) -> None:
        """`logp` is the adapter's, for the sampled tokens of `packs`."""
        self._policy, self._adapter, self._packs, self._temperature = policy, adapter, packs, temperature
        self._before, self._logp = copy_adapter(adapter, policy.device, torch.float32), logp
        self._episodes = sum(len(one.examples) for one in packs)

    @torch.no_grad()
    def hold(self, target: float) -> HeldUpdate:
        stretch = max(1.0, math.sqrt(_CLEAR_OF_ROUNDING * len(self._logp) / self._episodes / target))
        first = now = self._kl(stretch)
        kept = 1.0
        for _ in range(_MOST_CUTS):
            if now <= _TOO_LARGE * target:
                break
            cut = max(_DEEPEST_CUT, math.sqrt(target / now))
            for old, new in zip(tensors(self._before), tensors(self._adapter), strict=True):
                new.lerp_(old, 1 - cut)
            kept, now = kept * cut, self._kl(stretch)
        smoothed = 1 + _WEIGHT_OF_A_STEP * (first / target - 1)
        return HeldUpdate(now, kept, max(smoothed**-0.5, kept if kept < 1 else 0))

    def _kl(self, stretch: float) -> float:
        stretched = {
            path: Lora(old.down.lerp(new.down, stretch), old.up.lerp(new.up, stretch), old.alpha)
            for (path, old), new in zip(self._before.items(), self._adapter.values(), strict=True)
        }
        with self._policy.using(stretched):
            logp = torch.cat([self._policy.logprobs(one.turns, self._temperature) for one in self._packs])
        total = kl(self._logp, logp).sum().nan_to_num(math.inf, math.inf).item()
        return total / self._episodes / stretch**2
