"""One forward pass over sampled turns, and what the trainer and the sampler each make of their tokens."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from pawl.config.settings import SamplingConfig
from pawl.episode import Turn
from pawl.learn.losses import in_band
from pawl.model.filters import keep_likeliest
from pawl.model.policy import Policy


class Reading:
    """Under the adapter that `policy` is using. A term is one sampled token, and the results are [terms]."""

    def __init__(self, policy: Policy, turns: Sequence[Turn], sampling: SamplingConfig) -> None:
        self._head, self._turns, self._sampling, self._device = policy.head, turns, sampling, policy.device
        self._hidden, self._positions, self._targets = policy.states(turns)

    def logp(self) -> Tensor:
        """The trainer's."""
        return self._head.logprobs(self._hidden, self._positions, self._targets, self._sampling.temperature)

    def sampled_logp(self) -> Tensor:
        """The sampler's: after temperature and before any filter, however it reported them."""
        scale, offset = self._conversion
        return self._tensor([value for turn in self._turns for value in turn.logprobs]) * scale + offset

    def drift(self) -> Tensor:
        """The sampler's expected weighted score, from its likeliest tokens and the rest taken as one.

        The trainer's own expected score has no gradient, so the rest can be written as less the likeliest. What is
        left are the tokens whose ratio is in the band while the rest's is not, or the reverse. They are rare.
        """
        known = [
            {**alternatives, token: value}
            for turn in self._turns
            for alternatives, token, value in zip(turn.alternatives, turn.sampled_ids, turn.logprobs, strict=True)
        ]
        term = torch.repeat_interleave(self._tensor([len(tokens) for tokens in known]))
        targets = self._tensor([token for tokens in known for token in tokens])
        positions, temperature, (scale, offset) = self._positions[term], self._sampling.temperature, self._conversion
        q = (self._tensor([value for tokens in known for value in tokens.values()]) * scale[term] + offset[term]).exp()
        p = self._head.logprobs(self._hidden.detach(), positions, targets, temperature).exp()

        def by_term(values: Tensor, owners: Tensor = term) -> Tensor:
            return torch.zeros(len(known), device=self._device).index_add(0, owners, values)

        rest = (1 - by_term(p)).clamp(min=1e-6) / (1 - by_term(q)).clamp(min=1e-6)
        weight = (in_band(p / q).float() - in_band(rest).float()[term]) * p
        kept = weight.nonzero()[:, 0]
        logp = self._head.logprobs(self._hidden, positions[kept], targets[kept], temperature)
        return by_term(weight[kept] * logp, term[kept])

    @cached_property
    def _conversion(self) -> tuple[Tensor, Tensor]:
        """A scale and an offset. What the sampler's values lack is a sum over the vocabulary, which the trainer has."""
        kinds = [turn.reported for turn in self._turns for _ in turn.sampled_ids]
        scale, offset = torch.ones(len(kinds), device=self._device), torch.zeros(len(kinds), device=self._device)
        for kind, factor, missing in (
            ("untempered", 1 / self._sampling.temperature, self._tempered_normaliser),
            ("filtered", 1.0, self._log_kept_mass),
        ):
            if kind in kinds:
                terms = self._tensor([found == kind for found in kinds])
                scale[terms], offset[terms] = factor, self._head.measure(self._hidden, self._positions[terms], missing)
        return scale, offset

    def _tempered_normaliser(self, logits: Tensor) -> Tensor:
        return -(logits.log_softmax(dim=-1) / self._sampling.temperature).logsumexp(dim=-1)

    def _log_kept_mass(self, logits: Tensor) -> Tensor:
        sampling = self._sampling
        above_min_p = keep_likeliest((logits / sampling.temperature).softmax(dim=-1), min_p=sampling.min_p)
        return keep_likeliest(above_min_p, sampling.top_k, sampling.top_p).sum(dim=-1).log()  # vLLM's order

    def _tensor(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, device=self._device)
