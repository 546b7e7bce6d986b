import math

import pytest
import torch

import pawl
from pawl.config.schema import TrainConfig
from pawl.model.lora import copy_adapter, tensors
from pawl.model.policy import Policy
from pawl.training.losses import kl
from pawl.training.packing import Example
from pawl.training.step_size import HIGHEST_RATE, step_size
from pawl.types import AutoRate
from tests import tiny
from tests.projects import GATE_OFF, lines, outcome
from tests.training.test_step import batch, example, learner_for


def kl_of_a_step(learner, examples, rate, target):
    """The report, and the KL an episode by two whole passes in float32."""
    before = copy_adapter(learner.adapter, torch.device("cpu"), torch.float32)
    report = learner.step(examples, rate, target_kl=target)
    exact, turns = Policy(tiny.model()), [turn for one in examples for turn in one.turns]
    logps = []
    for adapter in (before, learner.adapter):
        with torch.no_grad(), exact.using(adapter):
            logps.append(exact.logprobs(turns, 1.0))
    return report, kl(*logps).sum().item() / len(examples)


def test_the_logged_kl_is_that_between_the_two_policies():
    learner = learner_for("train.token_budget=60")
    report, measured = kl_of_a_step(learner, batch(learner)[:14], 1e-3, target=10)
    assert report.held.kl == pytest.approx(measured, rel=1e-2)
    assert (report.held.kept, report.held.rate_factor > 1) == (1, True)


@pytest.mark.parametrize("rate", [0.03, 3.0])
def test_an_update_that_is_far_too_large_is_cut_back(rate):
    learner = learner_for()
    _, unchecked = kl_of_a_step(free := learner_for(), batch(free)[:14], rate, target=None)
    report, measured = kl_of_a_step(learner, batch(learner)[:14], rate, target=0.2)
    assert unchecked > 2 > 0.6 >= measured > 0.01
    assert report.held.kept <= report.held.rate_factor < 0.7


def test_rounding_in_16_bits_is_not_taken_for_a_large_update_on_long_answers():
    learner = learner_for(policy=Policy(tiny.model().to(torch.bfloat16)))
    answers = torch.randint(10, 200, (4, 200), generator=torch.Generator().manual_seed(0)).tolist()
    examples = [example(learner, range(10, 20), answer, (-1) ** index) for index, answer in enumerate(answers)]
    report, measured = kl_of_a_step(learner, examples, 5e-5, target=0.01)
    assert report.held.kl == pytest.approx(measured, rel=0.3)


def test_a_schedule_scales_the_rate_and_the_target_together():
    size = step_size(TrainConfig(lr_scheduler_type="linear", target_kl=0.4), 3, 4, AutoRate(1e-4, 0.0))
    assert (size.learning_rate, size.target_kl) == pytest.approx((0.5e-4, 0.1))


@pytest.mark.parametrize(("alignment", "boost"), [(0.02, 1), (0.15, 1.5), (0.9, 2)])
def test_steps_are_larger_where_gradients_align(alignment, boost):
    size = step_size(TrainConfig(), 1, 4, AutoRate(1e-4, alignment))
    assert (size.learning_rate, size.target_kl) == pytest.approx((boost * 1e-4, boost**2 * 0.1))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_gradient_along_the_last_one_is_aligned_and_another_is_not(sign):
    learner = learner_for()
    first, other = (example(learner, range(start, start + 5), range(start + 9, start + 14), 1) for start in (10, 150))
    again = Example(first.turns, (sign,))
    reports = [learner.step([one], 1e-6, target_kl=1) for one in (first, again, other)]
    alignments = [report.metrics["gradient_alignment"] for report in reports]
    assert alignments[:2] == [None, pytest.approx(1, abs=1e-3)]
    assert alignments[2] < 0.3


def test_a_number_is_plain_adamw_and_measures_nothing():
    learner, plain = learner_for("train.learning_rate=1e-3"), learner_for()
    adamw = torch.optim.AdamW(list(tensors(plain.adapter)), lr=1e-3, weight_decay=0)
    for first in (0, 7):
        examples = batch(learner)[first : first + 7]
        with tiny.gradients() as seen:
            assert learner.step(examples, 1e-3).held is None
        sizes = [tensor.numel() for tensor in tensors(plain.adapter)]
        for tensor, gradient in zip(tensors(plain.adapter), seen[0].split(sizes), strict=True):
            tensor.grad = gradient.view_as(tensor)
        adamw.step()
    for ours, theirs in zip(tensors(learner.adapter), tensors(plain.adapter), strict=True):
        assert torch.allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("alpha", [800, 8000])
def test_auto_finds_the_rate_for_an_adapter_of_any_strength(project, alpha):
    settings = ["train.learning_rate=auto", f"lora.alpha={alpha}", "train.target_kl=0.05", "train.max_steps=16"]
    steps = lines(pawl.train(project, *GATE_OFF, *settings).run_dir / "metrics.jsonl")
    kls = [step["update_kl"] for step in steps[4:] if "update_kl" in step]
    assert 0.02 < math.fsum(kls) / len(kls) < 0.3
    assert max(step.get("update_kl", 0) for step in steps) <= 3 * 4 * 0.05
    assert steps[-1]["reward"] > steps[0]["reward"]


def test_auto_stops_at_its_highest_rate(project):
    run = pawl.train(project, *GATE_OFF, "train.learning_rate=auto", "train.target_kl=1000", "train.max_steps=24")
    rates = [step["learning_rate"] for step in lines(run.run_dir / "metrics.jsonl")]
    assert (rates[0], max(rates), rates[-1]) == (pytest.approx(1.5e-4), HIGHEST_RATE, HIGHEST_RATE)


def test_a_run_with_every_default_resumes_exactly(project):
    settings = [*GATE_OFF, "train.learning_rate=auto", "lora.alpha=400", "sampling.max_generations=auto"]
    settings += ["data.watch_size=4", "rewards.0.range=[0, 2]", "sampling.max_completion_length=2"]
    whole = pawl.train(project, *settings, "train.max_steps=24", "run.name=whole")
    pawl.train(project, *settings, "train.max_steps=13")
    assert outcome(pawl.train(project, "train.max_steps=24", resume=True).run_dir) == outcome(whole.run_dir)
    assert [look["step"] for look in lines(whole.run_dir / "watch.jsonl")] == [0, 10, 20, 24]
    assert max(step["episodes"] for step in lines(whole.run_dir / "metrics.jsonl")) > 32
