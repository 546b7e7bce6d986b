"""The peak memory that tensors would take on a GPU, found on a CPU by running all of the code but its arithmetic."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pawl.model import attention, head, tiles
from pawl.sampling.stride import Pace

_COSTLY = ("mm", "bmm", "matmul", "linear", "gemm_4bit", "gemv_4bit", "dequantize_4bit")


class TensorMeter(TorchDispatchMode):
    """Counts the tensors made under it while they live. Products and attention give zeros of the right shape."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._now = 0

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        name, inputs = operator.overloadpacket.__name__, (arguments, options or {})
        if name == "addmm_":
            return arguments[0]
        if name in _COSTLY or "scaled_dot_product" in name:
            shapes, keywords = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), inputs)
            result = tree_map_only(
                torch.Tensor, lambda t: torch.zeros_like(t, device="cpu"), operator(*shapes, **keywords)
            )
        else:
            result = operator(*arguments, **options or {})
        given = {leaf.untyped_storage() for leaf in tree_leaves(inputs) if torch.is_tensor(leaf)}
        for storage in {leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)} - given:
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._now += size
        self.peak = max(self.peak, self._now)


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Wherever pawl chooses by the device in a way that changes memory."""
    pace, logits = Pace.on(torch.device("cuda")), head.chunk_logits(on_cpu=False)
    with (
        patch("pawl.model.layout.CPU", tiles.GPU),
        patch.object(Pace, "on", lambda device: pace),
        patch.object(head, "chunk_logits", lambda on_cpu: logits),
        patch.object(attention, "_by_products", lambda scale, softcap, *rest: attention._fused(scale, *rest)),
    ):
        yield
