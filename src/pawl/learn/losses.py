"""The objectives. A loss term is one sampled token of one episode; all tensors are [terms]."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pawl.config.settings import LossType, TrainConfig

MAX_MISMATCH_WEIGHT = 3.0


@dataclass(frozen=True)
class Terms:
    logp: Tensor
    """Under the adapter being trained. The gradient flows through this alone."""
    old_logp: Tensor
    """The trainer's own value before this step's first update."""
    sampled_logp: Tensor
    """The sampler's value."""
    reference_logp: Tensor | None
    """Under the starting policy, if there is a KL penalty."""
    advantage: Tensor
    episode: Tensor
    """Which episode of the pack the term is in."""
    length: Tensor
    """How many terms that episode has."""


@dataclass(frozen=True)
class Totals:
    """Of the whole step, tied groups included, so that a term's weight does not depend on the pack that it is in."""

    episodes: int
    tokens: int
    max_completion_length: int


def loss(terms: Terms, totals: Totals, settings: TrainConfig) -> Tensor:
    """This pack's part of the step's loss."""
    log_ratio = terms.logp - terms.old_logp
    if settings.loss_type == "cispo":
        per_term = cispo(terms.logp, log_ratio, terms.advantage, cap=settings.epsilon_high or 5.0)
    else:
        ratio = (episode_mean(log_ratio, terms) if settings.loss_type == "gspo" else log_ratio).exp()
        per_term = clipped(ratio, terms.advantage, settings.epsilon, settings.epsilon_high or settings.epsilon)
    per_term = per_term * mismatch_weight(terms.old_logp, terms.sampled_logp)
    if terms.reference_logp is not None:
        per_term = per_term + settings.beta * kl(terms.logp, terms.reference_logp) * log_ratio.exp()
    return (per_term / denominator(settings.loss_type, terms.length, totals)).sum()


def clipped(ratio: Tensor, advantage: Tensor, below: float, above: float) -> Tensor:
    """PPO's objective: nothing is gained by moving the ratio further than the clip."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - below, 1 + above) * advantage)


def cispo(logp: Tensor, log_ratio: Tensor, advantage: Tensor, cap: float) -> Tensor:
    """The ratio is capped and held constant, so that no token loses its gradient."""
    return -log_ratio.detach().exp().clamp(max=cap) * advantage * logp


def episode_mean(values: Tensor, terms: Terms) -> Tensor:
    return torch.zeros_like(values).index_add(0, terms.episode, values)[terms.episode] / terms.length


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
