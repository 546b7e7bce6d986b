"""What kernels take besides activations."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

COMPILED_ACTIVATIONS = ("silu", "gelu_pytorch_tanh", "sigmoid")
"""By their names in `transformers`. Any other takes the plain kernel."""

Pass = Callable[[], Tensor]


class Update(NamedTuple):
    """LoRA's part of a product: `low @ up.T`. The rank is a multiple of 16."""

    low: Tensor
    """[tokens, rank]"""
    up: Tensor
    """[outputs, rank]"""


class Norm(NamedTuple):
    """`x / sqrt(mean(x²) + epsilon) * (offset + weight)`, over the last axis."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0
    bias: Tensor | None = None
    """With one, this is LayerNorm: the mean is taken off first, and the bias is added last."""


class Rotation(NamedTuple):
    """Both are [tokens, half]. Features `i` and `half + i` of a head turn together; those past `2 * half` stay."""

    cos: Tensor
    sin: Tensor


class Scoring(NamedTuple):
    """A score is `softcap * tanh(scale * x / softcap)`, or with no cap `scale * x`."""

    scale: float
    softcap: float = 0.0
    window: int = 0
    """In attention, a query sees only keys that are fewer positions back than this. 0 is no limit."""


class Gates(NamedTuple):
    """The delta rule's gates, before their activations."""

    decay: Tensor
    """[tokens, value heads] The state is multiplied by `exp(-exp(log_rate) * softplus(decay + bias))`."""
    beta: Tensor
    """[tokens, value heads] Its sigmoid is how much of a token is written to the state."""
    log_rate: Tensor
    """[value heads]"""
    bias: Tensor
    """[value heads]"""
