"""One training step: a batch of examples in, an updated adapter out."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from pawl.config.settings import Config, OptimizerSettings
from pawl.learn.agreement import Agreement
from pawl.learn.backprop import Backprop, Lesson, LocalBackprop, Tally
from pawl.learn.losses import Totals
from pawl.learn.optimizer import Optimizer
from pawl.learn.packing import Example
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


class Learner:
    def __init__(
        self,
        policy: Policy,
        adapter: Adapter,
        reference: Adapter,
        config: Config,
        settings: OptimizerSettings | None = None,
        backprop: Backprop | None = None,
    ) -> None:
        """Trains a copy of `adapter`, by default as `config.train` says. The KL penalty is against `reference`."""
        self._policy, self._config, budget = policy, config, config.train.token_budget
        self.adapter = copy_adapter(adapter, policy.device, torch.float32)
        parameters = [tensor.requires_grad_() for tensor in tensors(self.adapter)]
        self.optimizer = Optimizer(parameters, settings or config.train, policy.dtype)
        self._token_budget = policy.footprint.token_budget if budget == "auto" else budget
        self._agreement = Agreement(policy, config, self._token_budget)
        self._backprop = backprop or LocalBackprop(policy)
        self._backprop.prepare(
            config, copy_adapter(reference, policy.device, policy.dtype) if config.train.beta else None
        )

    def step(self, examples: Sequence[Example], learning_rate: float, seed: int = 0, version: int = 0) -> Report:
        """Take `num_iterations` optimiser passes over `examples`. `version` is that of the adapter as it now is."""
        self._agreement.remember(self.adapter, version)
        # With no advantage and no KL penalty an example has no gradient. It is not run, but counts in the totals.
        useful = [example for example in examples if any(example.advantages) or self._config.train.beta]
        if not useful:
            return Report(logprob_gap=self._agreement.gap(Tally(), examples))
        totals = self._totals(examples)
        self._backprop.begin(Lesson(useful, totals, self._token_budget, seed, version))

        tallies = [self._pass()]
        gap = self._agreement.gap(tallies[0], examples)
        norms = [self.optimizer.step(learning_rate)]
        for _ in range(1, self._config.train.num_iterations):
            tallies.append(self._pass())
            norms.append(self.optimizer.step(learning_rate))
        applied = [norm for norm in norms if norm is not None]
        return Report(
            loss=fmean(tally.loss for tally in tallies),
            grad_norm=fmean(applied) if applied else None,
            kl=fmean(tally.kl for tally in tallies) / totals.tokens,
            logprob_gap=gap,
            trained_tokens=sum(example.sampled_tokens for example in useful),
        )

    def imitate(self, examples: Sequence[Example], learning_rate: float, seed: int = 0) -> Report:
        """One supervised step, on the mean negative log-probability of the examples' tokens."""
        totals = self._totals(examples)
        self._backprop.begin(Lesson(examples, totals, self._token_budget, seed, version=None))
        return Report(self._pass().loss, self.optimizer.step(learning_rate), trained_tokens=totals.tokens)

    def _pass(self) -> Tally:
        self.optimizer.discard()
        return self._backprop.run(self.adapter, self.optimizer.loss_scale())

    def _totals(self, examples: Sequence[Example]) -> Totals:
        tokens = sum(example.sampled_tokens for example in examples)
        return Totals(len(examples), tokens, self._config.sampling.max_completion_length)
