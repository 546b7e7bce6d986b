"""The kernels' interface on a card: Triton's kernels, CUDA graphs and flash-linear-attention, beside cuBLAS."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import find_spec
from weakref import WeakSet

import torch
import triton
from torch import Tensor

from pawl.model.kernels.cuda import trie_attention
from pawl.model.kernels.cuda.paged import attend_paged, convolve_paged, delta_rule_paged
from pawl.model.kernels.cuda.rowwise import gate, linear_int8, most_int8_rows, normalise, softmax_
from pawl.model.kernels.cuda.tiles import Card, mend_interpreter
from pawl.model.kernels.operands import (
    COMPILED_ACTIVATIONS,
    Gates,
    Norm,
    PackedBatch,
    PagedBatch,
    Pass,
    Rotation,
    Scoring,
)
from pawl.model.kernels.plain import Kernels


class CudaKernels(Kernels):
    def __init__(self, device: torch.device, capability: tuple[int, int] | None = None) -> None:
        """`capability` is that of the card to choose tiles for: by default the device's, or on a CPU an A100's."""
        self.can_capture = is_card = device.type == "cuda"
        if is_card:
            found = torch.cuda.get_device_properties(device)
            self._card = Card(capability or (found.major, found.minor), found.multi_processor_count)
        else:
            mend_interpreter()
            self._card = Card(capability or (8, 0), processors=1)
        self._graphs = Graphs(device) if is_card else None
        self._trains_through_sdpa = not self._card.has_tensor_cores_for(torch.float16)
        self._has_fla = is_card and can_use_fla(self._card)
        self.name = "Triton"
        if self._trains_through_sdpa:
            self.name += ", with SDPA for attention in training"
        if self._has_fla:
            self.name += ", with flash-linear-attention for 16-bit linear attention in training"

    def capture(self, run: Pass) -> Pass:
        return self._graphs.capture(run) if self._graphs else run

    def bucket(self, rows: int) -> int:
        return graph_bucket(rows)

    def linear_int8(self, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        if len(x) > most_int8_rows(self._card, x.dtype):
            return super().linear_int8(x, weight, scales)
        return linear_int8(self._card, x, weight, scales)

    def norm(self, x: Tensor, norm: Norm | None, rotation: Rotation | None = None) -> Tensor:
        return normalise(x, norm, rotation)

    def norm_backward(self, x: Tensor, norm: Norm | None, rotation: Rotation | None, outer: Tensor) -> Tensor:
        return normalise(x, norm, rotation, outer)

    def gate(self, gates: Tensor, x: Tensor | None, activation: str) -> Tensor:
        if activation not in COMPILED_ACTIVATIONS:
            return super().gate(gates, x, activation)
        return gate(gates, x, activation)

    def gate_backward(self, gates: Tensor, x: Tensor | None, activation: str, outer: Tensor) -> Tensor:
        if activation not in COMPILED_ACTIVATIONS:
            return super().gate_backward(gates, x, activation, outer)
        return gate(gates, x, activation, outer)

    def softmax_(self, logits: Tensor, scoring: Scoring, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        return softmax_(logits, scoring, temperature)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: PackedBatch, scoring: Scoring) -> tuple[Tensor, Tensor]:
        if self._trains_through_sdpa:
            return super().attend(q, k, v, batch, scoring)
        return trie_attention.attend(self._card, [q, k, v], batch, scoring)

    def attend_backward(
        self, inputs: list[Tensor], output: Tensor, kept: Tensor, batch: PackedBatch, scoring: Scoring, outer: Tensor
    ) -> list[Tensor]:
        if self._trains_through_sdpa:
            return super().attend_backward(inputs, output, kept, batch, scoring, outer)
        return trie_attention.attend_backward(self._card, inputs, output, kept, batch, scoring, outer)

    def attend_paged(self, q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, layer: int, scoring: Scoring) -> Tensor:
        return attend_paged(self._card, q, k, v, batch, layer, scoring)

    def convolve_paged(self, x: Tensor, weight: Tensor, batch: PagedBatch, layer: int) -> Tensor:
        return convolve_paged(x, weight, batch, layer)

    def delta_rule_paged(self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, batch: PagedBatch, layer: int) -> Tensor:
        return delta_rule_paged(q, k, v, gates, batch, layer)

    def scan(self, inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        if self._has_fla and suits_fla(inputs[1], inputs[2]):
            return scan_with_fla(inputs, state)
        return super().scan(inputs, state)


def graph_bucket(rows: int) -> int:
    """1, 2, 4, multiples of 8 up to 64, and then four sizes for each doubling."""
    ceiling = 1 << (rows - 1).bit_length()
    step = max(8, ceiling // 8)
    return min(ceiling, -(-rows // step) * step)


class Graphs:
    """They share one pool of memory, which goes with the last of them. So any replay may overwrite any's result."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._living: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def capture(self, run: Pass) -> Pass:
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self._living), None)
        with torch.cuda.device(self._device):
            # Triton loads its kernels here. This is not on the capture's stream, so that cuBLAS takes that stream's
            # workspace from the pool: PyTorch frees it with any one graph, and only in the pool does it stay mapped.
            run()
            pool = None if sibling is None else sibling.pool()
            # Other threads may be using the device, for a reward model say.
            recording = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
            # The stream's own context puts the old one back even if ending the capture fails.
            with _no_collection(), torch.cuda.stream(self._stream), recording:
                output = run()
        self._living.add(graph)
        return _Replay(graph, run, output)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold an old graph, and CUDA forbids destroying one during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Replay:
    def __init__(self, graph: torch.cuda.CUDAGraph, run: Pass, output: Tensor) -> None:
        self._graph, self._output = graph, output
        self._run = run
        """A graph holds only the addresses of its inputs. This holds the tensors."""

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._output


def can_use_fla(card: Card) -> bool:
    """A Triton before 3.7.1 miscompiles it for Hopper and Blackwell."""
    if card.capability < (8, 0) or not find_spec("fla"):
        return False
    version = tuple(int(part) for part in triton.__version__.partition("+")[0].split(".")[:3] if part.isdigit())
    return card.capability < (9, 0) or version >= (3, 7, 1)


def suits_fla(k: Tensor, v: Tensor) -> bool:
    """It would round float32 to TF32. It takes no key wider than 256, and goes out of bounds on narrow heads."""
    return v.dtype != torch.float32 and k.shape[-1] <= 256 and k.shape[-1] % 64 == v.shape[-1] % 32 == 0


def scan_with_fla(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """The rows go end to end. As a batch, they would have it compile and tune again for each number of them."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # slow to import, and only hybrid models need it

    rows, length = inputs[0].shape[:2]
    q, k, v, log_decay, beta = (tensor.flatten(0, 1)[None] for tensor in inputs)
    bounds = _bounds(rows, length, state.device)
    output, state = chunk_gated_delta_rule(
        q, k, v, g=log_decay, beta=beta, scale=1.0, initial_state=state, output_final_state=True, cu_seqlens=bounds
    )
    return output[0].unflatten(0, (rows, length)), state


@lru_cache(64)
def _bounds(rows: int, length: int, device: torch.device) -> Tensor:
    """It waits for the device to read these, unless it was given the very same tensor lately."""
    return torch.arange(rows + 1, device=device) * length
