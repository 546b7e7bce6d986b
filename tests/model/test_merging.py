import pytest
import torch

from pawl.errors import RunError
from pawl.model.merge import merge
from pawl.model.policy import Policy
from tests import tiny

SAMPLE = tuple(range(10, 70))
TURNS = [tiny.turn(range(100, 105), range(120, 140))]


def rounded_model(architecture="llama"):
    model = tiny.model(architecture)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def assert_merged(model, adapter, architecture="llama", tolerance=1e-4):
    policy = Policy(rounded_model(architecture).float())
    with policy.using(adapter):
        torch.testing.assert_close(tiny.own_logprobs(model, TURNS), policy.logprobs(TURNS, 1.0), atol=tolerance, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "qwen3_moe", "qwen3_5_text"])
def test_a_merged_model_is_the_base_with_its_adapter(architecture):
    model = rounded_model(architecture)
    adapter = tiny.adapter(model)
    merge(model, adapter, SAMPLE, torch.float32)
    assert_merged(model, adapter, architecture)


def test_sixteen_bits_are_kept_when_they_hold_the_update():
    model = rounded_model()
    adapter = tiny.adapter(model, size=0.3)
    merge(model, adapter, SAMPLE)
    assert model.dtype == torch.bfloat16
    assert_merged(model.float(), adapter, tolerance=0.2)


def test_an_update_that_sixteen_bits_would_round_away_is_kept_in_float32():
    model = rounded_model()
    adapter = tiny.adapter(model, size=5e-4)
    merge(model, adapter, SAMPLE)
    assert model.dtype == torch.float32
    assert_merged(model, adapter)


@pytest.mark.parametrize("size", [5e-4, 1e-6])
def test_asking_for_a_dtype_that_loses_the_update_is_refused(size):
    model = rounded_model()
    with pytest.raises(RunError, match="Export it in float32"):
        merge(model, tiny.adapter(model, size=size), SAMPLE, torch.bfloat16)
