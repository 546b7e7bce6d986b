"""Reading, writing and multiplying tiles, inside a kernel."""

import triton
import triton.language as tl

from pawl.model.kernels.cuda.launch import Heads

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
