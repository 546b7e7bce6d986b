import json
import shlex
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import pawl
from pawl.commands.export import serve_command
from tests import tiny
from tests.projects import GATE_OFF


@pytest.mark.parametrize("adapter", [False, True])
def test_an_export_carries_the_templates_and_answers_as_the_run_does(trained, tmp_path, adapter, in_float32):
    exported = pawl.export(trained.run_dir, tmp_path / "out", adapter=adapter, dtype="float32")
    answers = pawl.sample(exported.path, "3 {{ fish }}")
    assert [message["content"] for message in answers.messages] == ["Be brief.", "Say: 3 {{ fish }}"]
    assert answers == pawl.sample(trained.run_dir, "3 {{ fish }}")
    assert ("--enable-lora" in exported.serve) == adapter
    *_, flag, decoding = shlex.split(exported.serve)
    assert (flag, json.loads(decoding)) == ("--override-generation-config", {"temperature": 0, "repetition_penalty": 1})


def test_a_merged_model_keeps_its_template_for_tools(trained, tmp_path):
    adapter = shutil.copytree(trained.adapter, tmp_path / "adapter")
    tiny.tokenizer(templates := {"default": tiny.CHAT_TEMPLATE, "tool_use": "{{ tools }}"}).save_pretrained(adapter)
    assert AutoTokenizer.from_pretrained(pawl.export(adapter, tmp_path / "out").path).chat_template == templates


def test_the_command_that_serves_an_adapter_has_room_for_its_highest_rank(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 8, "rank_pattern": {"q_proj": 24}}')
    assert "--max-lora-rank 32 " in serve_command(tmp_path)


def test_a_merged_model_stops_where_pawl_does(trained):
    assert GenerationConfig.from_pretrained(trained.model).eos_token_id == [1, 3]


def test_a_merged_model_decodes_as_the_gate_did_and_not_as_its_base_does(project, tmp_path):
    base = tiny.save(tmp_path / "opinionated")
    (base / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.5}')
    settings = (f"model.name={base}", "gate.enabled=false", "train.max_steps=1", "sampling.top_p=0.9")
    greedy = GenerationConfig.from_pretrained(pawl.train(project, *settings).model)
    assert (greedy.do_sample, greedy.repetition_penalty) == (False, 1)
    sampled = GenerationConfig.from_pretrained(
        pawl.train(project, *settings, "gate.temperature=0.7", "run.name=b").model
    )
    assert (sampled.do_sample, sampled.temperature, sampled.top_p, sampled.top_k) == (True, 0.7, 0.9, 0)


def test_a_float32_merge_is_not_loaded_in_sixteen_bits(project, trained, tmp_path, monkeypatch, caplog):
    wide = pawl.export(trained.run_dir, tmp_path / "wide", dtype="float32").path
    monkeypatch.setattr("pawl.model.hardware.choose_dtype", lambda name, _: getattr(torch, name, torch.bfloat16))
    caplog.clear()
    pawl.gate(project, "model.dtype=auto", candidate=wide)
    assert caplog.text.count(": float32 on") == 2


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5"])
def test_a_model_published_with_a_vision_tower_trains_and_merges(project, tmp_path, architecture):
    base = tmp_path / "base"
    tiny.with_vision(architecture).save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    (base / "preprocessor_config.json").write_text("{}")
    run = pawl.train(project, f"model.name={base}", "gate.enabled=false", "train.max_steps=2")
    merged, unmerged = (pawl.eval(project, f"model.name={base}", model=model) for model in (run.model, run.adapter))
    assert merged == unmerged != pawl.eval(project, f"model.name={base}")
    assert (run.model / "preprocessor_config.json").exists() == (architecture == "gemma3")  # Qwen3.5 is kept as text


def test_a_small_update_is_merged_in_float32_and_refused_in_sixteen_bits(project, tmp_path):
    run = pawl.train(project, "gate.enabled=false", "train.max_steps=1", "train.learning_rate=1e-5")
    assert json.loads((run.model / "config.json").read_text())["dtype"] == "float32"
    with pytest.raises(pawl.RunError, match="was not written"):
        pawl.export(run.run_dir, tmp_path / "narrow", dtype="bfloat16")
    assert not (tmp_path / "narrow").exists()


def test_a_checkpoint_exports_with_its_chat_template_and_without_its_optimiser(project, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ messages[-1].content }} =>")
    run = pawl.train(project, *GATE_OFF, "train.max_steps=1", f"model.chat_template={tmp_path}/own.jinja")
    checkpoint = run.run_dir / "checkpoints/step-000001"
    adapter, merged = (
        pawl.export(checkpoint, tmp_path / "a", adapter=True).path,
        pawl.export(checkpoint, tmp_path / "m").path,
    )
    assert not (adapter / "optimizer.safetensors").exists()
    assert {(folder / "chat_template.jinja").read_text() for folder in (adapter, merged)} == {
        "{{ messages[-1].content }} =>"
    }
    assert AutoModelForCausalLM.from_pretrained(merged).config.model_type == "llama"


def test_an_export_overwrites_nothing(trained, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(pawl.InputError, match="not an empty folder"):
        pawl.export(trained.run_dir, tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_json_names_the_template_s_variable_or_else_is_the_prompt(trained):
    assert pawl.sample(trained.run_dir, '{"text": "hi"}').messages[-1]["content"] == "Say: hi"
    assert pawl.sample(trained.run_dir, '{"a": 1}').messages[-1]["content"] == 'Say: {"a": 1}'


def test_a_template_with_several_parts_takes_json(project):
    run = pawl.train(project, *GATE_OFF, "train.max_steps=1", "data.system=About {{ kind }}")
    with pytest.raises(pawl.InputError, match=r'as JSON: .{"kind": .*"text": '):
        pawl.sample(run.run_dir, "hello")
    answers = pawl.sample(run.run_dir, '{"kind": "fish", "text": "hello"}')
    assert [message["content"] for message in answers.messages] == ["About fish", "Say: hello"]
