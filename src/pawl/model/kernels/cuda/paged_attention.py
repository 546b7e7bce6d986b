"""Attention that reads the paged cache where it lies. No launch depends on a context's length, so graphs stay valid."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pawl.model.kernels.cuda.launch import Card, Heads, count_tiles, heads_of, launch, padded
from pawl.model.kernels.cuda.scores import absorb, scaling, score
from pawl.model.kernels.cuda.tiles import LOWEST, load_rows, locate, pointer_to, product, store_rows
from pawl.model.kernels.operands import Scoring
from pawl.model.paged import BLOCK_TOKENS, TILE_QUERIES, PagedBatch

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_MOST_SPLITS = 16
_PROGRAMS_PER_PROCESSOR = 8
"""More than run at once, so that one long context does not end the kernel alone."""


class _Tiling(NamedTuple):
    rows: int
    """Each is one query head of one token."""
    keys: int
    warps: int
    stages: int


def _tiling(card: Card, dtype: torch.dtype, columns: int, group: int, is_decoding: bool) -> _Tiling:
    if not card.has_tensor_cores_for(dtype):
        return _Tiling(min(padded(group), 16) if is_decoding else 16, 32 if columns <= 128 else 16, 4, 1)
    if is_decoding:
        return _Tiling(16, 64 if columns <= 128 else 32, 4, 3)
    return _Tiling(64, 32, card.warps_for_64_rows(columns), 3)


def attend(card: Card, q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, layer: int, scoring: Scoring) -> Tensor:
    (tokens, heads, width), key_heads = q.shape, k.shape[1]
    group, columns = heads // key_heads, padded(width, 16)
    shape = {"KEY_HEADS": key_heads, "WIDTH": width, "COLUMNS": columns}
    rows = max(1, 1024 // columns)
    grid = (count_tiles(tokens * key_heads, rows),)
    launch(_store, grid, batch.writes, heads_of(k), heads_of(v), tokens, layer, **shape, ROWS=rows)

    tiling = _tiling(card, q.dtype, columns, group, batch.longest == 1)
    parts = count_tiles(min(batch.longest, TILE_QUERIES) * group, tiling.rows)
    programs = len(batch.tiles) * parts * key_heads
    splits = max(1, min(_MOST_SPLITS, _PROGRAMS_PER_PROCESSOR * card.processors // programs))
    output, split_rows = q.new_empty(q.shape), tokens * heads * splits if splits > 1 else 1
    partials, normalisers = (q.new_empty(split_rows, size, dtype=torch.float32) for size in (width, 1))
    launch(
        _attend,
        (len(batch.tiles) * parts, key_heads, splits),
        *(output, partials, normalisers, heads_of(q), batch.tiles, parts, layer),
        *(*scaling(scoring), scoring.window),
        **shape,
        GROUP=group,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if splits > 1:
        rows = max(1, 256 // columns)
        sizes = {"WIDTH": width, "COLUMNS": columns, "ROWS": rows, "SPLITS": _MOST_SPLITS}
        grid = (count_tiles(tokens * heads, rows),)
        launch(_merge, grid, output, partials, normalisers, tokens * heads, splits, **sizes)
    return output


# Where `writes` and `tiles` start within the batch's data follows its token count.
@triton.jit(do_not_specialize=["writes", "tokens", "layer"])
def _store(
    writes: tl.tensor,
    k: Heads,
    v: Heads,
    tokens: tl.tensor,
    layer: tl.tensor,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, head = row // KEY_HEADS, row % KEY_HEADS
    address = tl.load(writes + 2 * token, token < tokens, 0)
    offset = tl.load(writes + 2 * token + 1, token < tokens, 0)
    is_new = address != 0
    slots = pointer_to(address, k.start.dtype.element_ty) + ((2 * layer * KEY_HEADS + head) * _BLOCK + offset) * WIDTH
    store_rows(slots, load_rows(locate(k, token, head), is_new, WIDTH, COLUMNS), is_new, WIDTH)
    slots += KEY_HEADS * _BLOCK * WIDTH
    store_rows(slots, load_rows(locate(v, token, head), is_new, WIDTH, COLUMNS), is_new, WIDTH)


@triton.jit(do_not_specialize=["tiles", "parts", "layer", "window"])
def _attend(
    output: tl.tensor,
    partials: tl.tensor,
    normalisers: tl.tensor,
    q: Heads,
    tiles: tl.tensor,
    parts: tl.tensor,
    layer: tl.tensor,
    scale: tl.tensor,
    softcap: "tl.tensor | None",
    window: tl.tensor,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One part of a tile's queries, with all the heads that share a key head, over one split of the table."""
    tile = tiles + tl.program_id(0) // parts * 5
    first_row = tl.program_id(0) % parts * ROWS
    key_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    count = tl.load(tile + 1).to(tl.int32)
    if first_row >= count * GROUP:
        return
    start = tl.load(tile + 2).to(tl.int32)
    table = tl.load(tile + 3).to(tl.pointer_type(tl.int64))
    entries = tl.load(tile + 4).to(tl.int32)

    row = first_row + tl.arange(0, ROWS)
    is_real = row < count * GROUP
    token, head = tl.load(tile) + row // GROUP, key_head * GROUP + row % GROUP
    here = (start + row // GROUP)[:, None]
    queries = load_rows(locate(q, token, head), is_real, WIDTH, COLUMNS)

    # No entry holds more than a block, which bounds the entries in sight from both ends without a search.
    reach = tl.where(window > 0, window, start + count)
    oldest = tl.maximum(start + first_row // GROUP - reach + 1, 0)
    newest = start + tl.minimum((first_row + ROWS - 1) // GROUP, count - 1)
    begin = oldest // _BLOCK
    end = entries - tl.maximum(tl.load(table + 3 * entries - 2).to(tl.int32) - newest, 0) // _BLOCK
    STEP: tl.constexpr = KEYS // _BLOCK
    share = tl.cdiv(end - begin, splits * STEP) * STEP
    begin += split * share
    end = tl.minimum(end, begin + share)

    offset = tl.arange(0, KEYS) % _BLOCK
    within = ((2 * layer * KEY_HEADS + key_head) * _BLOCK + offset) * WIDTH
    top = tl.full([ROWS], LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(begin, end, STEP):
        entry = first + tl.arange(0, KEYS) // _BLOCK
        slots = pointer_to(tl.load(table + 3 * entry, entry < end, 0), queries.dtype) + within
        position = tl.load(table + 3 * entry + 1, entry < end, 0).to(tl.int32) + offset
        # The table may count tokens that a later pass will write. Until then they can be NaN, which no weight hides.
        is_held = (offset < tl.load(table + 3 * entry + 2, entry < end, 0)) & (position <= newest)
        keys = load_rows(slots, is_held, WIDTH, COLUMNS)
        values = load_rows(slots + KEY_HEADS * _BLOCK * WIDTH, is_held, WIDTH, COLUMNS)
        scores, _ = score(product(queries, tl.trans(keys), None), scale, softcap)
        is_visible = is_held[None, :] & (position[None, :] <= here) & (here - position[None, :] < reach)
        top, total, mixed = absorb(scores, is_visible, values, top, total, mixed)

    total = tl.maximum(total, 1.0)  # it is less only in a split that saw nothing
    mixed /= total[:, None]
    place = token * (KEY_HEADS * GROUP) + head
    if splits == 1:
        store_rows(output + place * WIDTH, mixed, is_real, WIDTH)
    else:
        store_rows(partials + (place * splits + split) * WIDTH, mixed, is_real, WIDTH)
        tl.store(normalisers + place * splits + split, top + tl.log2(total), is_real)


@triton.jit(do_not_specialize=["rows", "splits"])
def _merge(
    output: tl.tensor,
    partials: tl.tensor,
    normalisers: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    split = tl.arange(0, SPLITS)[None, :]
    column = tl.arange(0, COLUMNS)[None, None, :]
    place = row[:, None] * splits + split
    is_real = (row[:, None] < rows) & (split < splits)
    bits = tl.load(normalisers + place, is_real, LOWEST)
    weights = tl.exp2(bits - tl.max(bits, 1)[:, None])
    weights /= tl.sum(weights, 1)[:, None]
    mixed = tl.load(partials + place[:, :, None] * WIDTH + column, is_real[:, :, None] & (column < WIDTH), 0.0)
    store_rows(output + row * WIDTH, tl.sum(weights[:, :, None] * mixed, 1), row < rows, WIDTH)
