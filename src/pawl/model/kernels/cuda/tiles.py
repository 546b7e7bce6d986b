"""What the Triton kernels share: sizing and starting a launch, and inside a kernel its tiles and scores.

Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16. So each kernel lists those that
follow the batch under `do_not_specialize`. An argument of None removes the code that would use it.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pawl.model.kernels.operands import Scoring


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


LOWEST = tl.constexpr(-1e30)
"""Where a running maximum starts. Unlike minus infinity, it can be taken from itself."""


@triton.jit
def locate(view: Heads, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return view.start + tl.cast(token, tl.int64) * view.token_stride + tl.cast(head, tl.int64) * view.head_stride


@triton.jit
def load_rows(rows: tl.tensor, is_real: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """[rows, COLUMNS], from a pointer to each row, padded with zeros."""
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(rows[:, None] + column, is_real[:, None] & (column < WIDTH), 0.0)


@triton.jit
def store_rows(rows: tl.tensor, tile: tl.tensor, is_real: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows[:, None] + column, tile, is_real[:, None] & (column < WIDTH))


@triton.jit
def pointer_to(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Blocks and states start on 16 bytes. Unless it is told so, the compiler moves one number at a time."""
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: "tl.tensor | None") -> tl.tensor:
    """`total + a @ b`, with `a` rounded to the dtype of `b`."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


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
