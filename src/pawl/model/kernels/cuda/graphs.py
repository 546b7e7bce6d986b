"""CUDA graphs. A decoding pass is hundreds of small kernels, and Python takes longer to launch them than they run."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor

from pawl.model.kernels.operands import Pass


def bucket(rows: int) -> int:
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
