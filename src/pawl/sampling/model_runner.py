"""Running the scheduler's batches. A decoding pass is replayed as a graph, captured once for each batch size."""

import logging
from array import array
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from pawl.model.decoder import Context, Decoder
from pawl.model.hardware import is_out_of_memory
from pawl.model.kernels.operands import BLOCK_TOKENS, Chunk, PagedBatch, Pass, Storage
from pawl.model.linear import Factors, applying
from pawl.model.policy import Policy
from pawl.sampling.sample import Snapshot

log = logging.getLogger(__name__)

_Ranks = tuple[int, ...]
"""An adapter's rank at each projection."""

_MOST_LAYOUTS = 3
"""For a policy, the base and one more. A server may be asked for adapters of any number of shapes."""
_WARM_UP_PROMPT = 512
_DRAW_COPIES = 8
"""Of the logits, while top-p sorts them."""


@dataclass
class _Graph:
    inputs: list[Tensor]
    replay: Pass


@dataclass
class _Layout:
    """The memory that graphs read an adapter from. Any adapter with the same ranks can be copied into it."""

    data: Tensor
    factors: list[Factors | None]
    graphs: dict[int, _Graph] = field(default_factory=dict)


class ModelRunner:
    def __init__(self, policy: Policy, decoder: Decoder) -> None:
        self._policy, self._decoder = policy, decoder
        self._layouts: dict[_Ranks, _Layout] = {}
        self._flattened: dict[Snapshot, tuple[_Ranks, Tensor]] = {}
        self._loaded: dict[_Ranks, Snapshot] = {}

    def new_storage(self) -> Storage:
        return Storage(self._decoder.cache_shape, self._policy.device, self._policy.dtype)

    def run(self, snapshot: Snapshot, chunks: list[Chunk], storage: Storage) -> Tensor:
        """The final hidden state of each token, and perhaps rows of padding. The next pass may overwrite them."""
        layout = self._load(snapshot)
        with applying(self._policy.projections, layout.factors):
            if all(len(chunk.tokens) == 1 for chunk in chunks) and self._can_replay:
                return self._replay(layout.graphs, chunks, storage)
            return self._decoder(PagedBatch(chunks, storage))

    def keep_only(self, snapshots: set[Snapshot]) -> None:
        self._flattened = {snapshot: flat for snapshot, flat in self._flattened.items() if snapshot in snapshots}
        self._loaded = {ranks: snapshot for ranks, snapshot in self._loaded.items() if snapshot in snapshots}

    def _load(self, snapshot: Snapshot) -> _Layout:
        if snapshot not in self._flattened:
            factors = self._policy.factors(snapshot.adapter)
            ranks = tuple(0 if pair is None else len(pair.down) for pair in factors)
            self._flattened[snapshot] = ranks, _flatten(factors, self._policy)
            if ranks not in self._layouts:
                self._add_layout(ranks, factors)
        ranks, data = self._flattened[snapshot]
        if self._loaded.get(ranks) is not snapshot:
            self._layouts[ranks].data.copy_(data)
            self._loaded[ranks] = snapshot
        return self._layouts[ranks]

    def _add_layout(self, ranks: _Ranks, like: list[Factors | None]) -> None:
        if len(self._layouts) >= _MOST_LAYOUTS:
            in_use = {used for used, _ in self._flattened.values()}
            self._layouts = {other: layout for other, layout in self._layouts.items() if other in in_use}
        data = _flatten(like, self._policy)
        parts = iter(data.split([tensor.numel() for pair in like for tensor in pair or ()]) if len(data) else ())
        factors = [pair and Factors(*(next(parts).view_as(tensor) for tensor in pair)) for pair in like]
        self._layouts[ranks] = _Layout(data, factors)

    def _replay(self, graphs: dict[int, _Graph], chunks: list[Chunk], storage: Storage) -> Tensor:
        rows = self._policy.kernels.bucket(len(chunks))
        if rows not in graphs:
            try:
                graphs[rows] = self._capture(rows)
            except torch.OutOfMemoryError:  # a capture cannot reclaim cached blocks, so free them for the next one
                torch.cuda.empty_cache()
                return self._decoder(PagedBatch(chunks, storage))
        batch = PagedBatch(chunks, storage, rows)
        hidden, rotations = self._decoder.embed(batch.tokens, batch.positions)
        inputs = [batch.data, hidden, *(table for rotation in rotations for table in rotation)]
        for captured, value in zip(graphs[rows].inputs, inputs, strict=True):
            captured.copy_(value)
        return graphs[rows].replay()

    def _capture(self, rows: int) -> _Graph:
        """On a batch that is all padding, so it touches no cache."""
        batch = PagedBatch([], self.new_storage(), rows)
        hidden, rotations = self._decoder.embed(batch.tokens, batch.positions)
        context = Context(batch, rotations)
        replay = self._policy.kernels.capture(lambda: self._decoder.run(hidden, context))
        return _Graph([batch.data, hidden, *(table for rotation in rotations for table in rotation)], replay)

    @cached_property
    def _can_replay(self) -> bool:
        """Whether a graph gives what the pass itself does, on a small cache of its own."""
        if not self._decoder.can_capture:
            return False
        storage = self.new_storage()
        storage.grow(1)
        before, after = storage.new_state(), storage.new_state()
        self._decoder(PagedBatch([Chunk([11, 12, 13], 0, array("q", (0, 0, 3)), range(3), None, before)], storage))
        step = [Chunk([14], 3, array("q", (0, 0, 4)), [3], before, after)]
        try:
            found = self._replay({}, step, storage)[:1].float().clone()
            expected = self._decoder(PagedBatch(step, storage)).float()
            is_wrong = (found - expected).nan_to_num(torch.inf).norm() > 0.05 * expected.norm()
            reason = "a replay gave another result" if is_wrong else None
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            reason = str(error).partition("\n")[0].rstrip(".")
        if reason:
            log.warning("Decoding without graphs, which is slower: %s.", reason)
        return not reason

    def workspace(self, snapshot: Snapshot, prefill_tokens: int, batch_size: int) -> int:
        """The bytes of a CUDA device that the largest pass takes besides the cache, measured by running one."""
        storage, device = self.new_storage(), self._policy.device
        length = min(prefill_tokens, _WARM_UP_PROMPT)
        blocks = -(-length // BLOCK_TOKENS)
        storage.grow(blocks)
        table = array("q", [n for b in range(blocks) for n in (b, b * BLOCK_TOKENS, BLOCK_TOKENS)])
        table[-1] = length - table[-2]
        # They all write the same keys and state to the same place.
        prompt = Chunk([0] * length, 0, table, range(length), None, storage.new_state())
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        hidden = self.run(snapshot, [prompt] * -(-(prefill_tokens + batch_size) // length), storage)
        logits = self._policy.head.logits(hidden[:batch_size])
        return torch.cuda.max_memory_allocated(device) - before + _DRAW_COPIES * logits.nbytes


def _flatten(factors: list[Factors | None], policy: Policy) -> Tensor:
    nothing = torch.empty(0, device=policy.device, dtype=policy.dtype)
    return torch.cat([nothing, *(tensor.flatten() for pair in factors for tensor in pair or ())])
