"""How far a step moves the policy: the schedule, and `learning_rate: auto`, which holds each update to a KL."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pawl.config.schema import OptimizerSettings, TrainConfig
from pawl.model.lora import Adapter, Lora, copy_adapter, tensors
from pawl.model.policy import Policy
from pawl.training.losses import kl
from pawl.training.packing import Example, Pack, pack
from pawl.types import AutoRate

HIGHEST_RATE = 1e-3
_WEIGHT_OF_A_KL, _WEIGHT_OF_AN_ALIGNMENT = 0.5, 0.3
"""Of the latest one, against what was known before."""
_ALIGNMENT_OF_NOISE, _MOST_BOOST = 0.1, 2.0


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


def step_size(settings: OptimizerSettings, step: int, total_steps: int, auto: AutoRate) -> StepSize:
    """A KL grows with the square of the rate.

    Where gradients lie along one line, in either direction, the next batch corrects a step that went too far, so steps
    may be larger. Where they do not, they are mostly noise that nothing corrects, and it undoes what the model knows.
    """
    share = schedule(settings, step, total_steps)
    if settings.learning_rate != "auto":
        return StepSize(settings.learning_rate * share)
    assert isinstance(settings, TrainConfig)
    share *= min(max(auto.alignment / _ALIGNMENT_OF_NOISE, 1.0), _MOST_BOOST)
    return StepSize(min(auto.rate * share, HIGHEST_RATE), settings.target_kl * share**2)


@dataclass(frozen=True)
class HeldUpdate:
    kl: float
    """Of the update as it stands."""
    kept: float
    """The share of the optimiser's update that stands."""
    rate_factor: float
    """What would bring the rate nearer to the target."""


def adapted(auto: AutoRate, update: HeldUpdate | None, alignment: float | None) -> AutoRate:
    rate = min(auto.rate * update.rate_factor, HIGHEST_RATE) if update else auto.rate
    change = 0.0 if alignment is None else alignment - auto.alignment
    return AutoRate(rate, auto.alignment + _WEIGHT_OF_AN_ALIGNMENT * change)


_MOST_EPISODES, _LEAST_EPISODES, _ENOUGH_TOKENS = 16, 4, 256
_TOO_LARGE = 3
"""Times the target."""
_MOST_CUTS, _DEEPEST_CUT = 6, 0.25
_CLEAR_OF_ROUNDING = 0.02
"""A KL a token that is well above what 16-bit arithmetic puts between any two passes."""


def kl_sample(examples: Sequence[Example]) -> Sequence[Example]:
    """The few episodes that an update is measured on. They depend on neither the packs nor the ranks."""
    tokens, examples = 0, [example for example in examples if any(example.advantages)] or examples
    for count, example in enumerate(examples, 1):
        tokens += example.sampled_tokens
        if count >= _MOST_EPISODES or (count >= _LEAST_EPISODES and tokens >= _ENOUGH_TOKENS):
            return examples[:count]
    return examples


def is_measured(version: int, examples: Sequence[Example]) -> bool:
    """Short answers are mostly prompt, so a few cost nearly as much as all. Then only every third update is."""
    if version < 2 or version % 3 == 0:
        return True
    (sample,), (whole,) = (pack(part, sys.maxsize, shares_prefixes=True) for part in (kl_sample(examples), examples))
    return 3 * sample.tokens <= whole.tokens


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
        factor = (1 + _WEIGHT_OF_A_KL * (first / target - 1)) ** -0.5
        if kept < 1:  # far from the target the square is no guide, and the cut has shown what is enough
            factor = max(factor, kept)
        return HeldUpdate(now, kept, factor)

    def _kl(self, stretch: float) -> float:
        stretched = {
            path: Lora(old.down.lerp(new.down, stretch), old.up.lerp(new.up, stretch), old.alpha)
            for (path, old), new in zip(self._before.items(), self._adapter.values(), strict=True)
        }
        with self._policy.using(stretched):
            logp = torch.cat([self._policy.logprobs(one.turns, self._temperature) for one in self._packs])
        total = kl(self._logp, logp).sum().nan_to_num(math.inf, math.inf).item()
        return total / self._episodes / stretch**2
