import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from pawl.config.schema import ModelConfig
from pawl.errors import InputError
from pawl.model import quantized
from pawl.model.loading import load_meta_model, load_model
from pawl.model.lora import save_adapter, tensors
from pawl.model.memory import MemoryEstimate
from pawl.model.policy import Policy
from tests import tiny

CPU = torch.device("cpu")
SYSTEM = list(range(10, 22))
TURNS = [
    tiny.turn([*SYSTEM, 30, 31], [40, 41, 42, 43, 44, 45]),
    tiny.turn([*SYSTEM, 30, 31], [40, 41, 50]),
    tiny.turn([*SYSTEM, 32], [40, 41, 42]),
]


def load(folder, bits=None, dtype=torch.float32):
    return load_model(ModelConfig(name=str(folder), quantize=bits), CPU, dtype)


def by_bitsandbytes(folder, bits):
    """Its own layers, in training mode: only there are they exact products that have a gradient, on every CPU."""
    scheme = BitsAndBytesConfig(**{f"load_in_{bits}": True}, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": scheme, "attn_implementation": "eager", "dtype": torch.float32}
    return AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


def assert_matches_peft(policy, reference, plain, folder):
    adapter = tiny.adapter(plain)
    save_adapter(adapter, folder, policy.model, ModelConfig(name="tiny"))
    peft = PeftModel.from_pretrained(reference, folder, is_trainable=True).eval()
    for layer in peft.modules():
        layer.training = type(layer).__module__.startswith("bitsandbytes")
    expected = tiny.own_logprobs(peft, TURNS)
    expected.sum().backward()

    for tensor in tensors(adapter):
        tensor.requires_grad_()
    with policy.using(adapter, checkpointing=True):
        logprobs = policy.logprobs(TURNS, 1.0)
        logprobs.sum().backward()

    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    for path, lora in adapter.items():
        layer = peft.base_model.model.get_submodule(path)
        for ours, theirs in ((lora.down, layer.lora_A), (lora.up, layer.lora_B)):
            assert (ours.grad - theirs.default.weight.grad).norm() < 1e-3 * theirs.default.weight.grad.norm()


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2", "gemma2", "qwen2_moe", "qwen3_5_text"])
def test_logprobs_and_gradients_match_peft_over_the_same_quantised_base(architecture, bits, tmp_path):
    folder = tiny.save(tmp_path / "base", architecture)
    policy = Policy(load(folder, bits))
    assert_matches_peft(policy, by_bitsandbytes(folder, bits), tiny.model(architecture), tmp_path)
    assert policy.is_quantized
    assert policy.shares_prefixes == (architecture in tiny.FAST)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
@pytest.mark.parametrize("skipped", [None, ["model.layers.0.mlp"]], ids=["plain head", "quantised head"])
def test_a_base_published_quantised_needs_no_setting(base, bits, skipped, tmp_path):
    options = {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": skipped}
    scheme = BitsAndBytesConfig(**{f"load_in_{bits}": True}, **options)
    # In bfloat16, the reference's backward pass would round the weights, and its forward pass would not.
    published = AutoModelForCausalLM.from_pretrained(base, quantization_config=scheme, dtype=torch.float32)
    published.save_pretrained(tmp_path)
    policy = Policy(load(tmp_path))
    assert_matches_peft(policy, load(tmp_path), tiny.model(), tmp_path)
    assert (policy.is_quantized, policy.dtype) == (True, torch.float32)
    assert policy.estimate == MemoryEstimate.of(load_meta_model(ModelConfig(name=str(tmp_path))), CPU, torch.float32)
    with pytest.raises(InputError, match=f"published in {bits}"):
        load(tmp_path, "8bit" if bits == "4bit" else "4bit")


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe"])
def test_a_dequantised_model_saves_as_an_ordinary_one_that_computes_the_same(architecture, bits, tmp_path):
    folder = tiny.save(tmp_path / "base", architecture)
    quantized.dequantize(model := load(folder, bits))
    model.save_pretrained(tmp_path / "wide")
    assert "quant" not in (tmp_path / "wide/config.json").read_text()
    expected = Policy(load(folder, bits)).logprobs(TURNS, 1.0)
    torch.testing.assert_close(tiny.own_logprobs(load(tmp_path / "wide"), TURNS), expected, atol=1e-4, rtol=0)
    assert not tiny.own_logprobs(load(folder), TURNS).allclose(expected, atol=1e-3)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_the_backward_pass_keeps_no_dequantised_weight(base, bits):
    layer, kept = Policy(load(base, bits)).decoder.layers[0].mlp.up_proj, []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        assert layer(torch.ones(3, 32, requires_grad=True)).requires_grad
    assert [tensor.shape for tensor in kept] == [(3, 32)]  # the input


def test_a_cpu_with_an_inference_only_kernel_still_gets_gradients(tmp_path, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    folder = tiny.save(tmp_path / "base")
    assert_matches_peft(Policy(load(folder, "4bit")), by_bitsandbytes(folder, "4bit"), tiny.model(), tmp_path)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_the_estimate_from_a_skeleton_is_what_the_weights_take(bits, tmp_path):
    folder = tiny.save(tmp_path, hidden_size=256, intermediate_size=256, num_hidden_layers=4)
    model = load(folder, bits, torch.bfloat16)
    weights = [layer.weight for layer in quantized.quantized_layers(model).values()]
    scales = [weight.quant_state.absmax if bits == "4bit" else weight.SCB for weight in weights]
    held, widest_layer = sum(tensor.nbytes for tensor in (*model.parameters(), *scales)), 2 * 256 * 256
    estimate = MemoryEstimate.of(load_meta_model(ModelConfig(name=str(folder), quantize=bits)), CPU, torch.bfloat16)
    assert estimate == Policy(model).estimate
    assert estimate.weights == pytest.approx(held + widest_layer, rel=0.02)


def test_without_bitsandbytes_the_error_names_the_extra(base, monkeypatch):
    monkeypatch.setattr(quantized, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"model.quantize .*pawl-rl\[quantize\]"):
        load_meta_model(ModelConfig(name=str(base), quantize="4bit"))


def test_another_library_s_quantisation_is_refused_before_the_weights_load(base, tmp_path):
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"published in awq form.*set model.quantize"):
        load_meta_model(ModelConfig(name=str(tmp_path)))


def test_quantising_through_init_kwargs_points_at_the_setting(base):
    with pytest.raises(InputError, match=r"Set model\.quantize instead"):
        load_meta_model(ModelConfig(name=str(base), init_kwargs={"quantization_config": {"load_in_4bit": True}}))
