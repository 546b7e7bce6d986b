"""The kernels that read the paged cache where it lies: attention, and linear attention's states.

No launch depends on a context's length, so graphs stay valid.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pawl.model.kernels.cuda.tiles import (
    LOWEST,
    Card,
    Heads,
    absorb,
    count_tiles,
    heads_of,
    launch,
    load_rows,
    locate,
    padded,
    pointer_to,
    product,
    scaling,
    score,
    store_rows,
)
from pawl.model.kernels.operands import BLOCK_TOKENS, TILE_QUERIES, Gates, PagedBatch, Scoring

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_MOST_SPLITS = 16
_PROGRAMS_PER_PROCESSOR = 8
"""More than run at once, so that one long context does not end the kernel alone."""


class _PagedTiling(NamedTuple):
    rows: int
    """Each is one query head of one token."""
    keys: int
    warps: int
    stages: int


def _tiling(card: Card, dtype: torch.dtype, columns: int, group: int, is_decoding: bool) -> _PagedTiling:
    if not card.has_tensor_cores_for(dtype):
        return _PagedTiling(min(padded(group), 16) if is_decoding else 16, 32 if columns <= 128 else 16, 4, 1)
    if is_decoding:
        return _PagedTiling(16, 64 if columns <= 128 else 32, 4, 3)
    return _PagedTiling(64, 32, card.warps_for_64_rows(columns), 3)


def attend_paged(
    card: Card, q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, layer: int, scoring: Scoring
) -> Tensor:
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


def convolve_paged(x: Tensor, weight: Tensor, batch: PagedBatch, layer: int) -> Tensor:
    output, (taps, channels) = x.new_empty(x.shape), weight.shape
    tokens, columns = (1, 512) if batch.longest == 1 else (32, 64)
    launch(
        _convolve,
        (count_tiles(channels, columns), len(batch.runs)),
        *(output, x, x.stride(0), weight.contiguous(), batch.runs, layer * batch.storage.shape.state_width),
        CHANNELS=channels,
        TAPS=taps,
        KEPT=padded(taps - 1),
        TOKENS=tokens,
        COLUMNS=columns,
    )
    return output


def delta_rule_paged(q: Tensor, k: Tensor, v: Tensor, gates: Gates, batch: PagedBatch, layer: int) -> Tensor:
    """The state's columns do not mix. So each program is one warp with a few of them, which sums with no barrier, and
    even a single chunk spreads over the whole card."""
    output, (_, heads, value_width), key_width = v.new_empty(v.shape), v.shape, k.shape[2]
    rows, columns = padded(key_width), min(16, padded(value_width))
    together = min(padded(heads), max(1, 2048 // (rows * columns)))
    offset = (layer + 1) * batch.storage.shape.state_width - heads * key_width * value_width
    launch(
        _delta_rule,
        (count_tiles(value_width, columns), count_tiles(heads, together), len(batch.runs)),
        *(output, *map(heads_of, (q, k, v, gates.decay, gates.beta)), gates.log_rate, gates.bias, batch.runs, offset),
        HEADS=heads,
        GROUP=heads // k.shape[1],
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        TOGETHER=together,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=1,
    )
    return output


@triton.jit(do_not_specialize=["runs"])
def _convolve(
    output: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    runs: tl.tensor,
    offset: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    run = runs + tl.program_id(1) * 4
    count = tl.load(run + 1).to(tl.int32)
    if count == 0:
        return
    first, source = tl.load(run), tl.load(run + 2)
    channel = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_real = channel < CHANNELS
    has_history = tl.full([1, 1], source, tl.int64) != 0  # Triton 3.9's interpreter takes no scalar in a mask
    inputs = x + first * stride + channel
    history = pointer_to(source, tl.float32) + offset + (TAPS - 1) * CHANNELS + channel

    for done in range(0, count, TOKENS):
        step = (done + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        is_due = is_real & (step < count)
        total = tl.zeros([TOKENS, COLUMNS], tl.float32)
        for tap in tl.static_range(TAPS):
            seen = _input_at(step + tap - (TAPS - 1), is_due, inputs, stride, history, has_history, CHANNELS)
            total += seen * tl.load(weight + tap * CHANNELS + channel, is_real, 0.0).to(tl.float32)
        tl.store(output + (first + step) * CHANNELS + channel, total * tl.sigmoid(total), is_due)

    row = tl.arange(0, KEPT).to(tl.int64)[:, None]
    is_kept = is_real & (row < TAPS - 1)
    kept = _input_at(count + row - (TAPS - 1), is_kept, inputs, stride, history, has_history, CHANNELS)
    tl.debug_barrier()  # the target may be the source, which other threads are reading
    tl.store(pointer_to(tl.load(run + 3), tl.float32) + offset + row * CHANNELS + channel, kept, is_kept)


@triton.jit
def _input_at(
    step: tl.tensor,
    is_wanted: tl.tensor,
    inputs: tl.tensor,
    stride: tl.tensor,
    history: tl.tensor,
    has_history: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Steps count from the chunk's first token. Those before it are in the state, which ends at `history`."""
    new = tl.load(inputs + step * stride, is_wanted & (step >= 0), 0.0)
    return new.to(tl.float32) + tl.load(history + step * CHANNELS, is_wanted & (step < 0) & has_history, 0.0)


@triton.jit(do_not_specialize=["runs"])
def _delta_rule(
    output: tl.tensor,
    q: Heads,
    k: Heads,
    v: Heads,
    decay: Heads,
    beta: Heads,
    log_rates: tl.tensor,
    biases: tl.tensor,
    runs: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TOGETHER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The state stays in registers, as [heads, key, value]."""
    run = runs + tl.program_id(2) * 4
    count = tl.load(run + 1).to(tl.int32)
    if count == 0:
        return
    first, source = tl.load(run), tl.load(run + 2)
    head = (tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER))[:, None, None]
    row = tl.arange(0, ROWS)[None, :, None]
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    is_head = head < HEADS
    is_row, is_column = is_head & (row < KEY_WIDTH), is_head & (column < VALUE_WIDTH)
    place = offset + (head * KEY_WIDTH + row) * VALUE_WIDTH + column
    has_state = tl.full([1, 1, 1], source, tl.int64) != 0
    state = tl.load(pointer_to(source, tl.float32) + place, is_row & is_column & has_state, 0.0)
    rate = tl.exp(tl.load(log_rates + head, is_head, 0.0).to(tl.float32))
    bias = tl.load(biases + head, is_head, 0.0).to(tl.float32)

    inputs = q, k, v, decay, beta
    coming = _read_token(inputs, first, head, row, column, is_head, GROUP, KEY_WIDTH, VALUE_WIDTH)
    for step in range(count):
        token = first + step
        query, key, value = coming[0].to(tl.float32), coming[1].to(tl.float32), coming[2].to(tl.float32)
        pace, share = coming[3].to(tl.float32) + bias, tl.sigmoid(coming[4].to(tl.float32))
        # The next token is on its way while this one is worked on.
        following = first + tl.minimum(step + 1, count - 1)
        coming = _read_token(inputs, following, head, row, column, is_head, GROUP, KEY_WIDTH, VALUE_WIDTH)
        state *= tl.exp(-rate * (tl.maximum(pace, 0.0) + tl.log(1 + tl.exp(-tl.abs(pace)))))
        state += key * (share * (value - tl.sum(key * state, 1)[:, None, :]))
        read = tl.sum(query * state, 1)[:, None, :]
        tl.store(output + (token * HEADS + head) * VALUE_WIDTH + column, read, is_column)

    tl.debug_barrier()  # the target may be the source, and several threads may read one number of it
    tl.store(pointer_to(tl.load(run + 3), tl.float32) + place, state, is_row & is_column)


@triton.jit
def _read_token(
    inputs: "tuple[Heads, ...]",
    token: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    is_head: tl.tensor,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    q, k, v, decay, beta = inputs
    return (
        tl.load(locate(q, token, head // GROUP) + row, is_head & (row < KEY_WIDTH), 0.0),
        tl.load(locate(k, token, head // GROUP) + row, is_head & (row < KEY_WIDTH), 0.0),
        tl.load(locate(v, token, head) + column, is_head & (column < VALUE_WIDTH), 0.0),
        tl.load(locate(decay, token, head), is_head, 0.0),
        tl.load(locate(beta, token, head), is_head, 0.0),
    )
