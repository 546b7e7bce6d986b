"""A few rows times an 8-bit weight, which is widened in registers, so that one byte is read for each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pawl.model.kernels.cuda.launch import Card, count_tiles, launch, padded
from pawl.model.kernels.cuda.tiles import product

_OUTPUTS = 64
_SUMS = 1024


def most_rows(card: Card, dtype: torch.dtype) -> int:
    """Past this, arithmetic costs more than the weight's bytes, and cuBLAS is worth a dequantised copy."""
    return 128 if card.has_tensor_cores_for(dtype) else 16


def linear(card: Card, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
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
