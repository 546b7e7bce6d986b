"""Flash attention over a trie of tokens, with its gradients.

A tile of queries sees only its own tokens and the ancestors of its first. Those lie in a few unbranched runs, which
the kernels walk from the tile to the root. A tile of keys is seen only by the tokens that follow it, up to its highest
`end`. So there is no mask, and no list of tiles.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pawl.model.kernels.cuda.tiles import (
    LOG2_E,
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
    product,
    scaling,
    score,
    store_rows,
)
from pawl.model.kernels.operands import PackedBatch, Scoring


class _Trie(NamedTuple):
    """Each is [tokens], in int32. A run is a stretch of tokens in which each is the child of the one before."""

    ends: Any
    positions: Any
    run_starts: Any
    run_parents: Any
    """The token before the run's first, or -1."""


class _Tiling(NamedTuple):
    held: int
    """The tokens that a program keeps, and has the results of."""
    step: int
    """The tokens that it reads at a time."""
    warps: int
    stages: int


def _tiling(card: Card, q: Tensor, is_backward: bool) -> _Tiling:
    """All fit the 99 KB of shared memory that the smallest cards give a program."""
    columns = padded(q.shape[2], 16)
    if not card.has_tensor_cores_for(q.dtype):
        return _Tiling(32, 32, 4, 1) if columns <= 32 else _Tiling(16, 16, 8, 1)
    if columns <= 64:
        return _Tiling(64, 32, 4, 3) if is_backward else _Tiling(128, 64, 8, 3)
    if columns <= 128:
        return _Tiling(64, 32, 4, 2) if is_backward else _Tiling(128, 64, 8, 2)
    return _Tiling(32, 32, 8, 2) if is_backward else _Tiling(64, 32, card.warps_for_64_rows(columns), 2)


def attend(card: Card, inputs: list[Tensor], batch: PackedBatch, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp in bits, as [heads, tokens]."""
    q = inputs[0]
    output, normalisers = q.new_empty(q.shape), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    _launch(_forward, _tiling(card, q, False), [output, normalisers], inputs, batch, scoring)
    return output, normalisers


def attend_backward(
    card: Card,
    inputs: list[Tensor],
    output: Tensor,
    normalisers: Tensor,
    batch: PackedBatch,
    scoring: Scoring,
    outer: Tensor,
) -> list[Tensor]:
    """Each query head has its own share of the keys' gradients. That needs no atomics, and spreads the work of a
    prompt, which every answer sees, over more programs."""
    q, k, _ = inputs
    to_q, shares, expected = q.new_empty(q.shape), q.new_empty(2, *q.shape), torch.empty_like(normalisers)
    tiling, known = _tiling(card, q, True), [outer.contiguous(), normalisers, expected]
    _launch(_to_queries, tiling, [to_q, output.contiguous(), *known], inputs, batch, scoring)
    _launch(_to_keys, tiling, [*shares, *known], inputs, batch, scoring)
    return [to_q, *shares.unflatten(2, (k.shape[1], -1)).sum(dim=3)]


def _launch(
    kernel: Any, tiling: _Tiling, tensors: list[Tensor], inputs: list[Tensor], batch: PackedBatch, scoring: Scoring
) -> None:
    tokens, heads, width = inputs[0].shape
    launch(
        kernel,
        (heads, count_tiles(tokens, tiling.held)),
        *(*tensors, *map(heads_of, inputs), _trie_of(batch), tokens, *scaling(scoring), scoring.window or None),
        HEADS=heads,
        GROUP=heads // inputs[1].shape[1],
        WIDTH=width,
        COLUMNS=padded(width, 16),
        HELD=tiling.held,
        STEP=tiling.step,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


_TRIES: WeakKeyDictionary[PackedBatch, _Trie] = WeakKeyDictionary()


def _trie_of(batch: PackedBatch) -> _Trie:
    if batch not in _TRIES:
        is_first = np.diff(batch.host_positions, prepend=0) != 1
        starts = torch.from_numpy(np.flatnonzero(is_first)[np.cumsum(is_first) - 1])
        starts = starts.to(batch.device, non_blocking=True)
        _TRIES[batch] = _Trie(*(part.int() for part in (batch.ends, batch.positions, starts, batch.parents[starts])))
    return _TRIES[batch]


@triton.jit(do_not_specialize=["tokens", "window"])
def _forward(
    output: tl.tensor,
    normalisers: tl.tensor,
    q: Heads,
    k: Heads,
    v: Heads,
    trie: _Trie,
    tokens: tl.tensor,
    scale: tl.tensor,
    softcap: "tl.tensor | None",
    window: "tl.tensor | None",
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    head, anchor = tl.program_id(0), tl.program_id(1) * HELD
    query = anchor + tl.arange(0, HELD)
    is_real = query < tokens
    queries = load_rows(locate(q, query, head), is_real, WIDTH, COLUMNS)
    here = tl.load(trie.positions + query, is_real, tokens)

    top = tl.full([HELD], LOWEST, tl.float32)
    total = tl.zeros([HELD], tl.float32)
    mixed = tl.zeros([HELD, COLUMNS], tl.float32)
    stop = tl.minimum(anchor + HELD, tokens)
    while stop > 0:
        for first in range(_run_start(trie, anchor, here, window), stop, STEP):
            key = first + tl.arange(0, STEP)
            keys = load_rows(locate(k, key, head // GROUP), key < stop, WIDTH, COLUMNS)
            values = load_rows(locate(v, key, head // GROUP), key < stop, WIDTH, COLUMNS)
            scores, _ = score(product(queries, tl.trans(keys), None), scale, softcap)
            is_visible = _sees(trie, query[:, None], here[:, None], key[None, :], stop, window)
            top, total, mixed = absorb(scores, is_visible, values, top, total, mixed)
        anchor = tl.load(trie.run_parents + anchor)
        stop = anchor + 1

    total = tl.where(is_real, total, 1.0)
    store_rows(output + (query.to(tl.int64) * HEADS + head) * WIDTH, mixed / total[:, None], is_real, WIDTH)
    tl.store(normalisers + head * tokens + query, top + tl.log2(total), is_real)


@triton.jit(do_not_specialize=["tokens", "window"])
def _to_queries(
    to_q: tl.tensor,
    output: tl.tensor,
    outer: tl.tensor,
    normalisers: tl.tensor,
    expected: tl.tensor,
    q: Heads,
    k: Heads,
    v: Heads,
    trie: _Trie,
    tokens: tl.tensor,
    scale: tl.tensor,
    softcap: "tl.tensor | None",
    window: "tl.tensor | None",
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """It also leaves `expected` for `_to_keys`: each query's mean gradient of its weights, under those weights."""
    head, anchor = tl.program_id(0), tl.program_id(1) * HELD
    query = anchor + tl.arange(0, HELD)
    is_real = query < tokens
    place = (query.to(tl.int64) * HEADS + head) * WIDTH
    queries = load_rows(locate(q, query, head), is_real, WIDTH, COLUMNS)
    here = tl.load(trie.positions + query, is_real, tokens)
    outers = load_rows(outer + place, is_real, WIDTH, COLUMNS)
    normaliser = tl.load(normalisers + head * tokens + query, is_real, 0.0)
    mean = tl.sum(outers.to(tl.float32) * load_rows(output + place, is_real, WIDTH, COLUMNS).to(tl.float32), 1)
    tl.store(expected + head * tokens + query, mean, is_real)

    gradient = tl.zeros([HELD, COLUMNS], tl.float32)
    stop = tl.minimum(anchor + HELD, tokens)
    while stop > 0:
        for first in range(_run_start(trie, anchor, here, window), stop, STEP):
            key = first + tl.arange(0, STEP)
            keys = load_rows(locate(k, key, head // GROUP), key < stop, WIDTH, COLUMNS)
            values = load_rows(locate(v, key, head // GROUP), key < stop, WIDTH, COLUMNS)
            scores, slope = score(product(queries, tl.trans(keys), None), scale, softcap)
            is_visible = _sees(trie, query[:, None], here[:, None], key[None, :], stop, window)
            weights = tl.where(is_visible, tl.exp2(scores * LOG2_E - normaliser[:, None]), 0.0)
            to_scores = weights * (product(outers, tl.trans(values), None) - mean[:, None])
            gradient = product(to_scores * slope, keys, gradient)
        anchor = tl.load(trie.run_parents + anchor)
        stop = anchor + 1
    store_rows(to_q + place, gradient * scale, is_real, WIDTH)


@triton.jit(do_not_specialize=["tokens", "window"])
def _to_keys(
    to_k: tl.tensor,
    to_v: tl.tensor,
    outer: tl.tensor,
    normalisers: tl.tensor,
    expected: tl.tensor,
    q: Heads,
    k: Heads,
    v: Heads,
    trie: _Trie,
    tokens: tl.tensor,
    scale: tl.tensor,
    softcap: "tl.tensor | None",
    window: "tl.tensor | None",
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Scores are [keys, queries] here."""
    head, start = tl.program_id(0), tl.program_id(1) * HELD
    key = start + tl.arange(0, HELD)
    is_real = key < tokens
    keys = load_rows(locate(k, key, head // GROUP), is_real, WIDTH, COLUMNS)
    values = load_rows(locate(v, key, head // GROUP), is_real, WIDTH, COLUMNS)
    ends = tl.load(trie.ends + key, is_real, 0)
    last = tl.max(ends, 0)
    if window is not None:
        horizons = tl.load(trie.positions + key, is_real, 0) + window
        horizon = tl.max(horizons, 0)

    keys_gradient = tl.zeros([HELD, COLUMNS], tl.float32)
    values_gradient = tl.zeros([HELD, COLUMNS], tl.float32)
    while start < last:
        stop = last
        if window is not None:  # positions rise by at most one a token
            stop = tl.minimum(last, start + horizon - tl.load(trie.positions + start))
        for first in range(start, stop, STEP):
            query = first + tl.arange(0, STEP)
            is_asking = query < last
            queries = load_rows(locate(q, query, head), is_asking, WIDTH, COLUMNS)
            outers = load_rows(outer + (query.to(tl.int64) * HEADS + head) * WIDTH, is_asking, WIDTH, COLUMNS)
            normaliser = tl.load(normalisers + head * tokens + query, is_asking, 0.0)
            mean = tl.load(expected + head * tokens + query, is_asking, 0.0)
            is_visible = (key[:, None] <= query[None, :]) & (query[None, :] < ends[:, None])
            if window is not None:
                is_visible &= tl.load(trie.positions + query, is_asking, 0)[None, :] < horizons[:, None]
            scores, slope = score(product(keys, tl.trans(queries), None), scale, softcap)
            weights = tl.where(is_visible, tl.exp2(scores * LOG2_E - normaliser[None, :]), 0.0)
            values_gradient = product(weights, outers, values_gradient)
            to_scores = weights * (product(values, tl.trans(outers), None) - mean[None, :])
            keys_gradient = product(to_scores * slope, queries, keys_gradient)
        # If a token is past every key's window, so are its descendants.
        start = tl.where(stop > start, start + tl.cdiv(stop - start, STEP) * STEP, tl.load(trie.ends + start))

    place = (key.to(tl.int64) * HEADS + head) * WIDTH
    store_rows(to_k + place, keys_gradient * scale, is_real, WIDTH)
    store_rows(to_v + place, values_gradient, is_real, WIDTH)


@triton.jit
def _run_start(trie: _Trie, anchor: tl.tensor, here: tl.tensor, window: "tl.tensor | None") -> tl.tensor:
    """The first token of the anchor's run that is within the window of a query at one of the positions `here`."""
    start = tl.load(trie.run_starts + anchor)
    if window is not None:
        start = tl.maximum(start, anchor + tl.min(here, 0) - window + 1 - tl.load(trie.positions + anchor))
    return start


@triton.jit
def _sees(
    trie: _Trie, query: tl.tensor, here: tl.tensor, key: tl.tensor, stop: tl.tensor, window: "tl.tensor | None"
) -> tl.tensor:
    is_visible = (key <= query) & (query < tl.load(trie.ends + key, key < stop, 0))
    if window is not None:
        is_visible &= here - window < tl.load(trie.positions + key, key < stop, 0)
    return is_visible
