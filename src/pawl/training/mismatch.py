"""The trainer's and the sampler's log-probabilities of the same tokens, and the checks that they agree."""

import random
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from pawl.config.schema import Config, SamplingConfig
from pawl.errors import RunError
from pawl.model.logprobs import Masks, keep_likeliest, masks_of
from pawl.model.lora import BASE, Adapter, Lora, copy_adapter, fresh_adapter, highest_rank
from pawl.model.policy import Policy
from pawl.threads import ModelThread, all_of
from pawl.training.losses import in_band
from pawl.training.packing import Example, pack
from pawl.types import Request, Sampler, SamplingParams, Tokens, Turn


class Logprobs:
    """One forward pass under the adapter that `policy` is using. The results are [terms]: its sampled tokens."""

    def __init__(self, policy: Policy, turns: Sequence[Turn], sampling: SamplingConfig) -> None:
        self._head, self._turns, self._sampling, self._device = policy.head, turns, sampling, policy.device
        self._hidden, self._positions, self._targets = policy.states(turns)
        self._masks = masks_of(turns)

    def logp(self) -> Tensor:
        """The trainer's."""
        temperature = self._sampling.temperature
        return self._head.logprobs(self._hidden, self._positions, self._targets, temperature, self._masks)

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
            {**top_logprobs, token: value}
            for turn in self._turns
            for top_logprobs, token, value in zip(turn.top_logprobs, turn.sampled_ids, turn.logprobs, strict=True)
        ]
        term = torch.repeat_interleave(self._tensor([len(tokens) for tokens in known]))
        targets = self._tensor([token for tokens in known for token in tokens])
        positions, temperature, (scale, offset) = self._positions[term], self._sampling.temperature, self._conversion
        q = (self._tensor([value for tokens in known for value in tokens.values()]) * scale[term] + offset[term]).exp()
        p = self._head.logprobs(self._hidden.detach(), positions, targets, temperature, self._masks_at(term)).exp()

        def by_term(values: Tensor, owners: Tensor = term) -> Tensor:
            return torch.zeros(len(known), device=self._device).index_add(0, owners, values)

        rest = (1 - by_term(p)).clamp(min=1e-6) / (1 - by_term(q)).clamp(min=1e-6)
        weight = (in_band(p / q).float() - in_band(rest).float()[term]) * p
        kept = weight.nonzero()[:, 0]
        logp = self._head.logprobs(
            self._hidden, positions[kept], targets[kept], temperature, self._masks_at(term[kept])
        )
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
                terms = self._tensor([term for term, found in enumerate(kinds) if found == kind])
                scale[terms] = factor
                offset[terms] = self._head.measure(self._hidden, self._positions[terms], missing, self._masks_at(terms))
        return scale, offset

    def _masks_at(self, terms: Tensor) -> Masks:
        return [self._masks[term] for term in terms.tolist()] if self._masks else ()

    def _tempered_normaliser(self, logits: Tensor) -> Tensor:
        return -(logits.log_softmax(dim=-1) / self._sampling.temperature).logsumexp(dim=-1)

    def _log_kept_mass(self, logits: Tensor) -> Tensor:
        sampling = self._sampling
        above_min_p = keep_likeliest((logits / sampling.temperature).softmax(dim=-1), min_p=sampling.min_p)
        return keep_likeliest(above_min_p, sampling.top_k, sampling.top_p).sum(dim=-1).log()  # vLLM's order

    def _tensor(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, device=self._device)


_ENOUGH_TOKENS = 32
"""In 16 bits, a few tokens can be far apart by chance."""


class MismatchCheck:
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

    def gap(self, examples: Sequence[Example], total: float = 0.0, fresh_tokens: float = 0.0) -> float:
        """The mean absolute difference, given its `total` over the fresh tokens. Call it before the adapter changes."""
        gap = total / fresh_tokens if fresh_tokens >= _ENOUGH_TOKENS else self._measure(examples)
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
                logprobs = Logprobs(policy, part.turns, self._config.sampling)
                differences.append(logprobs.logp() - logprobs.sampled_logp())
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


_SLOT = "probe"


async def probe_sampler(
    sampler: Sampler, policy: Policy, model_thread: ModelThread, like: Adapter, prompt: Tokens
) -> None:
    """A start-up proof that the sampler applies the adapter that it is given, over the same layers as `like`.

    A real adapter can move log-probabilities less than 16-bit rounding does, so no limit on their gap would notice a
    sampler that ignores it. This adapter is made large enough to leave no doubt.
    """
    adapter = await model_thread(_large_adapter, policy, like)
    await sampler.update(_SLOT, adapter)
    requests = (Request(prompt, SamplingParams(max_tokens=8), _SLOT, seed=0, group=n) for n in range(sampler.replicas))
    turns = await all_of(map(sampler.sample, requests))
    await sampler.update(_SLOT, BASE)
    for number, turn in enumerate(turns, start=1):
        with_probe, without = (
            await model_thread(_gap, policy, adapter, turn),
            await model_thread(_gap, policy, BASE, turn),
        )
        if with_probe > max(without, 1e-3):
            who = f"Server {number} in sampling.urls" if len(turns) > 1 else "The sampler"
            raise RunError(
                f"{who} does not apply adapters as the trainer does. Under a test adapter its log-probabilities are "
                f"{with_probe:.3g} a token from the trainer's, and only {without:.3g} from the base model's."
            )


def _large_adapter(policy: Policy, like: Adapter) -> Adapter:
    """It adds to each layer's output about a third of the size of the input."""
    layers = {path: policy.model.get_submodule(path) for path in like}
    generator, adapter = torch.Generator().manual_seed(0), {}
    rank = min(4, highest_rank(like))  # a server may take no more than the run needs
    for path, lora in fresh_adapter(layers, rank, alpha=rank**0.5 / 2, seed=0).items():
        adapter[path] = Lora(lora.down, torch.randn(lora.up.shape, generator=generator), lora.alpha)
    return copy_adapter(adapter, policy.device, policy.dtype)


@torch.no_grad()
def _gap(policy: Policy, adapter: Adapter, turn: Turn) -> float:
    with policy.using(adapter):
        return (policy.logprobs([turn], 1.0).cpu() - torch.tensor(turn.logprobs)).abs().mean().item()
