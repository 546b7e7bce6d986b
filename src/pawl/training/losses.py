"""The losses, as pure functions. All tensors are [tokens]: the sampled tokens of one pack."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pawl.config.schema import LossType, TrainConfig
from pawl.errors import InputError, RunError
from pawl.usercode import explained

MAX_MISMATCH_WEIGHT = 3.0
BAND = (0.5, 5.0)
"""Under score centering, a token whose importance ratio is outside this has no weight."""


@dataclass(frozen=True)
class LossInputs:
    logp: Tensor
    """Under the adapter being trained. The gradient flows through this alone."""
    old_logp: Tensor
    """The trainer's own value before this step's first update. For a stale token, the sampler's."""
    sampled_logp: Tensor
    """The sampler's value."""
    reference_logp: Tensor | None
    """Under the starting policy, if there is a KL penalty."""
    advantage: Tensor
    episode: Tensor
    """Which episode of the pack the token is in."""
    length: Tensor
    """How many tokens that episode has."""
    drift: Tensor | None = None
    """For score centering: the weighted score that the sampler's whole distribution gives at this position."""

    @cached_property
    def log_ratio(self) -> Tensor:
        return self.logp - self.old_logp


@dataclass(frozen=True)
class Totals:
    """Of the whole step, tied groups included, so that a token's weight does not depend on the pack that it is in."""

    episodes: int
    tokens: int
    max_completion_length: int


class Loss(NamedTuple):
    value: Tensor
    metrics: Mapping[str, Tensor]
    """One value for each token. The step logs their mean under the same name."""


def sft_loss(logp: Tensor, totals: Totals) -> Loss:
    """This pack's part of the mean negative log-probability of the demonstrations' tokens."""
    return Loss(-logp.sum() / totals.tokens, {})


def policy_loss(inputs: LossInputs, totals: Totals, settings: TrainConfig, own: "Objective | None" = None) -> Loss:
    """This pack's part of the step's loss. `own` replaces the objective of `loss_type`."""
    built_in, denominator = LOSSES[settings.loss_type]
    objective = own or built_in
    if inputs.drift is not None:
        per_token, metrics = centered(inputs, inputs.drift)
    else:
        per_token, metrics = objective(inputs, settings)
        per_token = per_token * mismatch_weight(inputs.old_logp, inputs.sampled_logp)
    if inputs.reference_logp is not None:
        divergence = kl(inputs.logp, inputs.reference_logp)
        per_token = per_token + settings.beta * divergence * inputs.log_ratio.exp()
        metrics = {**metrics, "kl": divergence}
    return Loss((per_token / denominator(inputs, totals)).sum(), metrics)


def ppo(inputs: LossInputs, settings: TrainConfig) -> Loss:
    return clipped(inputs.log_ratio.exp(), inputs.advantage, settings)


def gspo(inputs: LossInputs, settings: TrainConfig) -> Loss:
    """Every token takes its episode's mean log-ratio."""
    sums = torch.zeros_like(inputs.log_ratio).index_add(0, inputs.episode, inputs.log_ratio)
    return clipped((sums[inputs.episode] / inputs.length).exp(), inputs.advantage, settings)


def cispo(inputs: LossInputs, settings: TrainConfig) -> Loss:
    """The ratio is capped and held constant, so that no token loses its gradient."""
    ratio, cap = inputs.log_ratio.detach().exp(), settings.epsilon_high or 5.0
    return Loss(-ratio.clamp(max=cap) * inputs.advantage * inputs.logp, {"clip_fraction": ratio > cap})


def by_token(inputs: LossInputs, totals: Totals) -> int:
    """Each token counts the same."""
    return totals.tokens


def by_episode(inputs: LossInputs, totals: Totals) -> Tensor:
    """Each episode counts the same."""
    return inputs.length * totals.episodes


def by_length_limit(inputs: LossInputs, totals: Totals) -> int:
    """A constant, so that length has no say."""
    return totals.max_completion_length * totals.episodes


Objective = Callable[[LossInputs, TrainConfig], Loss]
"""Its value is one for each token."""
Denominator = Callable[[LossInputs, Totals], Tensor | int]

LOSSES: dict[LossType, tuple[Objective, Denominator]] = {
    "dapo": (ppo, by_token),
    "grpo": (ppo, by_episode),
    "dr_grpo": (ppo, by_length_limit),
    "gspo": (gspo, by_episode),
    "cispo": (cispo, by_token),
}
"""A new loss is an entry here, and its name in `LossType`."""


_NAMED_TENSORS = ("logp", "old_logp", "log_ratio", "sampled_logp", "reference_logp", "advantage", "episode", "length")


class UserLoss:
    """`train.loss` as an objective. It is given those of the inputs that it names."""

    def __init__(self, function: Callable[..., Any], settings: TrainConfig) -> None:
        if settings.score_centering:
            raise InputError("train.score_centering has a loss of its own. Remove it, or train.loss.")
        parameters = inspect.signature(function).parameters.values()
        for one in parameters:
            if one.name not in _NAMED_TENSORS and one.default is one.empty and one.kind is not one.VAR_KEYWORD:
                raise InputError(f'train.loss takes "{one.name}". It can take {", ".join(_NAMED_TENSORS)}.')
        named = [one.name for one in parameters if one.name in _NAMED_TENSORS]
        self._function, self.needs_reference = function, "reference_logp" in named
        self._names = _NAMED_TENSORS if any(one.kind is one.VAR_KEYWORD for one in parameters) else named

    def __call__(self, inputs: LossInputs, settings: TrainConfig) -> Loss:
        with explained("train.loss"):
            result = self._function(**{name: getattr(inputs, name) for name in self._names})
        has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        value, metrics = result if has_metrics else (result, {})
        if not all(isinstance(one, Tensor) and one.shape == inputs.logp.shape for one in (value, *metrics.values())):
            raise RunError(
                "train.loss must return a tensor with a value for each token, as must any of its metrics. Leave the "
                "mean to pawl: a step is computed in several packs."
            )
        if not value.requires_grad:
            raise RunError("train.loss returned a value with no gradient. Compute it from logp or log_ratio.")
        return Loss(value, {f"logged/{name}": values for name, values in metrics.items()})


def clipped(ratio: Tensor, advantage: Tensor, settings: TrainConfig) -> Loss:
    """PPO's objective: nothing is gained by moving the ratio further than the clip."""
    low, high = 1 - settings.epsilon, 1 + (settings.epsilon_high or settings.epsilon)
    free, held = ratio * advantage, ratio.clamp(low, high) * advantage
    return Loss(-torch.minimum(free, held), {"clip_fraction": held < free})


def centered(inputs: LossInputs, drift: Tensor) -> Loss:
    """The importance-weighted score less its expectation, so that an advantage common to all answers moves nothing."""
    ratio = (inputs.logp.detach() - inputs.sampled_logp).exp()
    is_kept = in_band(ratio)
    return Loss(-inputs.advantage * (torch.where(is_kept, ratio, 0) * inputs.logp - drift), {"clip_fraction": ~is_kept})


def in_band(ratio: Tensor) -> Tensor:
    return (ratio >= BAND[0]) & (ratio <= BAND[1])


def within_reach(trainer_logp: Tensor, sampled_logp: Tensor) -> Tensor:
    """The sampler's values, raised where the ratio to them would pass the cap. The clip bounds only a gain."""
    return torch.maximum(sampled_logp, trainer_logp - math.log(MAX_MISMATCH_WEIGHT))


def mismatch_weight(trainer_logp: Tensor, sampled_logp: Tensor) -> Tensor:
    """Corrects for the sampler's rounding. It is per token: over a long episode a product would vanish or explode."""
    return (trainer_logp - sampled_logp).exp().clamp(max=MAX_MISMATCH_WEIGHT)


def kl(logp: Tensor, reference_logp: Tensor) -> Tensor:
    """An unbiased estimate of KL(policy, reference) that is never negative."""
    gap = reference_logp - logp
    return gap.exp() - gap - 1
