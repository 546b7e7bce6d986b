"""From hidden states to log-probabilities, without ever holding all the logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pawl.model.frozen import FrozenLinear

CHUNK_LOGITS = 2**23
"""The most logits that exist at once: 32 MB in float32."""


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
        distinct, owners = positions.unique(return_inverse=True)
        logprobs = torch.empty(len(targets), device=hidden.device)
        is_trained = hidden.requires_grad and torch.is_grad_enabled()
        gradients = torch.empty(len(targets), hidden.shape[1], device=hidden.device) if is_trained else None
        rows = max(1, CHUNK_LOGITS // len(self.linear.weight))
        with torch.no_grad():
            for start in range(0, len(distinct), rows):
                terms = ((owners >= start) & (owners < start + rows)).nonzero()[:, 0]
                chosen = owners[terms] - start, targets[terms]
                logits = self.logits(hidden[distinct[start : start + rows]])
                distribution = (logits if temperature == 1 else logits / temperature).log_softmax(dim=-1)
                logprobs[terms] = distribution[chosen]
                if gradients is not None:
                    gradients[terms] = self._gradients(logits, distribution, chosen) * (self.scale / temperature)
        if gradients is None:
            return logprobs
        return _KnownGradient.apply(hidden.index_select(0, positions), logprobs, gradients)

    @torch.no_grad()
    def measure(self, hidden: Tensor, positions: Tensor, of_logits: Callable[[Tensor], Tensor]) -> Tensor:
        """One number for each term, from the logits at its position."""
        distinct, owners = positions.unique(return_inverse=True)
        chunks = distinct.split(max(1, CHUNK_LOGITS // len(self.linear.weight)))
        return torch.cat([of_logits(self.logits(hidden[chunk])) for chunk in chunks])[owners]

    def _gradients(self, logits: Tensor, distribution: Tensor, chosen: tuple[Tensor, Tensor]) -> Tensor:
        """The target's row of the weight, less the expected row. Overwrites `distribution`.

        Both are taken relative to the likeliest token's row. Where the model is sure of itself the two are nearly
        equal, and in 16 bits their plain difference would be all rounding error.
        """
        (rows, targets), weight = chosen, self.linear.weight
        likeliest = distribution.argmax(dim=-1)
        excess = distribution.exp_()
        excess[torch.arange(len(excess), device=excess.device), likeliest] -= 1
        target_rows, likeliest_rows = weight[targets].float(), weight[likeliest[rows]].float()
        if self.softcap:
            slope = 1 - (logits / self.softcap).square()
            excess *= slope
            target_rows *= slope[rows, targets, None]
            likeliest_rows *= slope[rows, likeliest[rows], None]
        return target_rows - likeliest_rows - self.linear.transposed(excess.to(weight.dtype))[rows]


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, values: Tensor, gradients: Tensor) -> Tensor:
        context.save_for_backward(gradients)
        return values

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        return outer[:, None] * context.saved_tensors[0], None, None
