"""The kernels that need no context: norm with rotary, SwiGLU, the head's softmax, and 8-bit products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pawl.model.kernels.cuda.tiles import (
    LOWEST,
    Card,
    Heads,
    count_tiles,
    heads_of,
    launch,
    load_rows,
    locate,
    padded,
    product,
    scaling,
    score,
    store_rows,
)
from pawl.model.kernels.operands import Norm, Rotation, Scoring

_NORM_TILE = 1024


def normalise(x: Tensor, norm: Norm | None, rotation: Rotation | None, outer: Tensor | None = None) -> Tensor:
    """With `outer`, the gradient of `x` instead."""
    (tokens, heads, width), output = x.shape, x.new_empty(x.shape)
    columns = padded(width)
    rows = max(1, _NORM_TILE // columns)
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


_GATE_TILE = 1024

_GELU_LINEAR = tl.constexpr(1.5957691216057308)
"""GELU's `(1 + tanh(u)) / 2` is `sigmoid(2u)`, and `2u` is this, √(8 / π), times `x + _GELU_CUBIC * x³`."""
_GELU_CUBIC = tl.constexpr(0.044715)


def gate(gates: Tensor, x: Tensor | None, activation: str, outer: Tensor | None = None) -> Tensor:
    """With `outer`, the gradients instead."""
    tokens, heads, width = gates.shape
    output = gates.new_empty(gates.shape if outer is None else (tokens, 1 if x is None else 2, heads, width))
    columns = min(_GATE_TILE, padded(width))
    rows = _GATE_TILE // columns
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


_LANES = 4096


def softmax_(logits: Tensor, scoring: Scoring, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    rows, vocabulary = logits.shape
    normalisers, tops = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    results = normalisers, tops, logits.new_empty(rows, dtype=torch.long)
    settings = logits.stride(0), vocabulary, *scaling(scoring), 1 / temperature
    launch(_softmax, (rows,), logits, *results, *settings, LANES=min(_LANES, padded(vocabulary)), num_warps=16)
    return results


@triton.jit
def _softmax(
    logits: tl.tensor,
    normalisers: tl.tensor,
    tops: tl.tensor,
    likeliest: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    scale: tl.tensor,
    softcap: "tl.tensor | None",
    coldness: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """The likeliest token is kept out of the sum. Where its `p` rounds to 1, the others' sum still gives `p - 1`."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    lane = tl.arange(0, LANES)

    # Each lane has its own best token, and the weight of its others relative to that one.
    best = tl.full([LANES], LOWEST, tl.float32)
    best_token = lane
    rest = tl.zeros([LANES], tl.float32)
    for first in range(0, vocabulary, LANES):
        token = first + lane
        scores, slope = score(tl.load(logits + token, token < vocabulary, 0.0).to(tl.float32), scale, softcap)
        scores = tl.where(token < vocabulary, scores, float("-inf"))
        ratio = tl.exp(-tl.abs(scores - best) * coldness)
        is_better = scores > best
        rest = tl.where(is_better, (rest + 1) * ratio, rest + ratio)
        best = tl.where(is_better, scores, best)
        best_token = tl.where(is_better, token, best_token)

    top = tl.max(best, 0)
    winner = tl.min(tl.where(best == top, best_token, vocabulary), 0)
    others = tl.sum(tl.exp((best - top) * coldness) * tl.where(best_token == winner, rest, rest + 1), 0)
    tl.store(normalisers + row, top * coldness + tl.log(1 + others))
    tl.store(tops + row, top)
    tl.store(likeliest + row, winner)

    highest = 1 / (1 + others)
    for first in range(0, vocabulary, LANES):
        token = first + lane
        scores, slope = score(tl.load(logits + token, token < vocabulary, 0.0).to(tl.float32), scale, softcap)
        excess = tl.where(token == winner, -others, tl.exp((scores - top) * coldness)) * highest
        tl.store(logits + token, excess * slope, token < vocabulary)


_OUTPUTS = 64
_SUMS = 1024


def most_int8_rows(card: Card, dtype: torch.dtype) -> int:
    """Past this, arithmetic costs more than the weight's bytes, and cuBLAS is worth a dequantised copy."""
    return 128 if card.has_tensor_cores_for(dtype) else 16


def linear_int8(card: Card, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """A weight has too few outputs to fill a card, so its inputs are split between programs as well."""
    rows, (outputs, inputs) = len(x), weight.shape
    is_fast = card.has_tensor_cores_for(x.dtype)
    tile_rows, step = (16 if rows <= 16 else 64, 128) if is_fast else (padded(rows, 4), 32)
    tiles = count_tiles(outputs, _OUTPUTS)
    # Each split writes float32 sums, which must stay small beside its share of the weight.
    splits = max(1, min(2 * card.processors // tiles, inputs // (16 * tile_rows)))
    output = x.new_empty(rows, outputs)
    sums = output if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    launch(
        _multiply,
        (count_tiles(rows, tile_rows), tiles, splits),
        *(sums, x.contiguous(), weight.contiguous(), scales.contiguous(), rows, outputs, inputs),
        ROWS=tile_rows,
        OUTPUTS=_OUTPUTS,
        STEP=step,
        num_stages=3 if is_fast else 1,
    )
    if splits > 1:
        launch(_add_splits, (count_tiles(output.numel(), _SUMS),), output, sums, output.numel(), splits, TILE=_SUMS)
    return output


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    sums: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The weight is the left operand, which is the one that tensor cores take from registers."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[None, :]
    line = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    output = line[:, None]
    split = tl.program_id(2)
    share = tl.cdiv(inputs, STEP * tl.num_programs(2)) * STEP
    scale = tl.load(scales + line, line < outputs, 0.0)[:, None]
    weight += output.to(tl.int64) * inputs

    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for first in range(split * share, tl.minimum(inputs, (split + 1) * share), STEP):
        column = first + tl.arange(0, STEP)
        narrow = tl.load(weight + column[None, :], (output < outputs) & (column[None, :] < inputs), 0)
        features = tl.load(x + row * inputs + column[:, None], (row < rows) & (column[:, None] < inputs), 0.0)
        # Scaling the sum would be cheaper, but training multiplies by weights that were rounded after scaling.
        total = product(narrow.to(tl.float32) * scale, features, total)
    tl.store(sums + (split * rows + row) * outputs + output, total, (row < rows) & (output < outputs))


@triton.jit(do_not_specialize=["splits"])
def _add_splits(output: tl.tensor, sums: tl.tensor, size: tl.tensor, splits: tl.tensor, TILE: tl.constexpr) -> None:
    place = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for split in range(splits):
        total += tl.load(sums + split * size + place, place < size, 0.0)
    tl.store(output + place, total, place < size)
