from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from pawl.model.logprobs import keep_likeliest
from pawl.model.lora import BASE
from pawl.sampling.sample import Sequence, Snapshot, draw, sample
from pawl.types import Request, SamplingParams
from tests.model.test_logprobs import head_of


def draws(logits, params, count):
    sequences = [Sequence(Request((0,), params, "policy", seed), Snapshot(BASE, 0)) for seed in range(count)]
    sample(logits.clone(), dict.fromkeys(sequences, 0), None)
    return [sequence.sampled[0] for sequence in sequences], [sequence.logprobs[0] for sequence in sequences]


def test_temperature_applies_on_both_sides():
    logits = torch.tensor([[2.0, 0.0]])
    tokens, logprobs = draws(logits, SamplingParams(1, temperature=0.5, top_k=1), 1)
    trainer = head_of(torch.eye(2)).logprobs(logits, torch.tensor([0]), torch.tensor([0]), 0.5)
    assert tokens == [0]
    assert [*logprobs, trainer.item()] == pytest.approx([-0.0181, -0.0181], abs=1e-4)


@pytest.mark.parametrize("vocabulary", [1024, 1000])
def test_tokens_come_as_often_as_their_probability_says(vocabulary):
    expected = {1: 0.3, 127: 0.1, 128: 0.2, 700: 0.15, vocabulary - 1: 0.25}
    probabilities = torch.zeros(1, vocabulary)
    probabilities[0, list(expected)] = torch.tensor(list(expected.values()))
    counts = Counter(draws(probabilities.log(), SamplingParams(1), 5000)[0])
    assert {token: count / 5000 for token, count in counts.items()} == pytest.approx(expected, abs=0.02)


@given(st.sampled_from([0, 1, 5, 400, 5000]), st.sampled_from([0.1, 0.9, 0.99, 1.0]), st.sampled_from([0.0, 0.05]))
def test_filters_keep_the_tokens_that_transformers_keeps(top_k, top_p, min_p):
    spreads = torch.tensor([[0.1], [1.0], [5.0]])  # a flat row needs more candidates than a peaked one
    logits = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0)) * spreads
    warpers = LogitsProcessorList([TopKLogitsWarper(top_k or 1000), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)])
    kept = keep_likeliest(logits.softmax(-1), top_k, top_p, min_p) > 0
    assert kept.equal(warpers(None, logits).isfinite())


def test_off_the_cpu_a_draw_reads_no_value_whatever_its_settings():
    """Tensors on the meta device have none to read."""
    filtered = SamplingParams(9, 2, 0.7, 0.9, 500, 0.01, 1.2, frozenset({1}), top_logprobs=3)
    for params, columns in ((filtered, 8), (SamplingParams(9, top_p=0.5), 2)):
        sequences = [Sequence(Request((0,) * n, params, "policy", 0), Snapshot(BASE, 0)) for n in (1, 2, 3)]
        assert draw(torch.empty(3, 1000, device="meta"), sequences).shape == (3, columns)
