"""Which kernels a model gets: the fastest that this machine can build, if they give what the plain ones do."""

import logging
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from pawl.model.hardware import dtype_name, is_out_of_memory
from pawl.model.kernels.cpu.kernels import DTYPES, BuildError, CpuKernels, load_library
from pawl.model.kernels.operands import (
    BLOCK_TOKENS,
    CacheShape,
    Chunk,
    Gates,
    Norm,
    PackedBatch,
    PagedBatch,
    Rotation,
    Scoring,
    Storage,
    Update,
)
from pawl.model.kernels.plain import Kernels

log = logging.getLogger(__name__)


_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""Of the error's norm, as a share of the result's."""

_STEM = tuple(range(1, 38))
_SEQUENCES = [(*_STEM, *range(40, 85)), (*_STEM, 90, 91), (*_STEM, 90, 92, 93), (*_STEM[:2], 7), (9,)]


@dataclass(frozen=True)
class Sizes:
    """Those that kernels are specialised for, so that the check runs the code that the model will."""

    width: int
    query_heads: int
    key_heads: int
    head_width: int
    rotary_width: int
    scoring: Scoring
    activation: str
    recurrent: tuple[int, int, int, int, int] | None = None
    """Key heads, value heads, their two widths, and the convolution's taps."""


def first_mismatch(kernels: Kernels, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> str | None:
    """The name of a kernel that is wrong, if any is."""
    with torch.no_grad():
        for name, trial in Trials(sizes, device, dtype).by_name().items():
            for found, expected in zip(trial(kernels), trial(Kernels()), strict=True):
                error = (found.float() - expected.float()).norm() if found.shape == expected.shape else torch.inf
                if not error <= _TOLERANCE[dtype] * expected.float().norm():
                    return name
    return None


class Trials:
    """Each gives the same inputs to whichever kernels it is called with, and yields their results."""

    def __init__(self, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> None:
        self._sizes, self._device, self._dtype = sizes, device, dtype
        self._generator = torch.Generator()
        self._packed = PackedBatch(_SEQUENCES, device)
        self._tokens = len(self._packed.tokens)

    def by_name(self) -> dict[str, Callable[[Kernels], list[Tensor]]]:
        trials = [self.linear, self.norm, self.gate, self.softmax, self.attend, self.attend_paged]
        if self._sizes.recurrent:
            trials += [self.convolve, self.delta_rule, self.recurrent_paged]
        return {trial.__name__: self._seeded(trial) for trial in trials}

    def linear(self, kernels: Kernels) -> Iterator[Tensor]:
        width, outputs = self._sizes.width, 50
        weight, bias, up = self._random(outputs, width), self._random(outputs), self._random(outputs, 16)
        weight_int8, scales = (weight * 20).to(torch.int8), self._random(outputs).float() / 20
        for rows in (1, 7, 70):
            x, low, outer = self._random(rows, width), self._random(rows, 16), self._random(rows, outputs)
            for held in (weight, kernels.stored(weight.bfloat16().to(self._dtype))):
                yield kernels.linear(x, held)
                yield kernels.linear(x, held, bias, Update(low, up))
                yield kernels.matmul(outer, held, into=x.clone())
            yield kernels.matmul(low.T, x)
            yield kernels.linear_int8(x, weight_int8, scales)
            yield kernels.add(x, x * x, 0.5)

    def norm(self, kernels: Kernels) -> Iterator[Tensor]:
        sizes = self._sizes
        wide, narrow = self._heads(1, sizes.width), self._heads(sizes.query_heads, sizes.head_width)
        weight, of_head = self._random(sizes.width), Norm(self._random(sizes.head_width), 1e-2, 1.0)
        cases: list[tuple[Tensor, Norm | None, Rotation | None]] = [(wide, Norm(weight, 1e-2), None)]
        if sizes.rotary_width:
            angles = self._random(self._tokens, sizes.rotary_width // 2)
            cases += [(narrow, norm, Rotation(angles.cos(), angles.sin())) for norm in (None, of_head)]
        else:
            cases.append((wide, Norm(weight, 1e-2, bias=self._random(sizes.width)), None))
        for x, norm, rotation in cases:
            yield kernels.norm(x, norm, rotation)
            yield kernels.norm_backward(x, norm, rotation, self._random(*x.shape))

    def gate(self, kernels: Kernels) -> Iterator[Tensor]:
        gates, x = self._heads(3, 44), self._heads(3, 44)
        for activation, other in ((self._sizes.activation, x), (self._sizes.activation, None), ("sigmoid", x)):
            yield kernels.gate(gates * 3, other, activation)
            yield kernels.gate_backward(gates, other, activation, self._random(*x.shape))

    def softmax(self, kernels: Kernels) -> Iterator[Tensor]:
        for scoring in (Scoring(1.0), Scoring(0.5, 8.0)):
            logits = self._random(5, 9001) * 2
            logits[range(5), [0, 17, 4500, 8999, 9000]] = 12
            yield from kernels.softmax_(logits, scoring, 0.7)
            yield logits

    def attend(self, kernels: Kernels) -> Iterator[Tensor]:
        inputs = self._attention_inputs()
        for scoring in self._scorings():
            output, kept = kernels.attend(inputs[0], inputs[1], inputs[2], self._packed, scoring)
            yield output
            yield from kernels.attend_backward(inputs, output, kept, self._packed, scoring, self._random(*output.shape))

    def attend_paged(self, kernels: Kernels) -> Iterator[Tensor]:
        shape = CacheShape(2, self._sizes.key_heads, self._sizes.head_width)
        for scoring in self._scorings():
            for batch, rows in self._passes(shape):
                q, k, v = (tensor[: len(batch.tokens)] for tensor in self._attention_inputs())
                yield kernels.attend_paged(q, k, v, batch, 1, scoring)[:rows]

    def convolve(self, kernels: Kernels) -> Iterator[Tensor]:
        x, weight = self._convolution_inputs()
        yield kernels.convolve(x, weight, self._packed)
        yield kernels.convolve_backward(x, weight, self._packed, self._random(*x.shape))

    def delta_rule(self, kernels: Kernels) -> Iterator[Tensor]:
        inputs = self._delta_inputs()
        log_decay, beta = self._random(2, *inputs[2].shape[:2]).float().sigmoid()
        inputs += [-0.2 * log_decay, beta]
        yield kernels.delta_rule(inputs, self._packed)
        yield from kernels.delta_rule_backward(inputs, self._packed, self._random(*inputs[2].shape))

    def recurrent_paged(self, kernels: Kernels) -> Iterator[Tensor]:
        assert self._sizes.recurrent
        _, heads, key_width, value_width, taps = self._sizes.recurrent
        channels = self._convolution_inputs()[0].shape[1]
        shape = CacheShape(1, 1, 8, 2, (taps - 1) * channels + heads * key_width * value_width)
        for batch, rows in self._passes(shape):
            count, (x, weight) = len(batch.tokens), self._convolution_inputs()
            q, k, v = (tensor[:count] for tensor in self._delta_inputs())
            decay, beta = self._random(count, 2, heads).unbind(1)
            gates = Gates(decay, beta, self._random(heads) - 2, self._random(heads))
            yield kernels.convolve_paged(x[:count], weight, batch, 1)[:rows]
            yield kernels.delta_rule_paged(q, k, v, gates, batch, 1)[:rows]

    def _passes(self, shape: CacheShape) -> Iterator[tuple[PagedBatch, int]]:
        """Three passes over a cache that starts full of NaN, each with the number of rows that are not padding."""
        storage = Storage(shape, self._device, self._dtype)
        for blocks in (2, 4):
            storage.grow(blocks)
            storage.slabs[-1].fill_(torch.nan)
        first, second, third, fourth = (storage.new_state().fill_(torch.nan) for _ in range(4))

        def chunk(start: int, stored: bool, blocks: dict[int, int], source: Tensor | None, target: Tensor) -> Chunk:
            """From `start` to the end of `blocks`, which says how many tokens each holds."""
            table, slots = array("q"), list[int]()
            for block, count in blocks.items():
                table.extend((block, len(slots), count))
                slots += range(block * BLOCK_TOKENS, block * BLOCK_TOKENS + count)
            new = [-1 if stored else slot for slot in slots[start:]]
            return Chunk([1] * len(new), start, table, new, source, target)

        prompts = [chunk(0, False, {3: 16, 0: 16, 4: 5}, None, first), chunk(0, False, {5: 1}, None, second)]
        yield PagedBatch(prompts, storage), 38
        forks = [
            chunk(19, False, {3: 16, 0: 3, 1: 2}, first, third),
            chunk(36, True, {3: 16, 0: 16, 4: 5}, first, fourth),
        ]
        yield PagedBatch([*forks, chunk(1, False, {5: 2}, second, second)], storage), 4
        steps = [
            chunk(21, False, {3: 16, 0: 3, 1: 3}, third, third),
            chunk(37, False, {3: 16, 0: 16, 4: 5, 2: 1}, first, second),
        ]
        yield PagedBatch(steps, storage, rows=4), 2

    def _scorings(self) -> list[Scoring]:
        return [self._sizes.scoring._replace(window=window) for window in (0, 19)]

    def _attention_inputs(self) -> list[Tensor]:
        sizes = self._sizes
        return [self._heads(heads, sizes.head_width) for heads in (sizes.query_heads, sizes.key_heads, sizes.key_heads)]

    def _convolution_inputs(self) -> tuple[Tensor, Tensor]:
        assert self._sizes.recurrent
        key_heads, value_heads, key_width, value_width, taps = self._sizes.recurrent
        channels = 2 * key_heads * key_width + value_heads * value_width
        return self._heads(1, channels)[:, 0], self._random(taps, channels)

    def _delta_inputs(self) -> list[Tensor]:
        assert self._sizes.recurrent
        key_heads, value_heads, key_width, value_width, _ = self._sizes.recurrent
        q, k = (torch.nn.functional.normalize(self._heads(key_heads, key_width), dim=-1) for _ in range(2))
        return [q, k, self._heads(value_heads, value_width)]

    def _heads(self, heads: int, width: int) -> Tensor:
        """A view with gaps, as a part of a projection's output is."""
        return self._random(self._tokens, heads + 1, width + 16)[:, 1:, :width]

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, self._dtype)

    def _seeded(self, trial: Callable[[Kernels], Iterator[Tensor]]) -> Callable[[Kernels], list[Tensor]]:
        def run(kernels: Kernels) -> list[Tensor]:
            self._generator.manual_seed(0)
            return list(trial(kernels))

        return run


def choose_kernels(sizes: Sizes, device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type not in ("cpu", "cuda"):
        return Kernels()
    reason = _why_not(sizes, device, dtype)
    if not reason:
        try:
            return _compiled(device, dtype)
        except BuildError as error:  # the compiler has gone since they were checked
            reason = str(error)
    log.warning("Using plain PyTorch kernels, which are slower, because %s.", reason.rstrip("."))
    return Kernels()


def _compiled(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu":
        return CpuKernels(load_library(dtype), dtype)
    from pawl.model.kernels.cuda.kernels import CudaKernels

    return CudaKernels(device)


@cache
def _why_not(sizes: Sizes, device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cpu" and dtype not in DTYPES:
        return f"there are no compiled ones for {dtype_name(dtype)} on a CPU"
    if device.type == "cuda" and not find_spec("triton"):
        return "Triton is not installed"
    try:
        wrong = first_mismatch(_compiled(device, dtype), sizes, device, dtype)
    except BuildError as error:
        return str(error)
    except Exception as error:  # Triton's compiler and the driver raise errors of many kinds
        if is_out_of_memory(error):
            raise
        return f"the compiled ones failed here ({type(error).__name__}: {str(error).strip().splitlines()[-1:]})"
    return wrong and f"the compiled {wrong} kernel gave a wrong result here. Please report this"
