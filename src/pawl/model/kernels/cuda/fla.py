"""The delta rule in training, through the optional package flash-linear-attention."""

from functools import lru_cache
from importlib.util import find_spec

import torch
import triton
from torch import Tensor

from pawl.model.kernels.cuda.launch import Card


def is_usable(card: Card) -> bool:
    """A Triton before 3.7.1 miscompiles it for Hopper and Blackwell."""
    if card.capability < (8, 0) or not find_spec("fla"):
        return False
    version = tuple(int(part) for part in triton.__version__.partition("+")[0].split(".")[:3] if part.isdigit())
    return card.capability < (9, 0) or version >= (3, 7, 1)


def suits(k: Tensor, v: Tensor) -> bool:
    """It would round float32 to TF32. It takes no key wider than 256, and goes out of bounds on narrow heads."""
    return v.dtype != torch.float32 and k.shape[-1] <= 256 and k.shape[-1] % 64 == v.shape[-1] % 32 == 0


def scan(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """The rows go end to end. As a batch, they would have it compile and tune again for each number of them."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # slow to import, and only hybrid models need it

    rows, length = inputs[0].shape[:2]
    q, k, v, log_decay, beta = (tensor.flatten(0, 1)[None] for tensor in inputs)
    bounds = _bounds(rows, length, state.device)
    output, state = chunk_gated_delta_rule(
        q, k, v, g=log_decay, beta=beta, scale=1.0, initial_state=state, output_final_state=True, cu_seqlens=bounds
    )
    return output[0].unflatten(0, (rows, length)), state


@lru_cache(64)
def _bounds(rows: int, length: int, device: torch.device) -> Tensor:
    """It waits for the device to read these, unless it was given the very same tensor lately."""
    return torch.arange(rows + 1, device=device) * length
