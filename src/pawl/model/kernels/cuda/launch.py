"""Starting a Triton kernel, and what its launch is sized by.

Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16. So each kernel lists those that
follow the batch under `do_not_specialize`. An argument of None removes the code that would use it.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Card(NamedTuple):
    capability: tuple[int, int]
    processors: int

    def has_tensor_cores_for(self, dtype: torch.dtype) -> bool:
        """Triton does not use a T4's, and in float32 they would round to TF32."""
        return self.capability >= (8, 0) and dtype.itemsize == 2

    def warps_for_64_rows(self, columns: int) -> int:
        """Wide heads need the registers of eight, except on Hopper, which multiplies from shared memory."""
        return 4 if columns <= 128 or self.capability[0] == 9 else 8


class Heads(NamedTuple):
    """A view of [tokens, heads, width]. Inside a kernel, `start` is a pointer."""

    start: Any
    token_stride: Any
    head_stride: Any


def heads_of(x: Tensor) -> Heads:
    return Heads(x, x.stride(0), x.stride(1))


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: object) -> None:
    """On the device of the first argument. Triton would use the thread's current one, wherever the tensors are."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **settings)


def count_tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def padded(size: int, least: int = 1) -> int:
    """Each side of a tile is a power of two, and one that a product sums over is at least 16."""
    return max(least, 1 << (size - 1).bit_length())


@cache
def mend_interpreter() -> None:
    """Triton 3.6's interpreter takes a loop's bounds with `int(array)`, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def mended(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_tensor = mended
