"""Scores and their running softmax, inside a kernel."""

import triton
import triton.language as tl

from pawl.model.kernels.cuda.tiles import product
from pawl.model.kernels.operands import Scoring

LOG2_E = tl.constexpr(1.4426950408889634)


def scaling(scoring: Scoring) -> tuple[float, float | None]:
    """A kernel's `scale` and `softcap`."""
    return float(scoring.scale), float(scoring.softcap) or None


@triton.jit
def score(x: tl.tensor, scale: tl.tensor, softcap: "tl.tensor | None") -> tuple[tl.tensor, tl.tensor]:
    """The scores, and the soft cap's slope there."""
    scores = x * scale
    slope = 1.0
    if softcap is not None:
        tanh = 2 * tl.sigmoid(scores * (2 / softcap)) - 1
        scores = softcap * tanh
        slope = 1 - tanh * tanh
    return scores, slope


@triton.jit
def absorb(
    scores: tl.tensor, is_visible: tl.tensor, values: tl.tensor, top: tl.tensor, total: tl.tensor, mixed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take more keys into each query's highest score, its sum of weights, and its weighted sum of values.

    `top` is in bits, and both sums are relative to it.
    """
    bits = tl.where(is_visible, scores * LOG2_E, float("-inf"))
    new_top = tl.maximum(top, tl.max(bits, 1))
    weights = tl.exp2(bits - new_top[:, None])
    fade = tl.exp2(top - new_top)
    return new_top, total * fade + tl.sum(weights, 1), product(weights, values, mixed * fade[:, None])
