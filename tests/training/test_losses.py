import pytest
import torch

from pawl.training import losses


def test_the_clip_removes_the_gradient_only_where_the_ratio_has_gone_far_enough():
    ratio = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1], requires_grad=True)
    values = losses.clipped(ratio, torch.tensor([1.0, -1.0, 1.0, -1.0, 2.0]), below=0.2, above=0.3)
    values.sum().backward()
    assert values.tolist() == pytest.approx([-1.3, 1.5, -0.5, 0.8, -2.2])
    assert ratio.grad.tolist() == [0, 1, -1, 0, -2]


def test_cispo_caps_the_weight_and_keeps_the_gradient():
    logp = torch.tensor([-1.0, -1.0], requires_grad=True)
    losses.cispo(logp, torch.tensor([2.0, 9.0]).log(), torch.ones(2), cap=5).sum().backward()
    assert logp.grad.tolist() == pytest.approx([-2, -5])


def test_the_mismatch_weight_is_capped():
    assert losses.mismatch_weight(
        torch.tensor([0.2, 0.9]).log(), torch.tensor([0.4, 0.1]).log()
    ).tolist() == pytest.approx([0.5, 3])
