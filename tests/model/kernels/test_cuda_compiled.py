"""Each launch that real models make is compiled for real cards, which takes no driver."""

import re
import subprocess
from array import array
from typing import NamedTuple

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from pawl.model.kernels.check import Sizes
from pawl.model.kernels.operands import (
    CacheShape,
    Chunk,
    Gates,
    Norm,
    PackedBatch,
    PagedBatch,
    Rotation,
    Scoring,
    Storage,
)
from tests.model.kernels.interpreted import kernels_for, recorded

CPU = torch.device("cpu")
SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}
"""For one program. An A100 has more, but the A10, L4 and RTX 4090 get the same tiles."""
MOST_SPILLED = 128
MODELS = {
    "qwen3-4b": Sizes(2560, 32, 8, 128, 128, Scoring(0.088), "silu"),
    "qwen3.5-4b": Sizes(2560, 16, 4, 256, 64, Scoring(0.0625), "silu", (16, 32, 128, 128, 4)),
    "gemma2-9b": Sizes(3584, 16, 8, 256, 256, Scoring(0.0625, 50.0, 4096), "gelu_pytorch_tanh"),
    "phi3-mini": Sizes(3072, 32, 32, 96, 96, Scoring(0.102, window=2047), "silu"),
    "smollm2": Sizes(576, 9, 3, 64, 64, Scoring(0.125), "silu"),
}


class Built(NamedTuple):
    name: str
    shared: int
    registers: int
    spilled: int
    """Bytes for each thread."""
    ptx: str


def launches(calls, capability, *arguments):
    with recorded() as found:
        calls(kernels_for(divmod(capability, 10), processors=100), *arguments)
    return found


def source(launch, capability):
    """What Triton's own launcher would compile, specialised in the same way."""
    kernel, _, arguments, settings = launch
    backend = make_backend(GPUTarget("cuda", capability, 32))
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *rest = kernel._pack_args(backend, settings, *bind(*arguments, **settings))
    return ASTSource(kernel, *rest), backend.target, vars(options)


def build(launch, capability):
    compiled = triton.compile(*source(launch, capability))
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", compiled.metadata_group[f"{compiled.name}.cubin"]]
    usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return Built(compiled.name, compiled.metadata.shared, *map(int, usage.groups()), compiled.asm["ptx"])


def projected(sizes, dtype, tokens):
    """Queries, keys and values, as parts of one product."""
    heads = [sizes.query_heads, sizes.key_heads, sizes.key_heads]
    return list(torch.empty(tokens, sum(heads), sizes.head_width, dtype=dtype).split(heads, dim=1))


def paged_batches(sizes, dtype, tokens):
    """A graph's, and a prompt's."""
    storage = Storage(CacheShape(2, sizes.key_heads, sizes.head_width, 2, 2**16), CPU, dtype)
    storage.grow(1)
    prompt = Chunk([1] * tokens, 0, array("q", (0, 0, 16)), [-1] * tokens)
    return PagedBatch([], storage, tokens), PagedBatch([prompt], storage)


def elementwise(kernels, sizes, dtype, tokens=48):
    hidden, q = torch.empty(tokens, 1, sizes.width, dtype=dtype), projected(sizes, dtype, tokens)[0]
    rotation = Rotation(*(torch.empty(tokens, sizes.rotary_width // 2, dtype=dtype) for _ in range(2)))
    for x, turn in ((hidden, None), (q, rotation)):
        norm = Norm(x.new_empty(x.shape[2]), 1e-6)
        kernels.norm_backward(x, norm, turn, kernels.norm(x, norm, turn))
    gates, x = torch.empty(tokens, 2, 4 * sizes.width, dtype=dtype).split(1, dim=1)
    kernels.gate_backward(gates, x, sizes.activation, kernels.gate(gates, x, sizes.activation))
    kernels.softmax_(torch.empty(tokens, 262144, dtype=dtype), Scoring(1.0, sizes.scoring.softcap), 1.0)


def int8(kernels, sizes, dtype):
    weight, scales = torch.empty(sizes.width, 4 * sizes.width, dtype=torch.int8), torch.empty(sizes.width)
    for rows in (16, 64) if kernels._card.has_tensor_cores_for(dtype) else (4, 8, 16):
        kernels.linear_int8(torch.empty(rows, weight.shape[1], dtype=dtype), weight, scales)


def training(kernels, sizes, dtype, tokens=48):
    inputs, batch = projected(sizes, dtype, tokens), PackedBatch([tuple(range(tokens))], CPU)
    output, kept = kernels.attend(*inputs, batch, sizes.scoring)
    kernels.attend_backward(inputs, output, kept, batch, sizes.scoring, output)


def sampling(kernels, sizes, dtype, tokens=48):
    for batch in paged_batches(sizes, dtype, tokens):
        kernels.attend_paged(*projected(sizes, dtype, tokens), batch, tokens % 2, sizes.scoring)


def recurrent(kernels, sizes, dtype, tokens=48):
    key_heads, heads, width, _, taps = sizes.recurrent
    x = torch.empty(tokens, (2 * key_heads + heads) * width, dtype=dtype)
    gates = Gates(*x.new_empty(tokens, 2, heads).unbind(1), x.new_empty(heads), x.new_empty(heads))
    for batch in paged_batches(sizes, dtype, tokens):
        mixed = kernels.convolve_paged(x, x.new_empty(taps, x.shape[1]), batch, tokens % 2)
        q, k, v = mixed.unflatten(1, (-1, width)).split([key_heads, key_heads, heads], dim=1)
        kernels.delta_rule_paged(q, k, v, gates, batch, tokens % 2)


def check_limits(calls, name, capability, dtype):
    built = [build(launch, capability) for launch in launches(calls, capability, MODELS[name], dtype)]
    over = [one[:4] for one in built if one.shared > SHARED_MEMORY[capability] or one.spilled > MOST_SPILLED]
    assert not over
    return built


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("calls", "name"),
    [(calls, "qwen3-4b") for calls in (elementwise, int8, training, sampling)]
    + [(calls, "qwen3.5-4b") for calls in (training, sampling, recurrent)],
)
def test_a_model_s_kernels_fit_the_card_and_multiply_on_tensor_cores(calls, name, capability):
    built = check_limits(calls, name, capability, torch.bfloat16 if capability >= 80 else torch.float16)
    assert bool(built) == ((calls, capability) != (training, 75))  # a T4 trains through SDPA
    products = [one for one in built if one.name in ("_attend", "_forward", "_to_queries", "_to_keys", "_multiply")]
    assert capability == 75 or all("mma" in one.ptx for one in products)


@pytest.mark.parametrize("calls", [elementwise, training, sampling, recurrent])
def test_another_number_of_tokens_compiles_nothing_more(calls):
    def variants(tokens):
        found = launches(calls, 80, MODELS["qwen3.5-4b"], torch.bfloat16, tokens)
        return {source(launch, 80)[0].hash() for launch in found}

    assert variants(17) | variants(32) | variants(47) <= variants(48)
