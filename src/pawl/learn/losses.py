"""The objectives. A loss term is one sampled token of one episode; all tensors are [terms]."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pawl.config.settings import LossType, TrainConfig

MAX_MISMATCH_WEIGHT = 3.0
BAND = (0.5, 5.0)
"""Under score centering, a token whose importance ratio is outside this has no weight."""


@dataclass(frozen=True)
class Terms:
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
    """Which episode of the pack the term is in."""
    length: Tensor
    """How many terms that episode has."""
    drift: Tensor | None = None
    """For score centering: the weighted score that the sampler's whole distribution gives at the term's position."""


@dataclass(frozen=True)
class Totals:
    """Of the whole step, tied groups included, so that a term's weight does not depend on the pack that it is in."""

    episodes: int
    tokens: int
    max_completion_length: int


def loss(terms: Terms, totals: Totals, settings: TrainConfig) -> Tensor:
    """This pack's part of the step's loss."""
    log_ratio = terms.logp - terms.old_logp
    if terms.drift is not None:
        per_term = centered(terms.logp, terms.sampled_logp, terms.advantage, terms.drift)
    else:
        per_term = _objective(terms, log_ratio, settings) * mismatch_weight(terms.old_logp, terms.sampled_logp)
    if terms.reference_logp is not None:
        per_term = per_term + settings.beta * kl(terms.logp, terms.reference_logp) * log_ratio.exp()
    return (per_term / denominator(settings.loss_type, terms.length, totals)).sum()


def _objective(terms: Terms, log_ratio: Tensor, settings: TrainConfig) -> Tensor:
    if settings.loss_type == "cispo":
        return cispo(terms.logp, log_ratio, terms.advantage, cap=settings.epsilon_high or 5.0)
    ratio = (episode_mean(log_ratio, terms) if settings.loss_type == "gspo" else log_ratio).exp()
    return clipped(ratio, terms.advantage, settings.epsilon, settings.epsilon_high or settings.epsilon)


def clipped(ratio: Tensor, advantage: Tensor, below: float, above: float) -> Tensor:
    """PPO's objective: nothing is gained by moving the ratio further than the clip."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - below, 1 + above) * advantage)


def cispo(logp: Tensor, log_ratio: Tensor, advantage: Tensor, cap: float) -> Tensor:
    """The ratio is capped and held constant, so that no token loses its gradient."""
    return -log_ratio.detach().exp().clamp(max=cap) * advantage * logp


def centered(logp: Tensor, sampled_logp: Tensor, advantage: Tensor, drift: Tensor) -> Tensor:
    """The importance-weighted score less its expectation, so that an advantage common to all answers moves nothing."""
    ratio = (logp.detach() - sampled_logp).exp()
    return -advantage * (torch.where(in_band(ratio), ratio, 0) * logp - drift)


def in_band(ratio: Tensor) -> Tensor:
    return (ratio >= BAND[0]) & (ratio <= BAND[1])


def episode_mean(values: Tensor, terms: Terms) -> Tensor:
    return torch.zeros_like(values).index_add(0, terms.episode, values)[terms.episode] / terms.length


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


def denominator(loss_type: LossType, length: Tensor, totals: Totals) -> Tensor | int:
    if loss_type in ("grpo", "gspo"):  # each episode counts the same
        return length * totals.episodes
    if loss_type == "dr_grpo":  # a constant, so that length has no say
        return totals.max_completion_length * totals.episodes
    return totals.tokens  # each token counts the same
