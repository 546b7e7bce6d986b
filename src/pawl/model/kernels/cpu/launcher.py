"""Calling the C kernels, at once or as a graph: a list of calls that runs with no Python in between."""

import ctypes
import struct
import weakref
from collections.abc import Callable
from math import prod

import numpy as np
import torch
from torch import Tensor

from pawl.model.kernels.operands import Pass

Argument = Tensor | float | None
_CALL_BYTES = 32 * 8


class Launcher:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.launch.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int]
        self._addresses: dict[str, int | None] = {}
        self._recorded: list[bytes] | None = None
        self._buffers: list[np.ndarray] = []
        self._in_use: set[int] = set()

    def __call__(self, kernel: str, *arguments: Argument) -> None:
        """A tensor is passed by its address, a `float` as a double, and anything else as an integer."""
        if kernel not in self._addresses:
            self._addresses[kernel] = ctypes.cast(self._library[kernel], ctypes.c_void_p).value
        kinds = "".join(["d" if type(argument) is float else "q" for argument in arguments])
        values = [argument.data_ptr() if isinstance(argument, Tensor) else argument or 0 for argument in arguments]
        call = struct.pack(f"q{kinds}", self._addresses[kernel], *values).ljust(_CALL_BYTES, b"\0")
        if self._recorded is None:
            self._library.launch(call, 1, torch.get_num_threads())
        else:
            self._recorded.append(call)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Memory for a result. All graphs share theirs, and reuse what a pass has let go of, so it stays in cache."""
        size = prod(shape) * dtype.itemsize
        if self._recorded is None:
            return torch.from_numpy(_aligned(size)).view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)
        free = [n for n, buffer in enumerate(self._buffers) if n not in self._in_use and buffer.nbytes >= size]
        if not free:
            free = [len(self._buffers)]
            self._buffers.append(_aligned(1 << (size - 1).bit_length()))
        number = min(free, key=lambda n: self._buffers[n].nbytes)
        lease = self._buffers[number][:size]  # it lives as long as any view of the result
        self._in_use.add(number)
        weakref.finalize(lease, self._in_use.discard, number)
        return torch.from_numpy(lease).view(dtype).view(shape)

    def capture(self, run: Callable[[], Tensor]) -> Pass:
        """`run` must compute only through these kernels, and its inputs must outlive the graph."""
        recorded: list[bytes] = []
        self._recorded, self._in_use = recorded, set()
        try:
            output = run()
        finally:
            self._recorded = None
        calls = b"".join(recorded)

        def replay() -> Tensor:
            self._library.launch(calls, len(recorded), torch.get_num_threads())
            return output

        return replay


def _aligned(size: int) -> np.ndarray:
    """glibc does not give a freed block to an aligned request of the same size, as PyTorch's are, so the heap grows."""
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size]
