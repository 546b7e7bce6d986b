import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from pawl.config.load import load_config
from pawl.errors import RunError
from pawl.model.lora import BASE, tensors
from pawl.model.policy import Policy
from pawl.training.losses import LOSSES
from pawl.training.packing import Example
from pawl.training.step import Learner
from tests import tiny


def learner_for(*overrides, policy=None, reference=BASE):
    policy = policy or Policy(tiny.model())
    config = load_config({"model": {"name": "tiny"}, "train": {"max_grad_norm": 0}}, overrides)
    return Learner(policy, tiny.adapter(policy.model), reference, config)


def example(learner, prompt, sampled, advantage, gap=0.0):
    """As a sampler would give it whose log-probabilities are `gap` above the trainer's."""
    with torch.no_grad(), learner.policy.using(learner.adapter):
        logprobs = learner.policy.logprobs([tiny.turn(prompt, sampled)], 1.0) + gap
    return Example((tiny.turn(prompt, sampled, logprobs.tolist()),), (advantage,))


def batch(learner):
    """Three groups of seven, of uneven lengths."""
    return [
        example(learner, range(10, 15 + 4 * group), range(40 + member % 3, 44 + 2 * member), (member - 2.5) / 3)
        for group in range(3)
        for member in range(7)
    ]


def gradients(learner, examples, learning_rate=1e-3):
    """The gradient of each of the step's passes."""
    with tiny.gradients() as seen:
        return learner.step(examples, learning_rate), seen


def assert_same(first, second, tolerance=1e-4):
    assert (first - second).norm() < tolerance * second.norm()


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("loss_type", LOSSES)
def test_the_gradient_does_not_depend_on_how_the_batch_is_cut(loss_type, architecture):
    policy, results = Policy(tiny.model(architecture)), []
    for budget in (1, 60, 10_000):
        learner = learner_for(
            f"train.loss_type={loss_type}", f"train.token_budget={budget}", "train.beta=0.1", policy=policy
        )
        results.append(gradients(learner, batch(learner)[::2]))
    for report, (gradient,) in results[:2]:
        assert report.loss == pytest.approx(results[2][0].loss, abs=1e-5)
        assert_same(gradient, results[2][1][0])


def test_a_loss_of_zero_still_has_a_gradient_that_favours_the_better_answer():
    learner = learner_for()
    examples = [example(learner, [5], [6], 1.0), example(learner, [5], [7], -1.0)]
    report = learner.step(examples, 1e-3)
    assert report.loss == pytest.approx(0, abs=1e-5)
    assert report.grad_norm > 0.1
    assert example(learner, [5], [6], 0).turns[0].logprobs > examples[0].turns[0].logprobs
    assert example(learner, [5], [7], 0).turns[0].logprobs < examples[1].turns[0].logprobs


def test_tied_episodes_are_not_run_but_count_in_the_denominator():
    alone, diluted = learner_for(), learner_for()
    useful = [example(alone, [5], [6, 7], 1.0)]
    _, (gradient,) = gradients(alone, useful)
    report, (thinner,) = gradients(diluted, [*useful, example(diluted, [8], range(10, 16), 0.0)])
    assert report.trained_tokens == 2
    assert_same(thinner * 4, gradient)


def test_a_batch_with_no_signal_leaves_the_adapter_alone_and_still_measures_the_gap():
    learner = learner_for()
    learner.step(batch(learner), 1e-3)  # so that there is momentum
    before = [tensor.clone() for tensor in tensors(learner.adapter)]
    assert learner.step([example(learner, [5], [6], 0.0, gap=0.004)], 1e-3).metrics["logprob_gap"] == pytest.approx(
        0.004, abs=1e-5
    )
    assert learner.step([], 1e-3).grad_norm == 0
    assert all(map(torch.equal, before, tensors(learner.adapter)))


def test_kl_is_zero_at_the_starting_adapter_and_then_grows():
    learner = learner_for("train.beta=0.1", reference=tiny.adapter(tiny.model()))
    assert learner.step(batch(learner), 1e-2).metrics["kl"] == pytest.approx(0, abs=1e-7)
    assert learner.step(batch(learner), 1e-2).metrics["kl"] > 1e-3


@pytest.mark.parametrize("setting", ["lora.dropout=0", "lora.dropout=0.5"])
@pytest.mark.parametrize("architecture", ["gpt2", "phi3", "cohere"])
def test_dropout_leaves_the_ratio_at_one(architecture, setting):
    learner = learner_for(setting, "train.gradient_checkpointing=true", policy=Policy(tiny.model(architecture)))
    report = learner.step([example(learner, range(5, 15), range(20, 30), 1.0)], 1e-3)
    assert report.loss == pytest.approx(-1, abs=1e-5)
    assert report.metrics["logprob_gap"] < 1e-5


def test_lora_dropout_follows_its_seed():
    def norm(seed):
        learner = learner_for("lora.dropout=0.5")
        return learner.step(batch(learner), 1e-3, seed).grad_norm

    assert norm(1) == norm(1) != norm(2)


@pytest.mark.parametrize("loss_type", ["dapo", "gspo"])
def test_small_gaps_do_not_compound_over_a_long_episode(loss_type):
    results = []
    for gap in (0.0, 0.01):
        learner = learner_for(f"train.loss_type={loss_type}", "train.max_logprob_gap=0.1")
        results.append(gradients(learner, [example(learner, [5], [6 + n % 200 for n in range(2000)], 1.0, gap)])[1][0])
    assert_same(results[1], results[0] * math.exp(-0.01))


def test_a_large_gap_stops_the_step_before_it_changes_anything():
    learner = learner_for()
    with pytest.raises(RunError, match=r"differ by 0\.5 a token"):
        learner.step([example(learner, [5], [6, 7], 1.0, gap=0.5)], 1e-3)
    assert all(map(torch.equal, tensors(tiny.adapter(tiny.model())), tensors(learner.adapter)))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_an_end_token_that_is_also_the_pad_token_carries_loss_and_padding_does_not(architecture):
    policy = Policy(tiny.model(architecture))
    learner, end = learner_for(policy=policy), policy.model.config.eos_token_id
    assert end == policy.model.config.pad_token_id
    examples = [example(learner, [5], [6, end], 1.0), example(learner, [5], [7, 8, 9], 1.0)]
    with policy.using(learner.adapter):
        five = torch.cat([policy.logprobs(one.turns, 1.0) for one in examples])
        expected = torch.autograd.grad(-five.sum() / 5, list(tensors(learner.adapter)))
    assert_same(gradients(learner, examples)[1][0], torch.cat([part.flatten() for part in expected]))


def test_only_the_policy_s_own_tokens_carry_loss_in_a_longer_episode():
    joined, apart = learner_for(), learner_for()
    turns = [example(joined, [5], [6, 7], 1.0), example(joined, [5, 6, 7, 90, 91], [8], -2.0)]
    report, (gradient,) = gradients(joined, [Example((*turns[0].turns, *turns[1].turns), (1.0, -2.0))])
    assert report.trained_tokens == 3
    assert_same(gradient, gradients(apart, turns)[1][0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_training_keeps_float32_adapters_and_nearly_the_same_gradient(dtype):
    exact, rounded = learner_for(), learner_for(policy=Policy(tiny.model().to(dtype)))
    # Without loss scaling, so small an advantage would vanish in float16.
    results = [
        gradients(one, [replace(e, advantages=(e.advantages[0] * 1e-4,)) for e in batch(one)])
        for one in (exact, rounded)
    ]
    assert {tensor.dtype for tensor in tensors(rounded.adapter)} == {torch.float32}
    assert_same(results[1][1][0], results[0][1][0], tolerance=0.15 if dtype == torch.bfloat16 else 0.03)


def test_a_gradient_that_overflows_is_dropped_and_the_loss_scale_falls():
    learner = learner_for(policy=Policy(tiny.model().half()))
    assert learner.step([example(learner, [5], [6], 1e6)], 1e-3).grad_norm is None
    assert learner.optimizer.loss_scale() == 2**11
    assert all(map(torch.equal, tensors(tiny.adapter(tiny.model())), tensors(learner.adapter)))


def test_the_automatic_budget_grows_so_that_a_long_shared_prompt_runs_once():
    learner, passes = learner_for(), []
    examples = [example(learner, [5] * 700, range(10 + member, 60 + member), member - 3.5) for member in range(8)]
    learner.policy.decoder.register_forward_pre_hook(lambda *_: passes.append(1))
    learner.step(examples, 1e-3)
    assert len(passes) == 1


def run_out_of_memory(policy, when):
    """Partway through a backward pass, so that some of the gradient is already there."""

    def fail(_):
        raise torch.OutOfMemoryError

    def watch(layer, _, output):
        if output.requires_grad and when(len(output), isinstance(layer.forward, partial)):
            output.register_hook(fail)

    policy.decoder.layers[0].register_forward_hook(watch)


@pytest.mark.parametrize("from_pass", [0, 1])
def test_running_out_of_memory_shrinks_the_packs_and_changes_no_gradient(from_pass, caplog):
    settings = ("train.token_budget=100", "train.beta=0.1", "train.num_iterations=2")
    roomy, tight = learner_for(*settings), learner_for(*settings)
    run_out_of_memory(tight.policy, lambda tokens, _: tokens > 40 and tight.optimizer.updates >= from_pass)
    examples = batch(roomy)
    for found, expected in zip(gradients(tight, examples)[1], gradients(roomy, examples)[1], strict=True):
        assert_same(found, expected, tolerance=1e-2)
    assert "Going on with packs of at most" in caplog.text
    caplog.clear()
    tight.step(batch(tight), 1e-3)
    assert not caplog.text


def test_one_episode_that_does_not_fit_is_checkpointed_and_if_that_fails_the_run_does():
    learner = learner_for()
    run_out_of_memory(learner.policy, lambda tokens, is_checkpointed: tokens > 20 or not is_checkpointed)
    assert learner.step([example(learner, [5], [6, 7], 1.0)], 1e-3).grad_norm > 0
    with pytest.raises(torch.OutOfMemoryError):
        learner.step([example(learner, [5] * 30, [6], 1.0)], 1e-3)
