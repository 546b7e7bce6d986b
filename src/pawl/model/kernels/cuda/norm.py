"""RMSNorm or LayerNorm, and the rotary embedding, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from pawl.model.kernels.cuda.launch import Heads, count_tiles, heads_of, launch, padded
from pawl.model.kernels.cuda.tiles import load_rows, locate, store_rows
from pawl.model.kernels.operands import Norm, Rotation

_TILE = 1024


def normalise(x: Tensor, norm: Norm | None, rotation: Rotation | None, outer: Tensor | None = None) -> Tensor:
    """With `outer`, the gradient of `x` instead."""
    (tokens, heads, width), output = x.shape, x.new_empty(x.shape)
    columns = padded(width)
    rows = max(1, _TILE // columns)
    weight, bias = (norm.weight, norm.bias) if norm else (None, None)
    settings = (float(norm.epsilon), float(norm.offset)) if norm else (None, None)
    cos, sin = (rotation.cos.contiguous(), rotation.sin.contiguous()) if rotation else (None, None)
    launch(
        _norm,
        (count_tiles(tokens * heads, rows),),
        *(output, heads_of(x), None if outer is None else outer.contiguous(), weight, bias, *settings, cos, sin),
        tokens * heads,
        HEADS=heads,
        WIDTH=width,
        HALF=0 if cos is None else cos.shape[1],
        ROWS=rows,
        COLUMNS=columns,
        num_warps=min(16, max(4, columns // 512)),
    )
    return output


@triton.jit(do_not_specialize=["rows"])
def _norm(
    output: tl.tensor,
    x: Heads,
    outer: "tl.tensor | None",
    weight: "tl.tensor | None",
    bias: "tl.tensor | None",
    epsilon: "tl.tensor | None",
    offset: "tl.tensor | None",
    cos: "tl.tensor | None",
    sin: "tl.tensor | None",
    rows: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    is_real = row < rows
    is_inside = column < WIDTH
    inputs = locate(x, row // HEADS, row % HEADS)
    place = row.to(tl.int64) * WIDTH

    if weight is not None:
        unit = load_rows(inputs, is_real, WIDTH, COLUMNS).to(tl.float32)
        mean = 0.0
        if bias is not None:
            mean = tl.sum(unit, 1)[:, None] / WIDTH
            unit = tl.where(is_inside, unit - mean, 0.0)
        shrink = tl.rsqrt(tl.sum(unit * unit, 1)[:, None] / WIDTH + epsilon)
        unit *= shrink
        gain = tl.load(weight + column, is_inside, 0.0).to(tl.float32) + offset
    if cos is not None:
        angle = (row // HEADS).to(tl.int64)[:, None] * HALF + column % HALF
        is_turned = is_real[:, None] & (column < 2 * HALF)
        along = tl.load(cos + angle, is_turned, 1.0).to(tl.float32)
        across = tl.load(sin + angle, is_turned, 0.0).to(tl.float32) * tl.where(column < HALF, -1.0, 1.0)

    if outer is None:
        if weight is None:
            result = load_rows(inputs, is_real, WIDTH, COLUMNS).to(tl.float32)
        else:
            result = unit * gain
            if bias is not None:
                result += tl.load(bias + column, is_inside, 0.0).to(tl.float32)
        if cos is not None:
            partner = _partners(inputs[:, None], column, is_turned, HALF)
            if weight is not None:
                partner = (partner - mean) * shrink * (_partners(weight, column, column < 2 * HALF, HALF) + offset)
                if bias is not None:
                    partner += _partners(bias, column, column < 2 * HALF, HALF)
            result = result * along + partner * across
    else:
        result = load_rows(outer + place, is_real, WIDTH, COLUMNS).to(tl.float32)
        if cos is not None:
            result = result * along - _partners(outer + place[:, None], column, is_turned, HALF) * across
        if weight is not None:
            result *= gain
            result -= unit * (tl.sum(result * unit, 1)[:, None] / WIDTH)
            if bias is not None:
                result -= tl.sum(result, 1)[:, None] / WIDTH
            result *= shrink
    store_rows(output + place, result, is_real, WIDTH)


@triton.jit
def _partners(rows: tl.tensor, column: tl.tensor, is_turned: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """The feature that each turns with. Reading it again, from the cache, saves passing it between threads."""
    later = tl.load(rows + column + HALF, is_turned & (column < HALF), 0.0)
    earlier = tl.load(rows + column - HALF, is_turned & (column >= HALF), 0.0)
    return later.to(tl.float32) + earlier.to(tl.float32)
