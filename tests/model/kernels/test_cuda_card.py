"""What only a real card can show: the compiled kernels' results, in bfloat16 too, at real models' sizes."""

import pytest
import torch

pytest.importorskip("triton")

from pawl.model.kernels.check import first_mismatch
from pawl.model.kernels.cuda.kernels import CudaKernels
from pawl.model.kernels.plain import Kernels
from pawl.model.policy import Policy
from tests import tiny
from tests.model.kernels.test_cuda_compiled import MODELS
from tests.model.kernels.test_cuda_interpreted import training_step

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]
CARD = torch.device("cuda")


@pytest.mark.parametrize("name", ["qwen3-4b", "qwen3.5-4b"])
@pytest.mark.parametrize("is_turing", [False, True], ids=["own tiles", "a T4's tiles"])
def test_every_kernel_gives_what_the_plain_one_does(name, is_turing):
    is_half = is_turing or torch.cuda.get_device_capability()[0] < 8
    kernels = CudaKernels(CARD, (7, 5) if is_turing else None)
    assert first_mismatch(kernels, MODELS[name], CARD, torch.float16 if is_half else torch.bfloat16) is None


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "qwen3_5_text"])
def test_long_branches_get_the_gradients_of_the_plain_kernels(architecture):
    compiled, plain = Policy(tiny.model(architecture).cuda()), Policy(tiny.model(architecture).cuda(), Kernels())
    tokens = torch.randint(4, tiny.VOCABULARY, (5, 400), generator=torch.Generator().manual_seed(0)).tolist()
    turns = [tiny.turn(tokens[0][:150], answer[: 90 * number]) for number, answer in enumerate(tokens[1:], 1)]
    adapter = tiny.adapter(plain.model)
    assert compiled.kernels.name.startswith("Triton")
    found, expected = training_step(compiled, turns, adapter), training_step(plain, turns, adapter)
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=5e-3)
