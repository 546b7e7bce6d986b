"""One training step: a batch of examples in, an updated adapter out."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import torch

from pawl.config.settings import Config, OptimizerSettings, TrainConfig
from pawl.learn.agreement import Agreement
from pawl.learn.backprop import Backprop, Lesson, LocalBackprop, Tally
from pawl.learn.losses import Totals
from pawl.learn.optimizer import Optimizer
from pawl.learn.packing import Example
from pawl.model.lora import Adapter, copy_adapter, tensors
from pawl.model.policy import Policy
from pawl.model.sizing import Footprint
from pawl.model.trie import shared_length


@dataclass(frozen=True)
class Report:
    loss: float = 0.0
    grad_norm: float | None = 0.0
    """None if the gradient was not finite, and so was not applied."""
    kl: float = 0.0
    logprob_gap: float = 0.0
    """The mean absolute difference between the sampler's and the trainer's log-probabilities."""
    trained_tokens: int = 0


def token_budget(settings: TrainConfig, footprint: Footprint, shared_prompt: int = 0) -> int:
    """Each pack computes its prompts again. So where memory allows, `auto` leaves a prompt a quarter of one at most."""
    if settings.token_budget != "auto":
        return settings.token_budget
    return max(footprint.token_budget, min(4 * shared_prompt, footprint.room // footprint.activations_per_token))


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
        self._policy, self._config = policy, config
        self.adapter = copy_adapter(adapter, policy.device, torch.float32)
        parameters = [tensor.requires_grad_() for tensor in tensors(self.adapter)]
        self.optimizer = Optimizer(parameters, settings or config.train, policy.dtype)
        self._agreement = Agreement(policy, config, token_budget(config.train, policy.footprint))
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
        self._backprop.begin(Lesson(useful, totals, self._token_budget(useful), seed, version))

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
        self._backprop.begin(Lesson(examples, totals, self._token_budget(examples), seed, version=None))
        return Report(self._pass().loss, self.optimizer.step(learning_rate), trained_tokens=totals.tokens)

    def _pass(self) -> Tally:
        self.optimizer.discard()
        return self._backprop.run(self.adapter, self.optimizer.loss_scale())

    def _totals(self, examples: Sequence[Example]) -> Totals:
        tokens = sum(example.sampled_tokens for example in examples)
        return Totals(len(examples), tokens, self._config.sampling.max_completion_length)

    def _token_budget(self, examples: Sequence[Example]) -> int:
        prompts = sorted(example.turns[0].prompt_ids for example in examples) if self._policy.shares_prefixes else []
        shared = max((shared_length(*pair) for pair in pairwise(prompts)), default=0)
        return token_budget(self._config.train, self._policy.footprint, shared)
