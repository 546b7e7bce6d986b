"""A base held in 4 or 8 bits.

`bitsandbytes` stores the weights, but its layers' own forward passes are not used. The 8-bit one also rounds the
activations, in a way that depends on what else is in the batch, so sampler and trainer would disagree. On some CPUs the
4-bit one repacks itself for a kernel that has no gradient. Here a layer is exactly a product with its dequantised
weight, which is also what a merge starts from.
"""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from pawl.errors import InputError
from pawl.model.kernels.autograd import paired
from pawl.model.kernels.operands import Update
from pawl.model.kernels.plain import Kernels

Bits = Literal["4bit", "8bit"]

BYTES_PER_WEIGHT = {"4bit": 0.5 + 4 / 64, "8bit": 1.0}  # 4-bit weights have a float32 scale for every 64


def bits_of(config: Any) -> Bits | None:
    """How a model with this config is held."""
    scheme = _scheme(config)
    if not scheme:
        return None
    if scheme.get("load_in_4bit") or scheme.get("load_in_8bit"):
        return "4bit" if scheme.get("load_in_4bit") else "8bit"
    cause = f"This model is published in {scheme.get('quant_method')} form, which pawl cannot train through."
    raise InputError(f"{cause} Name the original model, and set model.quantize.", "model.name")


def scheme_for(config: Any, wanted: Bits | None) -> BitsAndBytesConfig | None:
    """What to quantise with while loading. None if nothing is wanted, or if the model is published that way."""
    published = bits_of(config)
    if published and wanted not in (None, published):
        fix = "Remove this setting, or name the original model."
        raise InputError(f"This model is published in {published}, so it cannot be {wanted}. {fix}", "model.quantize")
    if (published or wanted) and not find_spec("bitsandbytes"):
        cause = f"A {published or wanted} base needs bitsandbytes: pip install 'pawl-rl[quantize]'"
        raise InputError(cause, "model.name" if published else "model.quantize")
    if published or not wanted:
        return None
    # The scales are not quantised in their turn. Devices round them differently, and a merge is made on the CPU.
    return BitsAndBytesConfig(load_in_4bit=wanted == "4bit", load_in_8bit=wanted == "8bit", bnb_4bit_quant_type="nf4")


def quantized_layers(model: Any) -> dict[str, Any]:
    """By path. For a meta model, those that loading will quantise."""
    if not bits_of(model.config):
        return {}
    if model.device.type != "meta":
        return {path: layer for path, layer in model.named_modules() if is_quantized(layer)}
    skipped, head = _scheme(model.config).get("llm_int8_skip_modules"), model.get_output_embeddings()
    return {
        path: layer
        for path, layer in model.named_modules()
        if type(layer) in (nn.Linear, Conv1D) and layer is not head and should_convert_module(path, skipped)
    }


def cast_the_rest(model: Any, dtype: torch.dtype) -> None:
    """In a model published quantised, `transformers` leaves the other weights as stored, whatever it was asked for."""
    stored, narrow = model.dtype, {layer.weight for layer in quantized_layers(model).values()}
    for parameter in model.parameters():
        if parameter.dtype == stored and parameter not in narrow:
            parameter.data = parameter.data.to(dtype)


def is_quantized(layer: Any) -> bool:
    return hasattr(layer, "source_cls")


class QuantizedLinear:
    """A `bitsandbytes` layer's product. The backward pass dequantises again, so no wide weight is kept."""

    def __init__(self, layer: Any, dtype: torch.dtype, kernels: Kernels) -> None:
        import bitsandbytes

        self._library: Any = bitsandbytes
        self._layer, self._dtype, self._kernels = layer, dtype, kernels
        self._state = getattr(layer.weight, "quant_state", None)
        if self._state is None:
            self._scales = layer.weight.SCB.float() / 127
        else:
            self._state.dtype = dtype  # a published model names the one that it was quantised from

    def __call__(self, x: Tensor) -> Tensor:
        """As the layer's own `forward`."""
        output = paired(self.forward, lambda _, outer: [self.backward(outer)], x.reshape(-1, x.shape[-1]))
        return output.unflatten(0, x.shape[:-1])

    def forward(self, x: Tensor, update: Update | None = None) -> Tensor:
        weight, bias = self._layer.weight.data, self._layer.bias
        if self._state is not None:  # on a GPU both have a fused kernel for the few rows of a decoding step
            output = self._library.matmul_4bit(x, weight.t(), self._state, bias=bias)
        else:
            output = self._kernels.linear_int8(x, weight, self._scales)
            if bias is not None:
                output += bias
        return output if update is None else output.addmm_(update.low, update.up.T)

    def backward(self, outer: Tensor) -> Tensor:
        return outer @ self.weight().to(outer.dtype)

    def weight(self) -> Tensor:
        """[outputs, inputs]."""
        if self._state is not None:
            return self._library.functional.dequantize_4bit(self._layer.weight.data, self._state)
        return self._kernels.dequantize_int8(self._layer.weight.data, self._scales, self._dtype)


def take_over(model: Any) -> None:
    """Call this before the model's first forward pass."""
    for path, layer in quantized_layers(model).items():
        if layer is model.get_output_embeddings():  # the head reads single rows of its weight
            model.set_submodule(path, _widened(layer, model.dtype))
        else:
            layer.forward = QuantizedLinear(layer, model.dtype, Kernels())


def dequantize(model: Any) -> None:
    """Make `model` an ordinary one that computes the same. `transformers`' own method would transpose GPT-2."""
    dtype = model.dtype
    for path in list(quantized_layers(model)):
        model.set_submodule(path, _widened(model.get_submodule(path), dtype))
    model.hf_quantizer.remove_quantization_config(model)
    vars(model.config.get_text_config()).pop("quantization_config", None)


def _widened(layer: Any, dtype: torch.dtype) -> nn.Module:
    weight, is_transposed = QuantizedLinear(layer, dtype, Kernels()).weight(), layer.source_cls is Conv1D
    with torch.device("meta"):
        plain: Any = Conv1D(*weight.shape) if is_transposed else nn.Linear(*weight.T.shape)
    plain.weight = nn.Parameter(weight.T.contiguous() if is_transposed else weight, requires_grad=False)
    plain.bias = layer.bias
    return plain


def _scheme(config: Any) -> Mapping[str, Any]:
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    scheme: Any = next(filter(None, found), {})
    return scheme if isinstance(scheme, Mapping) else scheme.to_dict()
