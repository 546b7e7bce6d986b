"""Holding the sampler and the trainer to the same log-probabilities, at every step."""

import random
from collections.abc import Sequence
from itertools import accumulate

import torch

from pawl.config.settings import Config
from pawl.errors import RunError
from pawl.learn.backprop import Tally
from pawl.learn.packing import Example, pack
from pawl.learn.reading import Reading
from pawl.model.lora import Adapter, copy_adapter
from pawl.model.policy import Policy

_ENOUGH_TOKENS = 32
"""In 16 bits, a few tokens can be far apart by chance."""


class Agreement:
    def __init__(self, policy: Policy, config: Config, token_budget: int) -> None:
        self._policy, self._config, self._token_budget = policy, config, token_budget
        self._versions: dict[int, Adapter] = {}
        allowed, self._likely_cause = _explicable(policy, config)
        self._limit = allowed if config.train.max_logprob_gap == "auto" else config.train.max_logprob_gap

    def remember(self, adapter: Adapter, version: int) -> None:
        """When sampling runs ahead, a batch may have no fresh token. Its gap is then measured on an earlier version."""
        staleness = self._config.train.max_staleness
        self._versions = {number: kept for number, kept in self._versions.items() if number >= version - staleness}
        self._versions[version] = copy_adapter(adapter, torch.device("cpu"), torch.float32) if staleness else adapter

    def gap(self, tally: Tally, examples: Sequence[Example]) -> float:
        """The mean absolute difference for a token. Call it before the adapter changes."""
        gap = tally.gap / tally.fresh_tokens if tally.fresh_tokens >= _ENOUGH_TOKENS else self._measure(examples)
        if not gap <= self._limit:
            raise RunError(
                f"Sampler and trainer disagree: their log-probabilities differ by {gap:.3g} a token, and "
                f"train.max_logprob_gap is {self._limit}. The likely cause is {self._likely_cause}."
            )
        return gap

    @torch.no_grad()
    def _measure(self, examples: Sequence[Example]) -> float:
        turns = [turn for example in examples for turn in example.turns if turn.policy_version in self._versions]
        if not turns:
            return 0.0
        first = random.Random(max(self._versions)).randrange(len(turns))  # so that every server has its turn
        version = turns[first].policy_version
        turns = [turn for turn in turns[first:] + turns[:first] if turn.policy_version == version]
        count = 1 + sum(tokens < _ENOUGH_TOKENS for tokens in accumulate(len(turn.sampled_ids) for turn in turns))
        policy, differences = self._policy, []
        with policy.using(copy_adapter(self._versions[version], policy.device, policy.dtype)):
            alone = [Example((turn,), (0.0,)) for turn in turns[:count]]
            for part in pack(alone, self._token_budget, policy.shares_prefixes):
                reading = Reading(policy, part.turns, self._config.sampling)
                differences.append(reading.logp() - reading.sampled_logp())
        return torch.cat(differences).abs().mean().item()


def _explicable(policy: Policy, config: Config) -> tuple[float, str]:
    """The gap that number formats can explain, and the likeliest reason for a larger one."""
    if config.sampling.engine != "builtin":  # whose dtype is its own
        if policy.is_quantized:
            return 1.0, "the sampler's base, which is not quantised as the trainer's is"
        return 0.25, "a server that has other weights than model.name, or that quantises them"
    if policy.dtype != torch.float32:
        return 0.25, "16-bit rounding, which model.dtype: float32 would rule out"
    return 0.01, "a setting of the model that its cache does not follow"
