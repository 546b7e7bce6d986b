"""From hidden states to log-probabilities, without ever holding all the logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pawl.model.kernels.operands import Scoring
from pawl.model.kernels.plain import Kernels, score, slope
from pawl.model.linear import Dense
from pawl.types import Turn

Masks = Sequence[bytes | None]
"""For each term, the tokens that a grammar allowed, as a `Turn` has them. None where there was no grammar."""


def chunk_logits(on_cpu: bool) -> int:
    """The most logits that exist at once. A GPU needs a few hundred rows to be worth reading the weight for."""
    return 2**24 if on_cpu else 2**26


@dataclass(frozen=True)
class Head:
    linear: Dense
    scoring: Scoring

    @classmethod
    def of(cls, model: Any, kernels: Kernels) -> "Head":
        config = model.config.get_text_config()
        multiplier = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        softcap = getattr(config, "final_logit_softcapping", None) or 0.0
        scoring = Scoring(multiplier / getattr(config, "logits_scaling", 1.0), softcap)
        return cls(Dense(model.get_output_embeddings(), kernels), scoring)

    def logits(self, hidden: Tensor) -> Tensor:
        """[positions, width] to [positions, vocabulary] in float32, as the model's own forward gives them."""
        return score(self.linear.forward(hidden).float(), self.scoring)

    def logprobs(
        self, hidden: Tensor, positions: Tensor, targets: Tensor, temperature: float, masks: Masks = ()
    ) -> Tensor:
        """For each term, the log-probability of its target at its position. Terms may share a position.

        The weight is frozen, so each term's gradient is one vector, known as soon as its logits are. Only that is
        kept: the backward pass neither stores the logits nor computes them again.
        """
        held = [term for term, mask in enumerate(masks) if mask]
        if not held:
            return self._of_all_tokens(hidden, positions, targets, temperature)
        free = [term for term, mask in enumerate(masks) if not mask]
        parts = [self._of_allowed_tokens(hidden[positions[held]], targets[held], temperature, [*filter(None, masks)])]
        if free:
            parts.append(self._of_all_tokens(hidden, positions[free], targets[free], temperature))
        return torch.cat(parts)[torch.tensor(held + free, device=hidden.device).argsort()]

    def _of_all_tokens(self, hidden: Tensor, positions: Tensor, targets: Tensor, temperature: float) -> Tensor:
        distinct, owners, counts = positions.unique(return_inverse=True, return_counts=True)
        logprobs = torch.empty(len(targets), device=hidden.device)
        is_trained = hidden.requires_grad and torch.is_grad_enabled()
        gradients = torch.empty(len(targets), hidden.shape[1], device=hidden.device) if is_trained else None
        chunks = self._chunks(distinct)
        sizes = [int(part.sum()) for part in counts.cpu().split([len(chunk) for chunk in chunks])]
        start = 0
        with torch.no_grad():
            for chunk, terms in zip(chunks, owners.argsort(stable=True).split(sizes), strict=True):
                rows, tokens, start = owners[terms] - start, targets[terms], start + len(chunk)
                logits = self.linear.forward(hidden[chunk])
                scores = score(logits[rows, tokens].float(), self.scoring)
                normalisers, tops, likeliest = self.linear.kernels.softmax_(logits, self.scoring, temperature)
                logprobs[terms] = scores / temperature - normalisers[rows]
                if gradients is not None:
                    # The target's row of the weight, less the expected row. Where the model is sure, the two are
                    # nearly equal, and in 16 bits their difference would be all rounding error. So both are taken
                    # relative to the likeliest token's row, as `softmax_` has left the logits.
                    difference = self._rows(tokens, scores) - self._rows(likeliest[rows], tops[rows])
                    difference -= self.linear.backward(logits)[rows]
                    gradients[terms] = difference * (self.scoring.scale / temperature)
                del logits
        if gradients is None:
            return logprobs
        return _KnownGradient.apply(hidden.index_select(0, positions), logprobs, gradients)

    def _of_allowed_tokens(self, states: Tensor, targets: Tensor, temperature: float, masks: Masks) -> Tensor:
        """A token that the grammar forced has a probability of 1, and so no gradient."""
        is_trained = states.requires_grad and torch.is_grad_enabled()
        logprobs, gradients = [], []
        with torch.no_grad():
            for terms in self._chunks(torch.arange(len(targets), device=states.device), copies=4):
                scores, tokens = self.logits(states[terms]), targets[terms, None]
                every = keep_allowed(scores / temperature, [masks[term] for term in terms.tolist()]).log_softmax(dim=-1)
                logprobs.append(every.gather(1, tokens)[:, 0])
                if is_trained:
                    outer = every.exp_().neg_().scatter_(1, tokens, -logprobs[-1].expm1()[:, None])
                    if self.scoring.softcap:
                        outer *= slope(scores, self.scoring)
                    inner = self.linear.backward(outer.to(states.dtype)).float()
                    gradients.append(inner * (self.scoring.scale / temperature))
        if not is_trained:
            return torch.cat(logprobs)
        return _KnownGradient.apply(states, torch.cat(logprobs), torch.cat(gradients))

    @torch.no_grad()
    def measure(
        self, hidden: Tensor, positions: Tensor, of_logits: Callable[[Tensor], Tensor], masks: Masks = ()
    ) -> Tensor:
        """One number for each term, from the logits at its position."""
        if not any(masks):
            distinct, owners = positions.unique(return_inverse=True)
            return torch.cat([of_logits(self.logits(hidden[chunk])) for chunk in self._chunks(distinct, 4)])[owners]
        values = []
        for terms in self._chunks(torch.arange(len(positions), device=positions.device), 4):
            logits = self.logits(hidden[positions[terms]])
            values.append(of_logits(keep_allowed(logits, [masks[term] for term in terms.tolist()])))
        return torch.cat(values)

    def _chunks(self, positions: Tensor, copies: int = 1) -> tuple[Tensor, ...]:
        most = max(1, chunk_logits(positions.is_cpu) // copies // len(self.linear.weight))
        return positions.chunk(max(1, -(-len(positions) // most)))

    def _rows(self, tokens: Tensor, scores: Tensor) -> Tensor:
        """The gradient of each token's score, but for the scale."""
        rows = self.linear.weight[tokens].float()
        return rows * slope(scores, self.scoring)[:, None] if self.scoring.softcap else rows


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, values: Tensor, gradients: Tensor) -> Tensor:
        context.save_for_backward(gradients)
        return values

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        return outer[:, None] * context.saved_tensors[0], None, None


def keep_allowed(logits: Tensor, masks: Masks) -> Tensor:
    """In place, with a mask for each row. Masks cross to the device packed."""
    size = -(-logits.shape[1] // 8)
    packed = np.stack([np.frombuffer(mask, np.uint8, size) if mask else np.full(size, 255, np.uint8) for mask in masks])
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    is_barred = (torch.from_numpy(packed).to(logits.device)[:, :, None] & bits) == 0
    return logits.masked_fill_(is_barred.flatten(1)[:, : logits.shape[1]], -torch.inf)


def masks_of(turns: Sequence[Turn]) -> Masks:
    """Empty if none of them had a grammar."""
    if not any(turn.allowed for turn in turns):
        return ()
    return [mask for turn in turns for mask in turn.allowed or [None] * len(turn.sampled_ids)]


def keep_likeliest(probabilities: Tensor, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Tensor:
    """Zero what top-k, then top-p, then min-p leave out. Each comes down to a floor on the probability."""
    vocabulary = probabilities.shape[1]
    likeliest = probabilities.topk(top_k).values if 0 < top_k < vocabulary else None
    if likeliest is not None:
        probabilities *= probabilities >= likeliest[:, -1:]
    if top_p < 1:
        probabilities *= probabilities >= _nucleus_floor(probabilities, top_p, likeliest)
    if min_p > 0:
        probabilities *= probabilities >= min_p * probabilities.amax(dim=-1, keepdim=True)
    return probabilities


def _nucleus_floor(probabilities: Tensor, top_p: float, likeliest: Tensor | None, candidates: int = 256) -> Tensor:
    """Sorting a whole vocabulary is slow and seldom needed, so a CPU looks further only in the rows that need it.

    A GPU would have to wait to learn which those are. It sorts them all, unless top-k has left only the `likeliest`.
    """
    is_whole = likeliest is not None or not probabilities.is_cpu or candidates >= probabilities.shape[1]
    if likeliest is None:
        likeliest = probabilities.topk(probabilities.shape[1] if is_whole else candidates).values
    short = likeliest.cumsum(dim=-1) < top_p * probabilities.sum(dim=-1, keepdim=True)
    floor = likeliest.gather(1, short[:, :-1].sum(dim=-1, keepdim=True))
    if not is_whole and (unreached := short[:, -1]).any():
        floor[unreached] = _nucleus_floor(probabilities[unreached], top_p, None, candidates * 32)
    return floor
