"""What vLLM reports instead of the trainer's quantity, stale tokens, and score centering."""

from dataclasses import replace

import pytest
import torch
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from pawl.config.schema import SamplingConfig
from pawl.errors import RunError
from pawl.model.lora import copy_adapter, tensors
from pawl.model.policy import Policy
from pawl.training.mismatch import Logprobs
from pawl.training.packing import Example
from tests import tiny
from tests.training.test_step import assert_same, example, gradients, learner_for

PROMPT = (5, 6, 7)


def next_logits(policy, adapter):
    with policy.using(adapter):
        hidden, positions, _ = policy.states([tiny.turn(PROMPT, [0])])
    return hidden[positions] @ policy.head.linear.weight.float().T


@pytest.mark.parametrize("filters", [{"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.2, "top_k": 40, "top_p": 0.7}])
def test_values_from_before_temperature_or_after_a_filter_become_the_trainer_s(filters):
    policy, sampling = Policy(tiny.model()), SamplingConfig(temperature=0.7, **filters)
    logits = next_logits(policy, {})
    warpers = [
        MinPLogitsWarper(sampling.min_p),
        TopKLogitsWarper(sampling.top_k or 999),
        TopPLogitsWarper(sampling.top_p),
    ]
    processed = LogitsProcessorList(warpers)(None, logits / 0.7).log_softmax(-1)[0]
    token = int(logits[0].topk(2).indices[1])
    exact = (logits[0] / 0.7).log_softmax(-1)[token].item()
    reports = {
        "exact": exact,
        "untempered": logits[0].log_softmax(-1)[token].item(),
        "filtered": processed[token].item(),
    }
    assert len({round(value, 2) for value in reports.values()}) == 3
    turns = [replace(tiny.turn(PROMPT, [token], [value]), reported=kind) for kind, value in reports.items()]
    assert Logprobs(policy, turns, sampling).sampled_logp().tolist() == pytest.approx([exact] * 3, abs=1e-4)


@pytest.mark.parametrize(("gap", "weight"), [(-0.1, torch.e**0.1), (-0.5, 0), (0.5, torch.e**-0.5)])
def test_a_stale_token_is_weighted_and_clipped_by_its_ratio_to_the_sampler(gap, weight):
    fresh, stale = learner_for(), learner_for()
    _, (expected,) = gradients(fresh, [example(fresh, PROMPT, [8, 9], 1.0)])
    old = example(stale, PROMPT, [8, 9], 1.0, gap)
    _, (found,) = gradients(stale, [replace(old, turns=(replace(old.turns[0], policy_version=-1),))])
    assert (found - expected * weight).norm() < 1e-4 * expected.norm()


def test_a_batch_with_no_fresh_token_is_checked_against_the_version_that_sampled_it():
    learner = learner_for("train.max_staleness=2")
    honest, wrong = (example(learner, PROMPT, range(20, 30), 1.0, gap) for gap in (0.0, 0.3))
    learner.step([honest], 1e-2, version=0)
    assert example(learner, PROMPT, range(20, 30), 1.0).turns[0].logprobs != pytest.approx(
        honest.turns[0].logprobs, abs=0.1
    )
    assert learner.step([honest], 1e-2, version=1).metrics["logprob_gap"] < 1e-5
    with pytest.raises(RunError, match=r"differ by 0\.3 a token"):
        learner.step([wrong], 1e-2, version=2)


def sampled_by(logp, token, advantage, top=8):
    values, ids = logp.topk(top)
    turn = tiny.turn(PROMPT, [token], [logp[token].item()])
    top_logprobs = (dict(zip(ids.tolist(), values.tolist(), strict=True)),)
    return Example((replace(turn, policy_version=-1, top_logprobs=top_logprobs),), (advantage,))


def test_score_centering_leaves_an_advantage_common_to_all_answers_no_gradient():
    """Every token once, weighted by its chance under a sampler that is far from the trainer."""
    norms = {}
    for centering in (False, True):
        learner = learner_for(f"train.score_centering={centering}")
        logq = next_logits(learner.policy, tiny.adapter(learner.policy.model, seed=1))[0].log_softmax(-1)
        examples = [sampled_by(logq, token, logq[token].exp().item(), top=len(logq)) for token in range(len(logq))]
        norms[centering] = learner.step(examples, 1e-3).grad_norm
    assert norms[True] < 1e-3 * norms[False]


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_score_centering_has_the_gradient_of_its_formula(seed):
    """With seed 0 the sampler is the trainer, and nothing is corrected."""
    learner = learner_for("train.score_centering=true")
    policy = learner.policy
    logq = next_logits(policy, tiny.adapter(policy.model, seed=seed))[0].log_softmax(-1)
    adapter = copy_adapter(learner.adapter, policy.device, torch.float32)
    parameters = [tensor.requires_grad_() for tensor in tensors(adapter)]
    logp = next_logits(policy, adapter)[0].log_softmax(-1)

    def in_band(ratio):
        return float(0.5 <= ratio <= 5)

    p, q = logp.detach().exp(), logq.exp()
    token = next(token for token in range(4, 264) if in_band(p[token] / q[token]))
    known = sorted({token, *logq.topk(8).indices.tolist()})
    tail = in_band((1 - p[known].sum()) / (1 - q[known].sum()))
    weights = [in_band(p[v] / q[v]) - tail for v in known]
    assert any(weights) == bool(seed)
    loss = -2 * (
        p[token] / q[token] * logp[token] - sum(w * p[v] * logp[v] for w, v in zip(weights, known, strict=True))
    )
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters)])
    assert_same(gradients(learner, [sampled_by(logq, token, 2.0)])[1][0], expected)


def test_a_stale_token_that_has_become_far_likelier_has_a_capped_weight():
    fresh, stale = learner_for(), learner_for()
    _, (expected,) = gradients(fresh, [example(fresh, PROMPT, [8], -1.0)])
    old = example(stale, PROMPT, [8], -1.0, gap=-5.0)
    _, (found,) = gradients(stale, [replace(old, turns=(replace(old.turns[0], policy_version=-1),))])
    assert_same(found, 3 * expected)
