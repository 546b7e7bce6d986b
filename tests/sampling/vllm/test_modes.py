import asyncio

import pytest
import torch

from pawl.sampling.vllm.sampler import Completion, best_mode, find_mode, is_correctable, reported
from pawl.types import SamplingParams

PEAKED, TIED = torch.tensor([30.0, 2, 1, 0, -1, -2]), torch.tensor([3.0, 3, 2, 1, 0, -1])


def reporting(logits, tempers, filters, normalises):
    async def complete(_, fields):
        values = logits / fields["temperature"] if tempers else logits
        if filters:
            values = values.masked_fill(values < values.topk(fields["top_k"]).values[-1], -torch.inf)
        values = (values.log_softmax(0) if normalises else values).clamp(min=-9999).tolist()
        return Completion([0], values[:1], [dict(enumerate(values[: fields["logprobs"]]))])

    return complete


@pytest.mark.parametrize("logits", [PEAKED, TIED])
@pytest.mark.parametrize(
    ("steps", "mode"),
    [
        ((False, False, True), "raw"),
        ((True, False, True), "tempered"),
        ((True, True, True), "processed"),
        ((False, False, False), None),
        ((True, True, False), None),
    ],
)
def test_the_mode_is_found_from_answers_alone(logits, steps, mode):
    assert asyncio.run(find_mode(reporting(logits, *steps))) == mode


@pytest.mark.parametrize(
    ("settings", "raw", "processed", "best"),
    [
        ({}, "exact", "exact", "raw"),
        ({"temperature": 0.9}, "untempered", "exact", "processed"),
        ({"top_k": 20}, "exact", "filtered", "raw"),
        ({"temperature": 0.9, "top_p": 0.95}, "untempered", "filtered", "raw"),
        ({"temperature": 0.9, "min_p": 0.1}, "untempered", "filtered", "raw"),
        ({"temperature": 0.9, "min_tokens": 2}, "untempered", "filtered", "raw"),
        ({"temperature": 0.9, "repetition_penalty": 1.1}, "untempered", "filtered", "raw"),
    ],
)
def test_a_turn_says_what_is_left_to_correct_and_the_advised_mode_can_be_corrected(settings, raw, processed, best):
    params = SamplingParams(8, **settings)
    assert [reported(mode, params) for mode in ("raw", "tempered", "processed")] == [raw, "exact", processed]
    assert best_mode(params) == best and is_correctable(best, params)
