"""Linear attention in plain PyTorch: a short convolution, then the gated delta rule."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from pawl.model.kernels.operands import Gates
from pawl.model.packed import PackedBatch
from pawl.model.paged import Chunk, PagedBatch

Scan = Callable[[list[Tensor], Tensor], tuple[Tensor, Tensor]]

_SPAN = 64
"""The tokens that a scan takes in one set of products."""


def activated(gates: Gates) -> list[Tensor]:
    """The log-decay and beta, in float32."""
    rate = gates.log_rate.float().exp()
    return [-rate * softplus(gates.decay.float() + gates.bias), gates.beta.float().sigmoid()]


def convolve(x: Tensor, weight: Tensor, batch: PackedBatch) -> Tensor:
    inputs = pad(x.float(), (0, 0, 1, 0))  # row 0 is what comes before a sequence
    parents, rows = pad(batch.parents + 1, (1, 0)), batch.parents + 1
    total = inputs[1:] * weight[-1]
    for tap in reversed(range(len(weight) - 1)):
        total = total + inputs.index_select(0, rows) * weight[tap]
        rows = parents[rows]
    return silu(total).to(x.dtype)


def convolve_paged(x: Tensor, weight: Tensor, batch: PagedBatch, layer: int) -> Tensor:
    history, channels = len(weight) - 1, x.shape[1]
    output, part = x.new_zeros(x.shape), slice(history * channels)
    for chunks, rows in _by_length(batch):
        before = _read(chunks, layer, part, batch).view(-1, history, channels)
        inputs = torch.cat([before, x[rows].float()], dim=1)
        total = torch.stack([inputs[:, tap : tap + rows.shape[1]] * weight[tap] for tap in range(len(weight))]).sum(0)
        output[rows] = silu(total).to(x.dtype)
        _write(chunks, layer, part, inputs[:, -history:])
    return output


def delta_rule(inputs: list[Tensor], batch: PackedBatch, scan: Scan) -> Tensor:
    """Segments at one depth of the trie are scanned together, each from the last state of the one before it."""
    firsts, counts, befores = batch.segments.T
    depths = np.zeros(len(firsts), np.int64)
    for segment, before in enumerate(befores):
        depths[segment] = 0 if before < 0 else depths[before] + 1

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(batch.device, non_blocking=True)

    # Rows are padded with a token of zeros, which leaves the state as it is.
    padded = [torch.cat([tensor, torch.zeros_like(tensor[:1])]) for tensor in _with_value_heads(inputs)]
    tokens, heads, width = inputs[2].shape
    states = inputs[3].new_zeros(1, heads, inputs[1].shape[2], width)
    previous, outputs, orders = np.array([-1]), [], []
    for depth in range(depths.max() + 1):
        level = np.flatnonzero(depths == depth)
        steps = np.arange(counts[level].max())
        rows = np.where(steps < counts[level, None], firsts[level, None] + steps, tokens)
        picked = on_device(rows.reshape(-1))
        forked = states.index_select(0, on_device(np.searchsorted(previous, befores[level])))
        output, states = scan([tensor.index_select(0, picked).unflatten(0, rows.shape) for tensor in padded], forked)
        outputs.append(output.flatten(0, 1))
        orders.append(rows.reshape(-1))
        previous = level
    return torch.cat(outputs).index_select(0, on_device(np.concatenate(orders).argsort()[:tokens]))


def delta_rule_paged(inputs: list[Tensor], batch: PagedBatch, layer: int) -> Tensor:
    inputs = _with_value_heads(inputs)
    (_, heads, key_width), v = inputs[1].shape, inputs[2]
    output, part = v.new_zeros(v.shape), slice(-heads * key_width * v.shape[2], None)
    for chunks, rows in _by_length(batch):
        before = _read(chunks, layer, part, batch).view(len(chunks), heads, key_width, -1)
        output[rows], after = scan([tensor[rows] for tensor in inputs], before)
        _write(chunks, layer, part, after)
    return output


def scan(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """Within a span, what each token writes depends linearly on what the earlier ones wrote: a triangular system."""
    outputs = []
    for span in zip(*(tensor.transpose(1, 2).float().split(_SPAN, dim=2) for tensor in inputs), strict=True):
        q, k, v, log_decay, beta = span
        elapsed = log_decay.cumsum(dim=-1)[..., None]
        is_later = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1)
        fading = (elapsed - elapsed.mT).masked_fill(is_later, -torch.inf).exp()
        written = beta[..., None] * (v - elapsed.exp() * (k @ state))
        if q.shape[2] > 1:
            overlaps = (beta[..., None] * (k @ k.mT) * fading).tril(-1)
            identity = torch.eye(q.shape[2], device=q.device)
            written = torch.linalg.solve_triangular(overlaps + identity, written, upper=False)
        outputs.append(elapsed.exp() * (q @ state) + (q @ k.mT * fading) @ written)
        state = elapsed[:, :, -1:].exp() * state + (k * fading[:, :, -1, :, None]).mT @ written
    return torch.cat(outputs, dim=2).transpose(1, 2).to(inputs[2].dtype), state


def _with_value_heads(inputs: list[Tensor]) -> list[Tensor]:
    q, k, v, *gates = inputs
    repeats = v.shape[1] // k.shape[1]
    return [q.repeat_interleave(repeats, dim=1), k.repeat_interleave(repeats, dim=1), v, *gates]


def _by_length(batch: PagedBatch) -> list[tuple[list[Chunk], Tensor]]:
    """Chunks of one length, and the rows of their tokens as [chunks, length]."""
    alike: dict[int, dict[Chunk, int]] = {}
    first = 0
    for chunk in batch.chunks:
        alike.setdefault(len(chunk.tokens), {})[chunk] = first
        first += len(chunk.tokens)
    device = batch.storage.device
    return [
        (list(firsts), torch.as_tensor(np.add.outer(list(firsts.values()), np.arange(length)), device=device))
        for length, firsts in alike.items()
    ]


def _read(chunks: list[Chunk], layer: int, part: slice, batch: PagedBatch) -> Tensor:
    nothing = torch.zeros(batch.storage.shape.state_width, device=batch.storage.device)
    return torch.stack([(nothing if chunk.source is None else chunk.source[layer])[part] for chunk in chunks])


def _write(chunks: list[Chunk], layer: int, part: slice, states: Tensor) -> None:
    for chunk, state in zip(chunks, states, strict=True):
        assert chunk.target is not None
        chunk.target[layer, part] = state.flatten()
