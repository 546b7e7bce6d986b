"""The gradient of a step's examples, pack by pack."""

import logging
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pawl.config.settings import Config, TrainConfig
from pawl.episode import Turn
from pawl.learn import losses
from pawl.learn.packing import Example, Pack, pack
from pawl.learn.reading import Reading
from pawl.model.hardware import is_out_of_memory
from pawl.model.lora import Adapter, tensors
from pawl.model.policy import Policy
from pawl.model.sizing import Footprint

log = logging.getLogger(__name__)

FILLER = Turn((0,), (0,), (0.0,), -1, "length", ({},))
"""Something to run, for a process that must keep pace with the others and has no work left."""


@dataclass(frozen=True)
class Lesson:
    """A step's examples, or one process's share of them."""

    examples: Sequence[Example]
    totals: losses.Totals
    token_budget: int
    seed: int
    """For LoRA's dropout."""
    version: int | None
    """Turns that an earlier version sampled are stale. None for demonstrations, which are imitated."""
    min_packs: int = 0


class Tally(NamedTuple):
    """Sums over one pass."""

    loss: float = 0.0
    kl: float = 0.0
    gap: float = 0.0
    """Between the sampler's and the trainer's log-probabilities, over the fresh tokens."""
    fresh_tokens: float = 0.0


class Backprop(Protocol):
    def prepare(self, config: Config, reference: Adapter | None) -> None:
        """Once for a run. The KL penalty is against `reference`."""

    def begin(self, lesson: Lesson) -> None: ...

    def run(self, adapter: Adapter, loss_scale: float) -> Tally:
        """One pass over the lesson, which leaves its gradient on `adapter`."""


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


def is_checkpointed(settings: TrainConfig, footprint: Footprint, tokens: int) -> bool:
    setting = settings.gradient_checkpointing
    return footprint.needs_checkpointing(tokens) if setting == "auto" else setting


class LocalBackprop:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._most_tokens, self._must_checkpoint = sys.maxsize, False  # until the device runs out of memory

    def prepare(self, config: Config, reference: Adapter | None) -> None:
        self._config, self._reference = config, reference

    def begin(self, lesson: Lesson) -> None:
        self._lesson, self._is_first_pass = lesson, True
        budget = min(lesson.token_budget, self._most_tokens)
        self._parts = [_Part(one) for one in pack(lesson.examples, budget, self._policy.shares_prefixes)]
        if lesson.min_packs and self._policy.device.type == "cuda":  # a sharded pass cannot be tried again
            self._policy.free_caches()
        if self._config.lora.dropout:
            torch.manual_seed(lesson.seed)

    def run(self, adapter: Adapter, loss_scale: float) -> Tally:
        backward = self._imitate if self._lesson.version is None else self._reinforce
        sums: list[Tensor] = []
        while len(sums) < len(self._parts):
            try:
                sums.append(backward(self._parts[len(sums)], adapter, loss_scale))
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self._make_room(self._parts[len(sums)].pack)):
                    raise
                sums = []  # the pack may have left part of its gradient, so the pass begins again
                for tensor in tensors(adapter):
                    tensor.grad = None
        for _ in range(len(sums), self._lesson.min_packs):
            backward(_Part(Pack((Example((FILLER,), (0.0,)),), 1)), adapter, 0.0)
        self._is_first_pass = False
        return Tally(*torch.stack(sums).sum(dim=0).tolist()) if sums else Tally()

    def _make_room(self, too_large: Pack) -> bool:
        """Whether there was anything left to try. What helps is kept for the rest of the run."""
        if self._lesson.min_packs:  # the other processes are waiting inside this very pack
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

    def _imitate(self, part: _Part, adapter: Adapter, loss_scale: float) -> Tensor:
        with self._training(adapter, part.pack):
            loss = -self._policy.logprobs(part.pack.turns, temperature=1.0).sum() / self._lesson.totals.tokens
            (loss * loss_scale).backward()
        return loss.detach()[None]

    def _reinforce(self, part: _Part, adapter: Adapter, loss_scale: float) -> Tensor:
        settings, examples, turns = self._config.train, part.pack.examples, part.pack.turns
        if self._is_first_pass:
            self._read_without_gradient(part, adapter)
        lengths = torch.tensor([example.sampled_tokens for example in examples])
        episode, turn_lengths = torch.repeat_interleave(lengths), torch.tensor([len(t.sampled_ids) for t in turns])
        advantage = torch.tensor([value for example in examples for value in example.advantages], dtype=torch.float32)
        is_fresh = torch.tensor([turn.policy_version == self._lesson.version for turn in turns])
        advantage, is_fresh = advantage.repeat_interleave(turn_lengths), is_fresh.repeat_interleave(turn_lengths)
        is_fresh, advantage, episode, length = (
            tensor.to(self._policy.device) for tensor in (is_fresh, advantage, episode, lengths[episode])
        )

        with self._training(adapter, part.pack):
            reading = Reading(self._policy, turns, self._config.sampling)
            logp = reading.logp()
            if part.first_logp is None or part.sampled_logp is None:
                part.first_logp, part.sampled_logp = logp.detach(), reading.sampled_logp()
            if self._is_first_pass:  # dropout's noise belongs in neither the ratio nor the mismatch weight
                logp = logp - logp.detach() + part.first_logp
            stale_logp = losses.within_reach(part.first_logp, part.sampled_logp)
            old_logp = torch.where(is_fresh, part.first_logp, stale_logp)
            sampled_logp = part.sampled_logp if settings.score_centering else stale_logp
            drift = reading.drift() if settings.score_centering else None
            terms = losses.Terms(logp, old_logp, sampled_logp, part.reference_logp, advantage, episode, length, drift)
            loss = losses.loss(terms, self._lesson.totals, settings)
            (loss * loss_scale).backward()
        kl = losses.kl(logp, logp if part.reference_logp is None else part.reference_logp)
        gaps = (part.first_logp - part.sampled_logp).abs() * is_fresh
        return torch.stack([loss, kl.sum(), gaps.sum(), is_fresh.sum()]).detach()

    @torch.no_grad()
    def _read_without_gradient(self, part: _Part, adapter: Adapter) -> None:
        if self._reference is not None:
            with self._policy.using(self._reference):
                part.reference_logp = self._policy.logprobs(part.pack.turns, self._config.sampling.temperature)
        if self._config.lora.dropout:  # without it, the first pass gives these for free
            with self._policy.using(adapter):
                reading = Reading(self._policy, part.pack.turns, self._config.sampling)
                part.first_logp, part.sampled_logp = reading.logp(), reading.sampled_logp()

    def _training(self, adapter: Adapter, one: Pack) -> AbstractContextManager[None]:
        return self._policy.using(adapter, dropout=self._config.lora.dropout, checkpointing=self._is_checkpointed(one))

    def _is_checkpointed(self, one: Pack) -> bool:
        return self._must_checkpoint or is_checkpointed(self._config.train, self._policy.footprint, one.tokens)
