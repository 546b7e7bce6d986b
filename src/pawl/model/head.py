"""From hidden states to log-probabilities, without ever holding all the logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pawl.model.frozen import FrozenLinear


def chunk_logits(on_cpu: bool) -> int:
    """The most logits that exist at once. A GPU needs a few hundred rows to be worth reading the weight for."""
    return 2**23 if on_cpu else 2**25


def _normaliser(logits: Tensor, probabilities: Tensor) -> Tensor:
    """`logits.logsumexp(-1)`, without another pass of exponentials."""
    return logits.amax(dim=-1) - probabilities.amax(dim=-1).log()


@dataclass(frozen=True)
class Head:
    linear: FrozenLinear
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, model: Any, kind: type[FrozenLinear]) -> "Head":
        config, layer = model.config.get_text_config(), model.get_output_embeddings()
        multiplier = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        scale = multiplier / getattr(config, "logits_scaling", 1.0)
        return cls(kind(layer.weight, layer.bias), scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, hidden: Tensor) -> Tensor:
        """[positions, width] to [positions, vocabulary] in float32, as the model's own forward gives them."""
        logits = self.linear(hidden).float()
        if self.scale != 1:
            logits *= self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def logprobs(self, hidden: Tensor, positions: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """For each term, the log-probability of its target at its position. Terms may share a position.

        The weight is frozen, so each term's gradient is one vector, known as soon as its logits are. Only that is
        kept: the backward pass neither stores the logits nor computes them again.
        """
        distinct, owners, counts = positions.unique(return_inverse=True, return_counts=True)
        logprobs = torch.empty(len(targets), device=hidden.device)
        is_trained = hidden.requires_grad and torch.is_grad_enabled()
        gradients = torch.empty(len(targets), hidden.shape[1], device=hidden.device) if is_trained else None
        chunks = self._chunks(distinct)
        sizes = [int(part.sum()) for part in counts.cpu().split([len(chunk) for chunk in chunks])]
        start = 0
        with torch.no_grad():
            for chunk, terms in zip(chunks, owners.argsort(stable=True).split(sizes), strict=True):
                chosen, start = (owners[terms] - start, targets[terms]), start + len(chunk)
                logits = self.logits(hidden[chunk])
                tempered = logits if temperature == 1 else logits / temperature
                probabilities = tempered.softmax(dim=-1)
                logprobs[terms] = tempered[chosen] - _normaliser(tempered, probabilities)[chosen[0]]
                if gradients is not None:
                    gradients[terms] = self._gradients(logits, probabilities, chosen) * (self.scale / temperature)
        if gradients is None:
            return logprobs
        return _KnownGradient.apply(hidden.index_select(0, positions), logprobs, gradients)

    @torch.no_grad()
    def measure(self, hidden: Tensor, positions: Tensor, of_logits: Callable[[Tensor], Tensor]) -> Tensor:
        """One number for each term, from the logits at its position."""
        distinct, owners = positions.unique(return_inverse=True)
        return torch.cat([of_logits(self.logits(hidden[chunk])) for chunk in self._chunks(distinct)])[owners]

    def _chunks(self, positions: Tensor) -> tuple[Tensor, ...]:
        most = max(1, chunk_logits(positions.is_cpu) // len(self.linear.weight))
        return positions.chunk(max(1, -(-len(positions) // most)))

    def _gradients(self, logits: Tensor, probabilities: Tensor, chosen: tuple[Tensor, Tensor]) -> Tensor:
        """The target's row of the weight, less the expected row. Overwrites `probabilities`.

        Where the model is sure of a target the two are nearly equal, and in 16 bits their plain difference would be
        all rounding error. So both are taken relative to an anchor's row: that target's, or elsewhere any.
        """
        (rows, targets), weight, excess = chosen, self.linear.weight, probabilities
        anchors = rows.new_zeros(len(excess)).scatter_reduce_(0, rows, targets * (excess[chosen] > 0.5), "amax")
        excess[torch.arange(len(excess), device=excess.device), anchors] -= 1
        target_rows, anchor_rows = weight[targets].float(), weight[anchors[rows]].float()
        if self.softcap:
            slope = 1 - (logits / self.softcap).square()
            excess *= slope
            target_rows *= slope[rows, targets, None]
            anchor_rows *= slope[rows, anchors[rows], None]
        return target_rows - anchor_rows - self.linear.transposed(excess.to(weight.dtype))[rows]


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, values: Tensor, gradients: Tensor) -> Tensor:
        context.save_for_backward(gradients)
        return values

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        return outer[:, None] * context.saved_tensors[0], None, None
