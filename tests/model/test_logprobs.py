from types import SimpleNamespace

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from pawl.model import logprobs as module
from pawl.model.kernels.cpu.kernels import CpuKernels, load_library
from pawl.model.kernels.operands import Scoring
from pawl.model.kernels.plain import Kernels
from pawl.model.linear import Dense
from pawl.model.logprobs import Head


def head_of(weight, bias=None, scale=1.0, softcap=0.0, is_compiled=False):
    kernels = CpuKernels(load_library(weight.dtype), weight.dtype) if is_compiled else Kernels()
    return Head(Dense(SimpleNamespace(weight=weight, bias=bias), kernels), Scoring(scale, softcap))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_chunks_and_shared_positions_give_the_values_and_gradients_of_autograd(is_compiled, monkeypatch):
    monkeypatch.setattr(module, "chunk_logits", lambda on_cpu: 3 * 50)
    torch.manual_seed(0)
    weight, bias, hidden = torch.randn(50, 8), torch.randn(50), torch.randn(20, 8, requires_grad=True)
    positions, targets, outer = torch.randint(20, (40,)), torch.randint(50, (40,)), torch.randn(40)
    expected = (4 * torch.tanh((hidden @ weight.T + bias) * 0.5 / 4) / 0.7).log_softmax(-1)[positions, targets]
    found = head_of(weight, bias, 0.5, 4.0, is_compiled).logprobs(hidden, positions, targets, 0.7)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(values, hidden, outer)[0] for values in (found, expected)))


def test_logits_exist_a_chunk_at_a_time_and_none_are_kept_for_the_backward_pass():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, operator, _, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
            return result

    hidden, head = torch.randn(400, 4, requires_grad=True), head_of(torch.randn(152_000, 4))
    kept = []
    with Sizes() as sizes, saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda same: same):
        head.logprobs(hidden, torch.arange(400), torch.arange(400), 1.0).sum().backward()
    assert 152_000 < sizes.largest <= 2**24 < 400 * 152_000
    assert sum(kept) < 152_000


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_confident_token_s_gradient_survives_sixteen_bits(is_compiled):
    torch.manual_seed(0)
    weight = torch.randn(100, 64).bfloat16()

    def gradient(dtype):
        hidden = (weight[:1] * 0.15).to(dtype).requires_grad_()
        logprob = head_of(weight.to(dtype), is_compiled=is_compiled).logprobs(
            hidden, torch.tensor([0]), torch.tensor([0]), 1.0
        )
        assert logprob > -0.02
        return torch.autograd.grad(logprob, hidden)[0].float()

    assert (gradient(torch.bfloat16) - gradient(torch.float32)).norm() < 0.05 * gradient(torch.float32).norm()
