import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from pawl.model import head as module
from pawl.model.frozen import FrozenLinear
from pawl.model.head import Head


def test_chunks_and_shared_positions_give_the_values_and_gradients_of_autograd(monkeypatch):
    monkeypatch.setattr(module, "chunk_logits", lambda on_cpu: 3 * 50)
    torch.manual_seed(0)
    weight, bias, hidden = torch.randn(50, 8), torch.randn(50), torch.randn(20, 8, requires_grad=True)
    positions, targets, outer = torch.randint(20, (40,)), torch.randint(50, (40,)), torch.randn(40)
    expected = (4 * torch.tanh((hidden @ weight.T + bias) * 0.5 / 4) / 0.7).log_softmax(-1)[positions, targets]
    found = Head(FrozenLinear(weight, bias), scale=0.5, softcap=4.0).logprobs(hidden, positions, targets, 0.7)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(values, hidden, outer)[0] for values in (found, expected)))


def test_logits_exist_a_chunk_at_a_time_and_none_are_kept_for_the_backward_pass():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, operator, _, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
            return result

    hidden, head = torch.randn(400, 4, requires_grad=True), Head(FrozenLinear(torch.randn(152_000, 4), None), 1.0, None)
    kept = []
    with Sizes() as sizes, saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda same: same):
        head.logprobs(hidden, torch.arange(400), torch.arange(400), 1.0).sum().backward()
    assert 152_000 < sizes.largest <= 2**23 < 400 * 152_000
    assert sum(kept) < 152_000


def test_a_confident_token_s_gradient_survives_sixteen_bits():
    torch.manual_seed(0)
    weight = torch.randn(100, 64).bfloat16()

    def gradient(dtype):
        hidden = (weight[:1] * 0.15).to(dtype).requires_grad_()
        logprob = Head(FrozenLinear(weight.to(dtype), None), 1.0, None).logprobs(
            hidden, torch.tensor([0]), torch.tensor([0]), 1.0
        )
        assert logprob > -0.02
        return torch.autograd.grad(logprob, hidden)[0].float()

    assert (gradient(torch.bfloat16) - gradient(torch.float32)).norm() < 0.05 * gradient(torch.float32).norm()
