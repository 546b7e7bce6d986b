"""The C kernels: compiled once for each machine, called at once or as a graph, behind the kernels' interface.

Each call lists the fields of that kernel's struct, in order.
"""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import struct
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor

from pawl.model.kernels.operands import (
    COMPILED_ACTIVATIONS,
    Gates,
    Norm,
    PackedBatch,
    PagedBatch,
    Pass,
    Rotation,
    Scoring,
    Update,
)
from pawl.model.kernels.plain import Kernels
from pawl.model.trie import Indices

log = logging.getLogger(__name__)


SOURCES = Path(__file__).parent


class BuildError(Exception):
    """Its message completes "... because"."""


def load_library(dtype: torch.dtype, target: Sequence[str] = ()) -> ctypes.CDLL:
    """`target` replaces the flags that build for this processor."""
    flags = ["-O3", "-fPIC", "-shared", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"]
    flags += [*(target or _native_flags()), *_openmp_flags()]
    if dtype == torch.bfloat16:
        flags.append("-DBFLOAT16")
    # Its predefined macros name the compiler and the processor's instructions. Machines may share a home folder.
    macros = _run_compiler(*flags, "-dM", "-E", str(SOURCES / "kernels.h"))
    identity = hashlib.sha256(repr((flags, sorted(macros.splitlines()))).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        identity.update(source.read_bytes())
    library = user_cache_path("pawl") / f"kernels-{identity.hexdigest()[:16]}.so"
    try:
        if not library.exists():
            _compile(flags, library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(f"they cannot be loaded from {library.parent} ({error})") from error


def _compile(flags: list[str], library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:  # other processes may be doing the same
        built = Path(folder) / library.name
        _run_compiler(*flags, *map(str, sorted(SOURCES.glob("*.c"))), "-lm", "-o", str(built))
        built.replace(library)
    log.info("Compiled the CPU kernels, once for this machine, into %s.", library.parent)


def _run_compiler(*arguments: str) -> str:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        result = subprocess.run([*compiler, *arguments], capture_output=True, text=True, errors="replace", check=False)
    except OSError:
        raise BuildError(f"there is no C compiler ({compiler[0]}). Install gcc, or name one in CC") from None
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        raise BuildError(f"{compiler[0]} failed: {next((line for line in lines if 'error' in line), lines[0])}")
    return result.stdout


def _native_flags() -> list[str]:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return ["-march=native", "-mprefer-vector-width=512"] if is_x86 else ["-mcpu=native"]


def _openmp_flags() -> list[str]:
    """The kernels run on PyTorch's own threads. Apple's compiler has no OpenMP runtime, and PyTorch brings one."""
    if platform.system() == "Darwin":
        return ["-Xclang", "-fopenmp", "-undefined", "dynamic_lookup"]
    return ["-fopenmp"]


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


DTYPES = (torch.float32, torch.bfloat16)

_FEW_ROWS = 64
"""Up to here, a product reads the weight as it lies. Beyond, it pays to lay it out first."""
_CHECKPOINT_TOKENS = 16
"""The delta rule's backward pass keeps a state this often."""


class CpuKernels(Kernels):
    name = "compiled C"
    can_capture = True

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._launch, self._dtype = Launcher(library), dtype
        self._is_capturing = False

    def capture(self, run: Pass) -> Pass:
        self._is_capturing = True
        try:
            return self._launch.capture(run)
        finally:
            self._is_capturing = False

    def stored(self, weight: Tensor) -> Tensor:
        """Most models are published in bfloat16. Widening them as they are read changes no result, and halves both
        their memory and the time to read them."""
        narrow = weight.bfloat16()
        return narrow if all(map(_is_equal, narrow.split(1024), weight.split(1024))) else weight

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, update: Update | None = None) -> Tensor:
        has_few_rows = len(x) <= _FEW_ROWS or self._is_capturing
        # oneDNN has the matrix units, where there are any.
        if not len(x) or (not has_few_rows and self._dtype == torch.bfloat16):
            return super().linear(x, weight, bias, update)
        x, weight, output = x.contiguous(), weight.contiguous(), self._empty(len(x), len(weight))
        low, up = (update.low.contiguous(), update.up.contiguous()) if update else (None, None)
        if has_few_rows:
            rank = 0 if up is None else up.shape[1]
            self._launch("linear", x, low, weight, up, bias, output, len(x), *weight.shape, rank, _is_narrow(weight))
        else:
            terms = [(x, weight.T)] if low is None or up is None else [(x, weight.T), (low, up.T)]
            self._matmul(terms, bias, output, accumulate=False)
        return output

    def matmul(self, a: Tensor, b: Tensor, into: Tensor | None = None) -> Tensor:
        if not a.numel() or self._dtype == torch.bfloat16:
            return super().matmul(a, b, into)
        output = self._empty(len(a), b.shape[1]) if into is None else into
        self._matmul([(a, b)], None, output, accumulate=into is not None)
        return output

    def _matmul(
        self, terms: list[tuple[Tensor, Tensor]], bias: Tensor | None, output: Tensor, accumulate: bool
    ) -> None:
        fields: list[Argument] = []
        for pair in terms:
            a, b = (matrix if 1 in matrix.stride() else matrix.contiguous() for matrix in pair)
            fields += [a, *a.stride(), b, *b.stride(), _is_narrow(b), len(b)]
        fields += [0] * (16 - len(fields))
        self._launch("matmul", *fields, bias, output, *output.shape, accumulate, torch.get_num_threads())

    def add(self, x: Tensor, other: Tensor, scale: float) -> Tensor:
        output = self._empty(*x.shape)
        self._launch("add", x.contiguous(), other.contiguous(), float(scale), output, x.numel())
        return output

    def norm(self, x: Tensor, norm: Norm | None, rotation: Rotation | None = None) -> Tensor:
        return self._norm("norm", x, norm, rotation, None)

    def norm_backward(self, x: Tensor, norm: Norm | None, rotation: Rotation | None, outer: Tensor) -> Tensor:
        return self._norm("norm_backward", x, norm, rotation, outer.contiguous())

    def _norm(
        self, kernel: str, x: Tensor, norm: Norm | None, rotation: Rotation | None, outer: Tensor | None
    ) -> Tensor:
        output = self._empty(*x.shape)
        weights = (norm.weight, float(norm.epsilon), float(norm.offset), norm.bias) if norm else (0, 0, 0, 0)
        turn = (rotation.cos.contiguous(), rotation.sin.contiguous(), rotation.cos.shape[1]) if rotation else (0, 0, 0)
        self._launch(kernel, *_heads(x), *x.shape, *weights, *turn, outer, output)
        return output

    def gate(self, gates: Tensor, x: Tensor | None, activation: str) -> Tensor:
        if activation not in COMPILED_ACTIVATIONS:
            return super().gate(gates, x, activation)
        return self._gate(gates, x, activation, None, self._empty(*gates.shape))

    def gate_backward(self, gates: Tensor, x: Tensor | None, activation: str, outer: Tensor) -> Tensor:
        if activation not in COMPILED_ACTIVATIONS:
            return super().gate_backward(gates, x, activation, outer)
        output = self._empty(len(gates), 1 if x is None else 2, *gates.shape[1:])
        return self._gate(gates, x, activation, outer.contiguous(), output)

    def _gate(self, gates: Tensor, x: Tensor | None, activation: str, outer: Tensor | None, output: Tensor) -> Tensor:
        kind = COMPILED_ACTIVATIONS.index(activation)
        self._launch("gate", *_heads(gates), *_heads(x), *gates.shape, kind, outer, output)
        return output

    def softmax_(self, logits: Tensor, scoring: Scoring, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        rows, settings = len(logits), map(float, (scoring.scale, scoring.softcap, temperature))
        results = _floats(rows), _floats(rows), torch.empty(rows, dtype=torch.long)
        self._launch("softmax", logits, *logits.shape, *settings, *results)
        return results

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: PackedBatch, scoring: Scoring) -> tuple[Tensor, Tensor]:
        output, normalisers = self._empty(*q.shape), _floats(q.shape[1], len(q))
        self._launch("attend", *_attention(q, k, v, scoring), output, batch.ends, batch.positions, normalisers)
        return output, normalisers

    def attend_backward(
        self, inputs: list[Tensor], output: Tensor, kept: Tensor, batch: PackedBatch, scoring: Scoring, outer: Tensor
    ) -> list[Tensor]:
        q, k, v = inputs
        tokens, key_heads, width = k.shape
        to_q, to_kv = self._empty(*q.shape), _floats(2, key_heads, q.shape[1] // key_heads, tokens, width)
        trie = batch.ends, batch.positions
        self._launch(
            "attend_backward", *_attention(q, k, v, scoring), output, *trie, kept, outer.contiguous(), to_q, to_kv
        )
        return [to_q, *to_kv.sum(dim=2).transpose(1, 2).to(self._dtype).contiguous()]

    def attend_paged(self, q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, layer: int, scoring: Scoring) -> Tensor:
        output, pages = self._empty(*q.shape), (batch.writes, batch.tiles, len(batch.tiles), layer)
        self._launch("attend_paged", *_attention(q, k, v, scoring), output, *pages)
        return output

    def convolve(self, x: Tensor, weight: Tensor, batch: PackedBatch) -> Tensor:
        output = self._empty(*x.shape)
        self._launch("convolve", *_convolution(x, weight), output, batch.parents)
        return output

    def convolve_backward(self, x: Tensor, weight: Tensor, batch: PackedBatch, outer: Tensor) -> Tensor:
        gradient = _floats(*x.shape).zero_()
        self._launch("convolve", *_convolution(x, weight), None, batch.parents, outer.contiguous(), gradient)
        return gradient.to(self._dtype)

    def convolve_paged(self, x: Tensor, weight: Tensor, batch: PagedBatch, layer: int) -> Tensor:
        output, offset = self._empty(*x.shape), layer * batch.storage.shape.state_width
        self._launch("convolve_paged", *_convolution(x, weight), output, batch.runs, len(batch.runs), offset)
        return output

    def delta_rule(self, inputs: list[Tensor], batch: PackedBatch) -> Tensor:
        q, k, v, log_decay, beta = inputs
        output, segments = self._empty(*v.shape), torch.from_numpy(batch.segments)
        gates = log_decay.contiguous(), beta.contiguous()
        self._launch("delta_rule", *_delta(q, k, v), output, *gates, segments, len(segments))
        return output

    def delta_rule_backward(self, inputs: list[Tensor], batch: PackedBatch, outer: Tensor) -> list[Tensor]:
        q, k, v, log_decay, beta = inputs
        tokens, key_heads, key_width = k.shape
        to_qk = _floats(2, tokens, key_heads, v.shape[1] // key_heads, key_width)
        to_rest = [self._empty(*v.shape), _floats(*beta.shape), _floats(*beta.shape)]
        segments = torch.from_numpy(_shortened(batch.segments, _CHECKPOINT_TOKENS))
        trie = log_decay.contiguous(), beta.contiguous(), segments, len(segments), _CHECKPOINT_TOKENS
        self._launch("delta_rule_backward", *_delta(q, k, v), None, *trie, outer.contiguous(), *to_qk, *to_rest)
        return [*to_qk.sum(dim=3).to(self._dtype), *to_rest]

    def delta_rule_paged(self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, batch: PagedBatch, layer: int) -> Tensor:
        output = self._empty(*v.shape)
        offset = (layer + 1) * batch.storage.shape.state_width - v.shape[1] * k.shape[2] * v.shape[2]
        by_token = gates.decay, gates.decay.stride(0), gates.beta, gates.beta.stride(0)
        by_head = gates.log_rate.float(), gates.bias.float()
        runs = batch.runs, len(batch.runs), offset
        self._launch("delta_rule_paged", *_delta(q, k, v), output, *by_token, *by_head, *runs)
        return output

    def _empty(self, *shape: int) -> Tensor:
        return self._launch.empty(*shape, dtype=self._dtype)


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def _is_narrow(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16


def _is_equal(narrow: Tensor, wide: Tensor) -> bool:
    return narrow.to(wide.dtype).equal(wide)


def _heads(x: Tensor | None) -> tuple[Argument, ...]:
    return (0, 0, 0) if x is None else (x, *x.stride()[:2])


def _attention(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Argument, ...]:
    sizes = *q.shape[:2], *k.shape[1:]
    return *_heads(q), *_heads(k), *_heads(v), *sizes, float(scoring.scale), float(scoring.softcap), scoring.window


def _convolution(x: Tensor, weight: Tensor) -> tuple[Argument, ...]:
    return x, x.stride(0), *x.shape, weight.contiguous(), len(weight)


def _delta(q: Tensor, k: Tensor, v: Tensor) -> tuple[Argument, ...]:
    return *_heads(q), *_heads(k), *_heads(v), k.shape[1], v.shape[1], k.shape[2], v.shape[2]


def _shortened(segments: Indices, longest: int) -> Indices:
    """The same trie, cut into segments of at most `longest` tokens."""
    pieces: list[tuple[int, int, int]] = []
    last_pieces = {-1: -1}
    for number, (first, count, before) in enumerate(segments.tolist()):
        previous = last_pieces[before]
        for done in range(0, count, longest):
            pieces.append((first + done, min(longest, count - done), previous))
            previous = len(pieces) - 1
        last_pieces[number] = previous
    return np.array(pieces, np.int64)
