"""The Triton kernels behind the kernels' interface. Products of unquantised weights are left to cuBLAS."""

import torch
from torch import Tensor

from pawl.model.kernels.cuda import fla, graphs, int8, paged_attention, recurrent, trie_attention
from pawl.model.kernels.cuda.gate import gate
from pawl.model.kernels.cuda.launch import Card, mend_interpreter
from pawl.model.kernels.cuda.norm import normalise
from pawl.model.kernels.cuda.softmax import softmax_
from pawl.model.kernels.operands import COMPILED_ACTIVATIONS, Gates, Norm, Pass, Rotation, Scoring
from pawl.model.kernels.plain import Kernels
from pawl.model.packed import PackedBatch
from pawl.model.paged import PagedBatch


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
        self._graphs = graphs.Graphs(device) if is_card else None
        self._trains_through_sdpa = not self._card.has_tensor_cores_for(torch.float16)
        self._has_fla = is_card and fla.is_usable(self._card)
        self.name = "Triton"
        if self._trains_through_sdpa:
            self.name += ", with SDPA for attention in training"
        if self._has_fla:
            self.name += ", with flash-linear-attention for 16-bit linear attention in training"

    def capture(self, run: Pass) -> Pass:
        return self._graphs.capture(run) if self._graphs else run

    def bucket(self, rows: int) -> int:
        return graphs.bucket(rows)

    def linear_int8(self, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        if len(x) > int8.most_rows(self._card, x.dtype):
            return super().linear_int8(x, weight, scales)
        return int8.linear(self._card, x, weight, scales)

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
        return paged_attention.attend(self._card, q, k, v, batch, layer, scoring)

    def convolve_paged(self, x: Tensor, weight: Tensor, batch: PagedBatch, layer: int) -> Tensor:
        return recurrent.convolve(x, weight, batch, layer)

    def delta_rule_paged(self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, batch: PagedBatch, layer: int) -> Tensor:
        return recurrent.delta_rule(q, k, v, gates, batch, layer)

    def scan(self, inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        if self._has_fla and fla.suits(inputs[1], inputs[2]):
            return fla.scan(inputs, state)
        return super().scan(inputs, state)
