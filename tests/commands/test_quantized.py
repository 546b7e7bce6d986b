import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import pawl
from pawl.config.schema import ModelConfig
from pawl.model.loading import load_model
from pawl.model.lora import load_adapter
from pawl.model.policy import Policy
from tests import tiny
from tests.projects import GATE_OFF, lines, manifest, write_project

TURNS = [tiny.turn(range(100, 105), range(120, 140))]


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    return pawl.train(write_project(tmp_path_factory.mktemp("quantized"), base), "model.quantize=4bit")


def distance(merged, adapter, base, bits, dtype=torch.float32):
    """Between a merged model and the policy that was trained, in nats per token."""
    model = load_model(ModelConfig(name=str(base), quantize=bits), torch.device("cpu"), dtype)
    for parameter in model.parameters():
        parameter.data = parameter.data.float() if parameter.is_floating_point() else parameter.data
    policy = Policy(model)
    with policy.using(load_adapter(adapter, tiny.model())):
        served = tiny.own_logprobs(AutoModelForCausalLM.from_pretrained(merged, dtype=torch.float32), TURNS)
        return (served - policy.logprobs(TURNS, 1.0)).abs().mean()


def test_a_four_bit_base_trains_and_merges_into_an_ordinary_sixteen_bit_model(run, base):
    assert run.verdict.promoted
    assert max(line["logprob_gap"] for line in lines(run.run_dir / "metrics.jsonl")) < 1e-4
    config = (run.model / "config.json").read_text()
    assert json.loads(config)["dtype"] == "bfloat16"
    assert "quant" not in config
    assert distance(run.model, run.adapter, base, "4bit") < distance(run.model, run.adapter, base, None) / 10


def test_export_and_sample_know_how_an_adapter_s_base_was_held(run, base, tmp_path, in_float32):
    merged = pawl.export(run.adapter, tmp_path / "wide", dtype="float32").path
    assert distance(merged, run.adapter, base, "4bit") < 1e-4
    assert pawl.sample(merged, "3 fish", max_tokens=12) == pawl.sample(run.adapter, "3 fish", max_tokens=12)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_a_small_update_over_a_published_quantised_base_is_not_rounded_away(project, base, bits, tmp_path):
    published, scheme = tmp_path / "published", BitsAndBytesConfig(**{f"load_in_{bits}": True})
    AutoModelForCausalLM.from_pretrained(base, quantization_config=scheme, device_map="cpu").save_pretrained(published)
    tiny.tokenizer().save_pretrained(published)
    small = ("gate.enabled=false", "train.max_steps=1", "train.learning_rate=1e-5")
    run = pawl.train(project, f"model.name={published}", *small)
    assert manifest(run.run_dir)["hardware"]["dtype"] == "float32"  # as the config asks, though it is stored otherwise
    assert json.loads((run.model / "config.json").read_text())["dtype"] == "float32"
    assert distance(run.model, run.adapter, published, None) < 1e-4
    with pytest.raises(pawl.RunError, match="was not written"):
        pawl.export(run.run_dir, tmp_path / "narrow", dtype="bfloat16")


def test_a_merge_quantises_from_the_dtype_that_training_did(project, tmp_path):
    wide = tmp_path / "wide"
    tiny.model().save_pretrained(wide)
    tiny.tokenizer().save_pretrained(wide)
    settings = (f"model.name={wide}", "model.quantize=4bit", "model.dtype=bfloat16", "train.max_steps=1")
    run = pawl.train(project, *settings, *GATE_OFF)
    merged = pawl.export(run.run_dir, tmp_path / "merged").path
    assert distance(merged, run.adapter, wide, "4bit", torch.bfloat16) < distance(merged, run.adapter, wide, "4bit") / 3


def test_an_adapter_over_a_base_held_another_way_is_pointed_out(run, project, caplog):
    pawl.check(project, f"model.adapter={run.adapter}")
    assert "trained over 4bit weights, and these are unquantised" in caplog.text


def test_a_mixture_s_experts_are_not_silently_left_wide(project, tmp_path, caplog):
    pawl.check(project, "model.quantize=4bit")
    assert "saves little" not in caplog.text
    pawl.check(project, f"model.name={tiny.save(tmp_path / 'mixture', 'qwen3_moe')}", "model.quantize=4bit")
    assert "saves little" in caplog.text


@pytest.mark.parametrize(
    "note", ["[]", '{"base": "x"}', '{"base": {"quantize": "3bit"}}', '{"trained_in": 1}', '{"gate": 1}']
)
def test_a_damaged_note_is_named(run, tmp_path, note):
    (shutil.copytree(run.adapter, tmp_path / "copy") / "pawl.json").write_text(note)
    with pytest.raises(pawl.InputError, match=r"pawl.json .*Restore it"):
        pawl.export(tmp_path / "copy", tmp_path / "out")


def test_the_gate_holds_each_model_as_it_was_trained_and_never_quantises_a_merge(run, tmp_path):
    def likelihoods(candidate, *overrides):
        settings = (run.run_dir / "config.yaml", "gate.guards.general_ability=9", *overrides)
        guard = pawl.gate(*settings, candidate=candidate).guards["general_ability"]
        return guard.before, guard.after

    before, after = likelihoods(run.adapter)
    merged = pawl.export(run.adapter, tmp_path / "wide", dtype="float32").path
    assert likelihoods(merged) == pytest.approx((before, after), abs=1e-4)
    original, unchanged = likelihoods(run.adapter, "model.quantize=null")
    assert original != pytest.approx(before, abs=1e-4)
    assert unchanged == pytest.approx(after, abs=1e-4)
