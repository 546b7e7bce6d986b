"""Linear attention while sampling. A program takes a slice of one chunk's state from its source to its target."""

import triton
import triton.language as tl
from torch import Tensor

from pawl.model.kernels.cuda.launch import Heads, count_tiles, heads_of, launch, padded
from pawl.model.kernels.cuda.tiles import locate, pointer_to
from pawl.model.kernels.operands import Gates
from pawl.model.paged import PagedBatch


def convolve(x: Tensor, weight: Tensor, batch: PagedBatch, layer: int) -> Tensor:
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


def delta_rule(q: Tensor, k: Tensor, v: Tensor, gates: Gates, batch: PagedBatch, layer: int) -> Tensor:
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
    inputs = x + first * stride + channel
    history = pointer_to(source, tl.float32) + offset + (TAPS - 1) * CHANNELS + channel

    for done in range(0, count, TOKENS):
        step = (done + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        is_due = is_real & (step < count)
        total = tl.zeros([TOKENS, COLUMNS], tl.float32)
        for tap in tl.static_range(TAPS):
            seen = _input_at(step + tap - (TAPS - 1), is_due, inputs, stride, history, source != 0, CHANNELS)
            total += seen * tl.load(weight + tap * CHANNELS + channel, is_real, 0.0).to(tl.float32)
        tl.store(output + (first + step) * CHANNELS + channel, total * tl.sigmoid(total), is_due)

    row = tl.arange(0, KEPT).to(tl.int64)[:, None]
    is_kept = is_real & (row < TAPS - 1)
    kept = _input_at(count + row - (TAPS - 1), is_kept, inputs, stride, history, source != 0, CHANNELS)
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
    state = tl.load(pointer_to(source, tl.float32) + place, is_row & is_column & (source != 0), 0.0)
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
