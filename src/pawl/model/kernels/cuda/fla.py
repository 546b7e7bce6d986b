"""The delta rule in training, through the optional package flash-linear-attention."""

from importlib.util import find_spec

import torch
import triton
from torch import Tensor

from pawl.model.kernels.cuda.launch import Card


def is_usable(card: Card) -> bool:
    """On Hopper, its backward pass refuses a Triton before 3.7.1, which miscompiles it, unless TileLang stands in."""
    if card.capability < (8, 0) or not find_spec("fla"):
        return False
    version = tuple(int(part) for part in triton.__version__.partition("+")[0].split(".")[:3] if part.isdigit())
    return card.capability[0] != 9 or version >= (3, 7, 1) or find_spec("tilelang") is not None


def suits(k: Tensor, v: Tensor) -> bool:
    """It would round float32 to TF32, and it takes no key wider than 256."""
    return v.dtype != torch.float32 and k.shape[-1] <= 256 and k.shape[-1] % 16 == v.shape[-1] % 16 == 0


def scan(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # slow to import, and only hybrid models need it

    q, k, v, log_decay, beta = inputs
    return chunk_gated_delta_rule(
        q, k, v, g=log_decay, beta=beta, scale=1.0, initial_state=state, output_final_state=True
    )
