"""One training step: a batch of examples in, an updated adapter out."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from pawl.config.settings import Config
from pawl.episode import Turn
from pawl.errors import RunError
from pawl.learn import losses
from pawl.learn.optimizer import Optimizer
from pawl.learn.packing import Example, Pack, pack
from pawl.model.lora import Adapter, copy_adapter, tensors
from pawl.model.policy import Policy


@dataclass(frozen=True)
class Report:
    loss: float = 0.0
    grad_norm: float | None = 0.0
    """None if the gradient was not finite, and so was not applied."""
    kl: float = 0.0
    logprob_gap: float = 0.0
    """The mean absolute difference between the sampler's and the trainer's log-probabilities."""
    trained_tokens: int = 0


@dataclass
class _Prepared:
    """A pack, and what stays fixed about it over the passes of a step."""

    pack: Pack
    sampled_logp: Tensor
    reference_logp: Tensor | None
    old_logp: Tensor | None


class Learner:
    def __init__(self, policy: Policy, adapter: Adapter, reference: Adapter, config: Config) -> None:
        """Trains a copy of `adapter`. The KL penalty is against `reference`."""
        self._policy, self._config, self._settings = policy, config, config.train
        self.adapter = copy_adapter(adapter, policy.device, torch.float32)
        self._reference = copy_adapter(reference, policy.device, policy.dtype) if config.train.beta else None
        parameters = [tensor.requires_grad_() for tensor in tensors(self.adapter)]
        self.optimizer = Optimizer(parameters, config.train, policy.dtype)
        budget, gap = config.train.token_budget, config.train.max_logprob_gap
        self._token_budget = policy.footprint.token_budget if budget == "auto" else budget
        self._max_gap = (0.01 if policy.dtype == torch.float32 else 0.25) if gap == "auto" else gap

    def step(self, examples: Sequence[Example], learning_rate: float, seed: int = 0) -> Report:
        """Take `num_iterations` optimiser passes over `examples`. `seed` is for LoRA's dropout."""
        # With no advantage and no KL penalty an example has no gradient. It is not run, but counts in the totals.
        useful = [example for example in examples if any(example.advantages) or self._reference is not None]
        if not useful:
            return Report(logprob_gap=self._gap_of(examples[0].turns) if examples else 0.0)
        tokens = sum(example.sampled_tokens for example in examples)
        totals = losses.Totals(len(examples), tokens, self._config.sampling.max_completion_length)
        packs = [self._prepare(part) for part in pack(useful, self._token_budget, self._policy.shares_prefixes)]
        if self._config.lora.dropout:
            torch.manual_seed(seed)

        results, norms, gap = [], [], 0.0
        for iteration in range(self._settings.num_iterations):
            results.append(torch.stack([self._backward(part, totals, iteration == 0) for part in packs]).sum(dim=0))
            if iteration == 0:
                gap = self._checked_gap(torch.cat([_mismatch(part) for part in packs]))
            norms.append(self.optimizer.step(learning_rate))
        loss, kl = torch.stack(results).mean(dim=0).tolist()
        applied = [norm for norm in norms if norm is not None]
        trained = sum(example.sampled_tokens for example in useful)
        return Report(loss, fmean(applied) if applied else None, kl / tokens, gap, trained)

    def _prepare(self, part: Pack) -> _Prepared:
        reference = None if self._reference is None else self._score(self._reference, part.turns)
        # Without dropout, the first pass gives the old values for free.
        old = self._score(self.adapter, part.turns) if self._config.lora.dropout else None
        return _Prepared(part, self._sampled_logp(part.turns), reference, old)

    def _backward(self, part: _Prepared, totals: losses.Totals, first_pass: bool) -> Tensor:
        """Add one pack's gradient. Returns its loss, and the sum of its terms' KL."""
        policy, examples, turns = self._policy, part.pack.examples, part.pack.turns
        checkpointing = self._settings.gradient_checkpointing
        if checkpointing == "auto":
            checkpointing = policy.footprint.needs_checkpointing(part.pack.tokens)
        lengths = torch.tensor([example.sampled_tokens for example in examples])
        episode = torch.repeat_interleave(lengths)
        advantage = torch.tensor([value for example in examples for value in example.advantages], dtype=torch.float32)
        advantage = advantage.repeat_interleave(torch.tensor([len(turn.sampled_ids) for turn in turns]))

        with policy.using(self.adapter, dropout=self._config.lora.dropout, checkpointing=checkpointing):
            logp = policy.logprobs(turns, self._config.sampling.temperature)
            if part.old_logp is None:
                part.old_logp = logp.detach()
            # Dropout's noise belongs in neither the ratio nor the mismatch weight.
            anchored = logp - logp.detach() + part.old_logp if first_pass else logp
            fixed = (tensor.to(policy.device) for tensor in (advantage, episode, lengths[episode]))
            terms = losses.Terms(anchored, part.old_logp, part.sampled_logp, part.reference_logp, *fixed)
            loss = losses.loss(terms, totals, self._settings)
            self.optimizer.backward(loss)
        reference = anchored if part.reference_logp is None else part.reference_logp
        return torch.stack([loss, losses.kl(anchored, reference).sum()]).detach()

    @torch.no_grad()
    def _score(self, adapter: Adapter, turns: Sequence[Turn]) -> Tensor:
        with self._policy.using(adapter):
            return self._policy.logprobs(turns, self._config.sampling.temperature)

    def _sampled_logp(self, turns: Sequence[Turn]) -> Tensor:
        return torch.tensor([value for turn in turns for value in turn.logprobs], device=self._policy.device)

    def _gap_of(self, turns: Sequence[Turn]) -> float:
        return self._checked_gap(self._score(self.adapter, turns) - self._sampled_logp(turns))

    def _checked_gap(self, differences: Tensor) -> float:
        if not (gap := differences.abs().mean().item()) <= self._max_gap:
            self.optimizer.discard()
            cause = "a setting of the model that its cache does not follow"
            if self._policy.dtype != torch.float32:
                cause = "16-bit rounding, which model.dtype: float32 would rule out"
            raise RunError(
                f"Sampler and trainer disagree: their log-probabilities differ by {gap:.3g} a token, and "
                f"train.max_logprob_gap is {self._max_gap}. The likely cause is {cause}."
            )
        return gap


def _mismatch(part: _Prepared) -> Tensor:
    assert part.old_logp is not None
    return part.old_logp - part.sampled_logp
