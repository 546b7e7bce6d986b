"""An activation times its partner, as in SwiGLU."""

import triton
import triton.language as tl
from torch import Tensor

from pawl.model.kernels.cuda.launch import Heads, count_tiles, heads_of, launch, padded
from pawl.model.kernels.cuda.tiles import locate

_TILE = 1024

_GELU_LINEAR = tl.constexpr(1.5957691216057308)
"""GELU's `(1 + tanh(u)) / 2` is `sigmoid(2u)`, and `2u` is this, √(8 / π), times `x + _GELU_CUBIC * x³`."""
_GELU_CUBIC = tl.constexpr(0.044715)


def gate(gates: Tensor, x: Tensor | None, activation: str, outer: Tensor | None = None) -> Tensor:
    """With `outer`, the gradients instead."""
    tokens, heads, width = gates.shape
    output = gates.new_empty(gates.shape if outer is None else (tokens, 1 if x is None else 2, heads, width))
    columns = min(_TILE, padded(width))
    rows = _TILE // columns
    launch(
        _gate,
        (count_tiles(tokens * heads, rows), count_tiles(width, columns)),
        *(output, heads_of(gates), None if x is None else heads_of(x), None if outer is None else outer.contiguous()),
        tokens * heads,
        ACTIVATION=activation,
        HEADS=heads,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
    )
    return output


@triton.jit(do_not_specialize=["rows"])
def _gate(
    output: tl.tensor,
    gates: Heads,
    x: "Heads | None",
    outer: "tl.tensor | None",
    rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    token, head = row // HEADS, row % HEADS
    is_real = (row < rows) & (column < WIDTH)
    place = row.to(tl.int64) * WIDTH + column

    active, slope = _activate(tl.load(locate(gates, token, head) + column, is_real, 0.0).to(tl.float32), ACTIVATION)
    other = 1.0
    if x is not None:
        other = tl.load(locate(x, token, head) + column, is_real, 0.0).to(tl.float32)
    if outer is None:
        tl.store(output + place, active * other, is_real)
    else:
        gradient = tl.load(outer + place, is_real, 0.0).to(tl.float32)
        if x is not None:
            place += token.to(tl.int64) * (HEADS * WIDTH)
            tl.store(output + place + HEADS * WIDTH, gradient * active, is_real)
        tl.store(output + place, gradient * other * slope, is_real)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation, and its slope."""
    if ACTIVATION == "sigmoid":
        active = tl.sigmoid(x)
        slope = active * (1 - active)
    elif ACTIVATION == "silu":
        share = tl.sigmoid(x)
        active = x * share
        slope = share + active * (1 - share)
    else:
        tl.static_assert(ACTIVATION == "gelu_pytorch_tanh")
        share = tl.sigmoid(x * (1 + x * x * _GELU_CUBIC) * _GELU_LINEAR)
        active = x * share
        slope = share + active * (1 - share) * (1 + 3 * x * x * _GELU_CUBIC) * _GELU_LINEAR
    return active, slope
