import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pawl.model.kernels.check import Sizes, _why_not, first_mismatch
from pawl.model.kernels.cpu.kernels import DTYPES, SOURCES, CpuKernels, load_library
from pawl.model.kernels.operands import Scoring, Update
from pawl.model.kernels.plain import Kernels
from pawl.model.policy import Policy
from tests import tiny

CPU = torch.device("cpu")
SIZES = {
    "Qwen3.5": Sizes(512, 4, 1, 256, 64, Scoring(0.06), "silu", (2, 4, 128, 128, 4)),
    "Gemma 2": Sizes(576, 9, 3, 64, 64, Scoring(0.1, 2.0), "gelu_pytorch_tanh"),
    "odd": Sizes(50, 5, 5, 10, 0, Scoring(0.3), "relu", (1, 3, 6, 21, 2)),
}


def kernels_for(dtype):
    return CpuKernels(load_library(dtype), dtype)


@pytest.fixture
def fresh_choice():
    _why_not.cache_clear()
    yield
    _why_not.cache_clear()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SIZES)
def test_every_kernel_gives_what_the_plain_one_does(name, dtype):
    assert first_mismatch(kernels_for(dtype), SIZES[name], CPU, dtype) is None


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_so_do_those_for_the_vectors_of_arm_avx2_and_avx512(lanes):
    """The compiler lowers vectors of any size to what this processor has."""
    kernels = CpuKernels(load_library(torch.float32, [f"-DLANES={lanes}", "-O1"]), torch.float32)
    assert first_mismatch(kernels, SIZES["odd"], CPU, torch.float32) is None


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
def test_a_processor_with_bfloat16_instructions_gets_them():
    command = ["cc", "-O1", "-march=cooperlake", "-DBFLOAT16", "-S", "-o", "-", SOURCES / "linear.c"]
    assert "vdpbf16ps" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_code_around_those_instructions_is_right_on_a_processor_without_them(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "immintrin.h").write_text("""
        typedef words __m512bh;
        INLINE vector _mm512_dpbf16_ps(vector sums, words a, words b) {
          return sums + (vector)(a << 16) * (vector)(b << 16) + (vector)(a >> 16 << 16) * (vector)(b >> 16 << 16);
        }""")
    flags = ["-DLANES=16", "-D__AVX512BF16__", f"-I{tmp_path}", "-O1"]
    kernels = CpuKernels(load_library(torch.bfloat16, flags), torch.bfloat16)
    assert first_mismatch(kernels, SIZES["Gemma 2"], CPU, torch.bfloat16) is None


@pytest.mark.parametrize(
    "shape", [(0, 5, 3), (1, 1, 1), (17, 200, 33), (64, 97, 576), (65, 16, 1000), (200, 450, 800), (300, 5, 3)]
)
def test_products_of_any_shape_are_right_and_the_same_on_any_number_of_threads(shape):
    (rows, outputs, inputs), kernels, threads = shape, kernels_for(torch.float32), torch.get_num_threads()
    torch.manual_seed(0)
    x, weight, outer = torch.randn(rows, inputs), torch.randn(outputs, inputs).bfloat16(), torch.randn(rows, outputs)
    update = Update(torch.randn(rows, 32), torch.randn(outputs, 32))

    def products(kernels):
        return kernels.linear(x, weight, None, update), kernels.matmul(outer, weight), kernels.matmul(outer.T, x)

    try:
        torch.set_num_threads(3)
        on_three = products(kernels)
        torch.set_num_threads(1)
        torch.testing.assert_close(products(kernels), on_three, atol=0, rtol=0)
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(on_three, products(Kernels()), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("outputs", "inputs"), [(16, 32), (208, 576), (97, 576), (48, 40)])
@pytest.mark.parametrize("rank", [0, 16, 48])
def test_a_token_s_product_in_bfloat16_is_right_and_the_same_in_any_batch(outputs, inputs, rank):
    """Where there are matrix units, the first two shapes use them."""
    kernels = kernels_for(torch.bfloat16)
    torch.manual_seed(0)
    shapes = (37, inputs), (outputs, inputs), (outputs,), (37, rank), (outputs, rank)
    x, weight, bias, low, up = (torch.randn(shape).bfloat16() for shape in shapes)

    def product(rows):
        return kernels.linear(x[rows], weight, bias, Update(low[rows], up) if rank else None)

    exact = x.float() @ weight.float().T + low.float() @ up.float().T + bias
    torch.testing.assert_close(product(slice(None)).float(), exact, atol=1e-3, rtol=2**-8)
    for rows in (slice(5, 6), slice(16), slice(20, 37)):
        assert torch.equal(product(rows), product(slice(None))[rows])


def test_only_a_weight_that_loses_nothing_is_narrowed():
    weight = torch.randn(3000, 8).bfloat16().float()
    assert kernels_for(torch.float32).stored(weight).dtype == torch.bfloat16
    weight[-1, -1] += 1e-5
    assert kernels_for(torch.float32).stored(weight) is weight


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-cc", "there is no C compiler"), ("false", "false failed")])
def test_without_a_compiler_the_plain_kernels_run_and_say_why(compiler, cause, fresh_choice, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    policy = Policy(tiny.model())
    assert policy.fast and policy.kernels.name == "plain PyTorch"
    assert f"slower, because {cause}" in caplog.text


def test_a_kernel_that_is_wrong_here_is_not_used(fresh_choice, monkeypatch, caplog):
    monkeypatch.setattr(CpuKernels, "norm_backward", lambda self, x, norm, rotation, outer: outer)
    assert Policy(tiny.model()).kernels.name == "plain PyTorch"
    assert "the compiled norm kernel gave a wrong result" in caplog.text


def test_another_process_compiles_nothing():
    library = load_library(torch.float32)._name
    written = Path(library).stat().st_mtime_ns
    code = "import torch; from pawl.model.kernels.cpu.kernels import *; print(load_library(torch.float32)._name)"
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert found.strip() == library and Path(library).stat().st_mtime_ns == written
