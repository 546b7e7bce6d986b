"""One training step: examples in, an updated adapter out. It sees tokens and advantages, never text or rewards."""

import logging
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor

from pawl.config.schema import Config, OptimizerSettings, SftConfig, TrainConfig
from pawl.model.hardware import is_out_of_memory
from pawl.model.lora import Adapter, copy_adapter, tensors
from pawl.model.memory import MemoryEstimate
from pawl.model.policy import Policy
from pawl.model.trie import shared_length
from pawl.training.losses import Loss, LossInputs, Totals, UserLoss, policy_loss, sft_loss, within_reach
from pawl.training.mismatch import Logprobs, MismatchCheck
from pawl.training.optimizer import Optimizer
from pawl.training.packing import Example, Pack, pack
from pawl.training.step_size import HeldUpdate, TrustRegion, is_measured, kl_sample
from pawl.types import Turn

log = logging.getLogger(__name__)


FILLER = Turn((0,), (0,), (0.0,), -1, "length", ({},))
"""Something to run, for a process that must keep pace with the others and has no work left."""

LossStats = dict[str, float]
"""Sums over one pass: of `loss`, of the loss's own metrics, and of the sampler's `gap` over the `fresh_tokens`."""


@dataclass(frozen=True)
class TrainBatch:
    """A step's examples, or one process's share of them."""

    examples: Sequence[Example]
    totals: Totals
    token_budget: int
    seed: int
    """For LoRA's dropout."""
    version: int | None
    """Turns that an earlier version sampled are stale. None for demonstrations, which get the SFT loss."""
    min_packs: int = 0


@dataclass(frozen=True)
class StepReport:
    loss: float = 0.0
    grad_norm: float | None = 0.0
    """None if the gradient was not finite, and so was not applied."""
    trained_tokens: int = 0
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    """The loss's own, and the `logprob_gap` between sampler and trainer."""
    held: HeldUpdate | None = None
    """If the step had a target KL, and its update was measured."""


class Backprop(Protocol):
    def prepare(self, config: Config, reference: Adapter | None, loss: UserLoss | None) -> None:
        """Once for a run. The KL penalty is against `reference`."""

    def forward_backward(self, batch: TrainBatch, adapter: Adapter, loss_scale: float, is_first: bool) -> LossStats:
        """One pass, which leaves its gradient on `adapter`. After the first, a step's passes have the same batch."""

    def first_logprobs(self) -> Mapping[Example, Tensor]:
        """What this process's part of the step's first pass found for the sampled tokens."""


class Learner:
    def __init__(
        self,
        policy: Policy,
        adapter: Adapter,
        reference: Adapter,
        config: Config,
        settings: OptimizerSettings | None = None,
        backprop: Backprop | None = None,
        loss: UserLoss | None = None,
    ) -> None:
        """Trains a copy of `adapter`: by GRPO with a KL penalty against `reference`, or given `config.sft` by SFT."""
        self.policy, self._config = policy, config
        self._is_sft = isinstance(settings, SftConfig)
        self.adapter = copy_adapter(adapter, policy.device, torch.float32)
        parameters = [tensor.requires_grad_() for tensor in tensors(self.adapter)]
        self.optimizer = Optimizer(parameters, settings or config.train, policy.dtype)
        self._mismatch = MismatchCheck(policy, config, token_budget(config.train, policy.estimate))
        self._backprop = backprop or LocalBackprop(policy)
        needs_reference = config.train.beta or (loss and loss.needs_reference)
        frozen = copy_adapter(reference, policy.device, policy.dtype) if needs_reference else None
        self._backprop.prepare(config, frozen, loss)

    def step(
        self,
        examples: Sequence[Example],
        learning_rate: float,
        seed: int = 0,
        version: int = 0,
        target_kl: float | None = None,
    ) -> StepReport:
        """`version` is that of the adapter as it now is."""
        tokens = sum(example.sampled_tokens for example in examples)
        totals = Totals(len(examples), tokens, self._config.sampling.completion_limit)
        if self._is_sft:
            stats = self._pass(TrainBatch(examples, totals, self._token_budget(examples), seed, None), is_first=True)
            return StepReport(stats["loss"], self.optimizer.step(learning_rate), tokens)

        settings = self._config.train
        self._mismatch.remember(self.adapter, version)
        metrics = {"clip_fraction": 0.0, "kl": 0.0 if settings.beta else None}
        # An example with no gradient is not run, but counts in the totals.
        useful = [example for example in examples if any(example.advantages) or settings.trains_on_ties]
        if not useful:
            return StepReport(metrics=metrics | {"logprob_gap": self._mismatch.gap(examples)})

        batch = TrainBatch(useful, totals, self._token_budget(useful), seed, version)
        passes, norms, region = [], [], None
        for iteration in range(settings.num_iterations):
            stats = self._pass(batch, is_first=iteration == 0)
            if iteration == 0:
                metrics["logprob_gap"] = self._mismatch.gap(examples, stats["gap"], stats["fresh_tokens"])
            if iteration == 0 and target_kl:
                metrics["gradient_alignment"] = alignment = self.optimizer.alignment()
                region = self._trust_region(batch) if alignment is None or is_measured(version, useful) else None
            passes.append(stats)
            norms.append(self.optimizer.step(learning_rate))
        for name in sorted(passes[0].keys() - {"loss", "gap", "fresh_tokens"}):
            metrics[name] = fmean(stats[name] for stats in passes) / tokens
        applied = [norm for norm in norms if norm is not None]
        return StepReport(
            loss=fmean(stats["loss"] for stats in passes),
            grad_norm=fmean(applied) if applied else None,
            trained_tokens=sum(example.sampled_tokens for example in useful),
            metrics=metrics,
            held=region.hold(target_kl) if region and target_kl and applied else None,
        )

    @torch.no_grad()
    def _trust_region(self, batch: TrainBatch) -> TrustRegion:
        policy, temperature, known = self.policy, self._config.sampling.temperature, self._backprop.first_logprobs()
        packs = pack(kl_sample(batch.examples), batch.token_budget, policy.shares_prefixes)
        logp: list[Tensor] = []
        for one in packs:
            if all(example in known for example in one.examples):
                logp += [known[example] for example in one.examples]
            else:  # another rank trained on it
                with policy.using(self.adapter):
                    logp.append(policy.logprobs(one.turns, temperature))
        return TrustRegion(policy, self.adapter, packs, torch.cat(logp), temperature)

    def _pass(self, batch: TrainBatch, is_first: bool) -> LossStats:
        self.optimizer.discard()
        return self._backprop.forward_backward(batch, self.adapter, self.optimizer.loss_scale(), is_first)

    def _token_budget(self, examples: Sequence[Example]) -> int:
        prompts = sorted(example.turns[0].prompt_ids for example in examples) if self.policy.shares_prefixes else []
        shared = max((shared_length(*pair) for pair in pairwise(prompts)), default=0)
        return token_budget(self._config.train, self.policy.estimate, shared)


def token_budget(settings: TrainConfig, estimate: MemoryEstimate, shared_prompt: int = 0) -> int:
    """Each pack computes its prompts again. So where memory allows, `auto` leaves a prompt a quarter of one at most."""
    if settings.token_budget != "auto":
        return settings.token_budget
    return max(estimate.token_budget, min(4 * shared_prompt, estimate.room // estimate.activations_per_token))


@dataclass
class _Part:
    """A pack, and what stays fixed about it over the passes of a step."""

    pack: Pack
    reference_logp: Tensor | None = None
    first_logp: Tensor | None = None
    """The trainer's, before the step's first update."""
    sampled_logp: Tensor | None = None

    def split(self, token_budget: int, shares_prefixes: bool) -> list["_Part"]:
        packs = pack(self.pack.examples, token_budget, shares_prefixes)
        sizes = [sum(example.sampled_tokens for example in one.examples) for one in packs]
        fixed = self.reference_logp, self.first_logp, self.sampled_logp
        shares = [[None] * len(packs) if values is None else values.split(sizes) for values in fixed]
        return [_Part(*fields) for fields in zip(packs, *shares, strict=True)]


def is_checkpointed(settings: TrainConfig, estimate: MemoryEstimate, tokens: int) -> bool:
    setting = settings.gradient_checkpointing
    return estimate.needs_checkpointing(tokens) if setting == "auto" else setting


class LocalBackprop:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._most_tokens, self._must_checkpoint = sys.maxsize, False  # until the device runs out of memory

    def prepare(self, config: Config, reference: Adapter | None, loss: UserLoss | None) -> None:
        self._config, self._reference, self._loss = config, reference, loss

    def forward_backward(self, batch: TrainBatch, adapter: Adapter, loss_scale: float, is_first: bool) -> LossStats:
        if is_first:
            self._begin(batch)
        sums: list[dict[str, Tensor]] = []
        while len(sums) < len(self._parts):
            part = self._parts[len(sums)]
            try:
                sums.append(self._backward(batch, part, adapter, loss_scale, is_first))
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self._make_room(batch, part.pack)):
                    raise
                sums = []  # the pack may have left part of its gradient, so the pass begins again
                for tensor in tensors(adapter):
                    tensor.grad = None
        for _ in range(len(sums), batch.min_packs):
            self._backward(batch, _Part(Pack((Example((FILLER,), (0.0,)),), 1)), adapter, 0.0, is_first)
        if not sums:
            return {}
        totals = torch.stack([torch.stack(list(stats.values())) for stats in sums]).sum(dim=0)
        return dict(zip(sums[0], totals.tolist(), strict=True))

    def first_logprobs(self) -> dict[Example, Tensor]:
        found: dict[Example, Tensor] = {}
        for part in self._parts:
            assert part.first_logp is not None
            sizes = [example.sampled_tokens for example in part.pack.examples]
            found.update(zip(part.pack.examples, part.first_logp.split(sizes), strict=True))
        return found

    def _begin(self, batch: TrainBatch) -> None:
        budget = min(batch.token_budget, self._most_tokens)
        self._parts = [_Part(one) for one in pack(batch.examples, budget, self._policy.shares_prefixes)]
        if batch.min_packs and self._policy.device.type == "cuda":  # a sharded pass cannot be tried again
            self._policy.free_caches()
        if self._config.lora.dropout:
            torch.manual_seed(batch.seed)

    def _backward(
        self, batch: TrainBatch, part: _Part, adapter: Adapter, loss_scale: float, is_first: bool
    ) -> dict[str, Tensor]:
        if is_first and batch.version is not None:
            self._read_without_gradient(part, adapter)
        with self._training(adapter, part.pack):
            if batch.version is None:
                loss = sft_loss(self._policy.logprobs(part.pack.turns, temperature=1.0), batch.totals)
            else:
                loss = self._policy_loss(batch, part, is_first)
            (loss.value * loss_scale).backward()
        sums = {name: values.detach().sum(dtype=torch.float32) for name, values in loss.metrics.items()}
        return {"loss": loss.value.detach(), **sums}

    def _policy_loss(self, batch: TrainBatch, part: _Part, is_first: bool) -> Loss:
        settings, examples, turns = self._config.train, part.pack.examples, part.pack.turns
        lengths = torch.tensor([example.sampled_tokens for example in examples])
        episode, turn_lengths = torch.repeat_interleave(lengths), torch.tensor([len(t.sampled_ids) for t in turns])
        advantage = torch.tensor([value for example in examples for value in example.advantages], dtype=torch.float32)
        is_fresh = torch.tensor([turn.policy_version == batch.version for turn in turns])
        advantage, is_fresh = advantage.repeat_interleave(turn_lengths), is_fresh.repeat_interleave(turn_lengths)
        is_fresh, advantage, episode, length = (
            tensor.to(self._policy.device) for tensor in (is_fresh, advantage, episode, lengths[episode])
        )

        logprobs = Logprobs(self._policy, turns, self._config.sampling)
        logp = logprobs.logp()
        if part.first_logp is None or part.sampled_logp is None:
            part.first_logp, part.sampled_logp = logp.detach(), logprobs.sampled_logp()
        if is_first:  # dropout's noise belongs in neither the ratio nor the mismatch weight
            logp = logp - logp.detach() + part.first_logp
        stale_logp = within_reach(part.first_logp, part.sampled_logp)
        inputs = LossInputs(
            logp=logp,
            old_logp=torch.where(is_fresh, part.first_logp, stale_logp),
            sampled_logp=part.sampled_logp if settings.score_centering else stale_logp,
            reference_logp=part.reference_logp,
            advantage=advantage,
            episode=episode,
            length=length,
            drift=logprobs.drift() if settings.score_centering else None,
        )
        value, metrics = policy_loss(inputs, batch.totals, settings, self._loss)
        gaps = (part.first_logp - part.sampled_logp).abs() * is_fresh
        return Loss(value, {**metrics, "gap": gaps, "fresh_tokens": is_fresh})

    def _make_room(self, batch: TrainBatch, too_large: Pack) -> bool:
        """Whether there was anything left to try. What helps is kept for the rest of the run."""
        if batch.min_packs:  # the other processes are waiting inside this very pack
            return False
        if self._policy.free_caches():
            return True
        if len(too_large.examples) > 1:
            self._most_tokens, shares_prefixes = too_large.tokens * 2 // 3, self._policy.shares_prefixes
            self._parts = [new for part in self._parts for new in part.split(self._most_tokens, shares_prefixes)]
            remedy = f"packs of at most {self._most_tokens:,}"
        elif self._config.train.gradient_checkpointing == "auto" and not self._is_checkpointed(too_large):
            self._most_tokens, self._must_checkpoint, remedy = sys.maxsize, True, "gradient checkpointing"
        else:
            return False
        log.warning("The device ran out of memory on %s tokens. Going on with %s.", f"{too_large.tokens:,}", remedy)
        return True

    @torch.no_grad()
    def _read_without_gradient(self, part: _Part, adapter: Adapter) -> None:
        if self._reference is not None:
            with self._policy.using(self._reference):
                part.reference_logp = self._policy.logprobs(part.pack.turns, self._config.sampling.temperature)
        if self._config.lora.dropout:  # without it, the first pass gives these for free
            with self._policy.using(adapter):
                logprobs = Logprobs(self._policy, part.pack.turns, self._config.sampling)
                part.first_logp, part.sampled_logp = logprobs.logp(), logprobs.sampled_logp()

    def _training(self, adapter: Adapter, one: Pack) -> AbstractContextManager[None]:
        return self._policy.using(adapter, dropout=self._config.lora.dropout, checkpointing=self._is_checkpointed(one))

    def _is_checkpointed(self, one: Pack) -> bool:
        return self._must_checkpoint or is_checkpointed(self._config.train, self._policy.estimate, one.tokens)
