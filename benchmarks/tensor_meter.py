"""The peak memory that tensors would take on a GPU, found on a CPU by running all of the code but its arithmetic."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pawl.model import logprobs
from pawl.model.policy import Policy

_COSTLY = ("mm", "bmm", "matmul", "linear", "gemm_4bit", "gemv_4bit", "dequantize_4bit")


class TensorMeter(TorchDispatchMode):
    """Counts the tensors made under it while they live. Products give zeros of the right shape."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._now = 0

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        name, inputs = operator.overloadpacket.__name__, (arguments, options or {})
        if name == "addmm_":
            return arguments[0]
        if name in _COSTLY:
            shapes, keywords = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), inputs)
            result = tree_map_only(
                torch.Tensor, lambda t: torch.zeros_like(t, device="cpu"), operator(*shapes, **keywords)
            )
        else:
            result = operator(*arguments, **options or {})
        if "empty" in name:  # for a kernel that will not run
            result.zero_()
        given = {leaf.untyped_storage() for leaf in tree_leaves(inputs) if torch.is_tensor(leaf)}
        for storage in {leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)} - given:
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._now += size
        self.peak = max(self.peak, self._now)


@contextmanager
def as_on_a_gpu(model) -> Iterator[Policy]:
    """A policy on the CUDA kernels, which make their tensors and are then not launched."""
    from triton.runtime.jit import JITFunction

    from pawl.model.kernels.cuda.kernels import CudaKernels

    logits = logprobs.chunk_logits(on_cpu=False)
    with (
        patch.object(JITFunction, "run", lambda *_, **__: None),
        patch.object(logprobs, "chunk_logits", lambda on_cpu: logits),
        patch.object(Policy, "_agrees", lambda *_: True),
    ):
        yield Policy(model, CudaKernels(model.device))
