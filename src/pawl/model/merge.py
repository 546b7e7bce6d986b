"""Folding an adapter into the base's weights, without letting rounding undo the training.

An RL update is often smaller than the gap between neighbouring 16-bit numbers. Merged naively, most of it rounds away
and what is served is the base model again.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from pawl.errors import RunError
from pawl.model.hardware import dtype_name
from pawl.model.linear import PlainProjection, applying
from pawl.model.lora import BASE, Adapter, weight_of
from pawl.types import Tokens

MAX_LOSS = 0.05
"""How far the merged model's predictions may be from the adapter's, as a share of the adapter's whole effect."""
_FLOAT32_NOISE = 1e-4


@torch.no_grad()
def merge(model: Any, adapter: Adapter, sample: Tokens, *dtypes: torch.dtype) -> None:
    """Merge into `model`, which is on the CPU, in the first of `dtypes` that keeps the update.

    The result is compared with the unmerged adapter on `sample`. By default, the model's own dtype is tried and then
    float32.
    """
    before, wanted = _predictions(model, BASE, sample), _predictions(model, adapter, sample)
    effect = _distance(wanted, before)
    # Not buffers: RoPE's frequencies have to stay in float32.
    own, originals = model.dtype, {parameter: parameter.data for parameter in model.parameters()}
    for attempt in dict.fromkeys(dtypes or (own, torch.float32)):
        for parameter, original in originals.items():
            parameter.data = original if attempt == own else original.to(attempt)
        for path, lora in adapter.items():
            layer = model.get_submodule(path)
            layer.weight.data = originals[layer.weight].to(torch.float32, copy=True)
            weight_of(layer).addmm_(lora.up, lora.down, alpha=lora.scale)
            layer.weight.data = layer.weight.data.to(attempt)
        error = _distance(_predictions(model, BASE, sample), wanted)
        if error <= MAX_LOSS * effect + (_FLOAT32_NOISE if attempt == torch.float32 else 0):
            return
    raise RunError(
        f"Merged in {dtype_name(attempt)}, the model differs from the adapter by {error:.2g}, where training changed "
        f"{effect:.2g}, so it was not written. Export it in float32, or serve the adapter itself."
    )


def _distance(first: Tensor, second: Tensor) -> float:
    """The total variation between two models' next-token distributions, averaged over positions."""
    return (first - second).abs().sum(dim=-1).mean().item() / 2


def _predictions(model: Any, adapter: Adapter, sample: Tokens) -> Tensor:
    """Computed in float32 whatever the weights are stored in, so that only their rounding shows."""
    layers = {path: model.get_submodule(path) for path in adapter}
    with ExitStack() as stack:
        projections = [PlainProjection(path, layer) for path, layer in layers.items()]
        stack.enter_context(applying(projections, [one.factors_of(adapter, torch.float32) for one in projections]))
        for layer in layers.values():
            stack.callback(delattr, layer, "forward")
        for part in _parts(model):
            stack.enter_context(_in_float32(part))
        return model(input_ids=torch.tensor([sample]), use_cache=False).logits[0].softmax(dim=-1)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The decoder's blocks, and the layers outside them."""
    if isinstance(module, GradientCheckpointingLayer) or any(True for _ in module.parameters(recurse=False)):
        yield module
    else:
        for child in module.children():
            yield from _parts(child)


@contextmanager
def _in_float32(part: nn.Module) -> Iterator[None]:
    """Widen `part` only while it runs: a whole model in float32 may not fit."""
    stored = [(parameter, parameter.data) for parameter in part.parameters()]

    def widen(*_: Any) -> None:
        for parameter, data in stored:
            parameter.data = data.float()

    def restore(*_: Any) -> None:
        for parameter, data in stored:
            parameter.data = data

    with part.register_forward_pre_hook(widen), part.register_forward_hook(restore):
        yield
