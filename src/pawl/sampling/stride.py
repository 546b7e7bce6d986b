"""A stride: several tokens for a fixed batch, with fixed shapes, and no word from the device in between.

That is what a CUDA graph needs. It also spares any device from planning the pass and gathering its keys each token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pawl.model.layout import StrideLayout
from pawl.model.policy import Policy
from pawl.sampling.draw import Draw
from pawl.sampling.sequence import Sequence

_WORTH_A_GRAPH = 4
"""Recording a pass takes as long as running a few."""


@dataclass(frozen=True)
class Pace:
    steps: int
    """In a stride, at most."""
    look_every: int
    """Steps between looks at which sequences have ended."""
    patience: int
    """Steps for which a stride keeps others waiting."""
    slack: float
    """The share of a stride's rows that may be wasted: on sequences that have ended, or that are copies of another."""

    @classmethod
    def on(cls, device: torch.device) -> "Pace":
        """A CPU pays for every row. A GPU pays for every wait and every new graph."""
        return cls(16, 1, 1, 0.1) if device.type == "cpu" else cls(64, 8, 32, 1.0)


class Stride:
    def __init__(self, policy: Policy, sequences: list[Sequence], layout: StrideLayout, pace: Pace) -> None:
        self.sequences, self.layout, self.steps_taken = sequences, layout, 0
        self._policy, self._pace = policy, pace
        self._draw = Draw(sequences, layout.steps, policy.device)
        self._replay: Callable[[], Tensor] | None = None

    @property
    def is_spent(self) -> bool:
        ended = sum(sequence.is_over for sequence in self.sequences)
        return self.steps_taken == self.layout.steps or ended >= self._pace.slack * len(self.sequences)

    def advance(self, decode: Callable[[list[int]], str]) -> None:
        """Up to the next look."""
        for _ in range(min(self._pace.look_every, self.layout.steps - self.steps_taken)):
            if self.steps_taken == 1 and self.layout.steps > _WORTH_A_GRAPH and self._policy.graphs.is_on:
                self._replay = self._policy.graphs.replaying(partial(_logits, self._policy, self.layout))
            self.layout.tokens.copy_(self._draw(self._replay() if self._replay else _logits(self._policy, self.layout)))
            self.layout.step += 1
            self.steps_taken += 1
        self._draw.deliver(decode)


def _logits(policy: Policy, layout: StrideLayout) -> Tensor:
    layout.begin()
    return policy.head.logits(policy.run(layout))
