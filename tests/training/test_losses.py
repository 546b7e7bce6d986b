from typing import get_args

import pytest
import torch

from pawl.config.schema import LossType, TrainConfig
from pawl.training import losses


def inputs(ratios, advantages):
    logp = torch.full((len(ratios),), -1.0, requires_grad=True)
    old = logp.detach() - torch.tensor(ratios).log()
    episode = torch.arange(len(ratios))
    return losses.LossInputs(logp, old, old, None, torch.tensor(advantages), episode, torch.ones(len(ratios)))


def test_every_loss_type_has_a_loss():
    assert set(losses.LOSSES) == set(get_args(LossType))


def test_the_clip_removes_the_gradient_only_where_the_ratio_has_gone_far_enough_and_says_where():
    ratio = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1], requires_grad=True)
    values, metrics = losses.clipped(ratio, torch.tensor([1.0, -1.0, 1.0, -1.0, 2.0]), TrainConfig(epsilon_high=0.3))
    values.sum().backward()
    assert values.tolist() == pytest.approx([-1.3, 1.5, -0.5, 0.8, -2.2])
    assert ratio.grad.tolist() == [0, 1, -1, 0, -2]
    assert metrics["clip_fraction"].tolist() == [True, False, False, True, False]


def test_cispo_caps_the_weight_and_keeps_the_gradient():
    given = inputs([2.0, 9.0], [1.0, 1.0])
    values, metrics = losses.cispo(given, TrainConfig())
    values.sum().backward()
    assert given.logp.grad.tolist() == pytest.approx([-2, -5])
    assert metrics["clip_fraction"].tolist() == [False, True]


def test_the_sft_loss_is_a_mean_over_the_whole_step():
    assert losses.sft_loss(torch.tensor([-1.0, -2.0]), losses.Totals(3, 6, 100)).value == 0.5


def test_the_mismatch_weight_is_capped():
    weights = losses.mismatch_weight(torch.tensor([0.2, 0.9]).log(), torch.tensor([0.4, 0.1]).log())
    assert weights.tolist() == pytest.approx([0.5, 3])
