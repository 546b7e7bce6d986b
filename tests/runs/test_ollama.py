"""`pawl export --ollama`. The tests with the marker run what it writes, in the real Ollama and llama.cpp."""

import json
import shlex
import subprocess

import gguf
import httpx
import pytest
import torch

import pawl
from pawl.config.schema import ModelConfig
from pawl.model.gguf import why_no_gguf, write_gguf
from pawl.model.renderer import Renderer
from pawl.runs.ollama import BuiltIn, modelfile
from pawl.runs.saved_prompts import SavedPrompts
from tests import real_ollama, tiny
from tests.projects import GATE_OFF, lines
from tests.test_docs import ROOT, blocks

EXAMPLES = [{"role": "user", "content": 'Say: "hi"'}, {"role": "assistant", "content": '{"said": "hi"}\n'}]
WORDING = 'Say """{{ text }}"""\n{% raw %}{{ .Prompt }}{% endraw %} é\U0001f600\xa0\\'
NOTE = {
    "system": "Be brief.\nFROM elsewhere\n",
    "prompt": [*EXAMPLES, {"role": "user", "content": WORDING}],
    "sampling": {"temperature": 0, "max_completion_length": 9, "stop": ["\n\n"]},
}


def renderer(template=tiny.CHAT_TEMPLATE, **settings):
    return Renderer(tiny.tokenizer(template), ModelConfig(name="any", **settings), [1], tiny.VOCABULARY)


def test_the_export_has_the_prompt_and_the_gate_s_decoding_and_the_merged_weights(trained, tmp_path):
    exported = pawl.export(trained.run_dir, tmp_path / "My Model", ollama=True)
    assert shlex.split(exported.serve) == ["ollama", "create", "my-model", "-f", str(exported.path / "Modelfile")]
    written = set((exported.path / "Modelfile").read_text().splitlines())
    decoding = {f"PARAMETER {one}" for one in ("temperature 0.0", "repeat_penalty 1.0", "num_predict 4")}
    assert written >= {"FROM ./model.gguf", 'SYSTEM """Be brief."""', *decoding}
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(exported.path / "model.gguf").tensors}
    stored, merged = tensors["blk.1.ffn_up.weight"], tiny.AutoModelForCausalLM.from_pretrained(exported.path)
    assert (
        gguf.dequantize(stored.data, stored.tensor_type).tolist() == merged.model.layers[1].mlp.up_proj.weight.tolist()
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"prompt": "Q: {{ text }}?"}, BuiltIn("Be brief.", [], "Q: ", "?")),
        ({"prompt": None}, BuiltIn("Be brief.", [])),
        ({"prompt": "Q: {{ text | trim }}"}, BuiltIn("Be brief.", [])),
        ({"prompt": "Q: {{ text[:500] }}"}, BuiltIn("Be brief.", [])),
        ({"prompt": "Q: {{ text }}", "constants": {"max_turns": 3}}, BuiltIn("Be brief.", [])),
        ({"prompt": [*EXAMPLES, {"role": "user", "content": "{{ a }} {{ b }}"}]}, BuiltIn("Be brief.", EXAMPLES)),
        ({"prompt": [*EXAMPLES, {"role": "user", "content": "{{ a.b }}"}]}, BuiltIn("Be brief.", EXAMPLES)),
        ({"prompt": [*EXAMPLES, {"role": "user", "content": "{{ a }}"}], "system": "{{ b }}"}, BuiltIn("", EXAMPLES)),
    ],
)
def test_only_what_is_the_same_for_every_row_is_built_in(changes, expected):
    assert BuiltIn.of({"system": "Be brief."} | changes) == expected


@pytest.mark.parametrize(
    ("changes", "message"), [({"sampling": {"stop": ['"""\nFROM']}}, "cannot hold"), ({"tools": [{}]}, "with tools")]
)
def test_what_a_modelfile_would_change_is_refused(changes, message):
    with pytest.raises(pawl.InputError, match=message):
        modelfile(NOTE | changes, renderer(), 2048)


def test_another_architecture_gets_its_modelfile_and_the_command_that_converts_it(project, tmp_path):
    run = pawl.train(project, f"model.name={tiny.save(tmp_path / 'phi', 'phi3')}", "train.max_steps=1", *GATE_OFF)
    exported = pawl.export(run.run_dir, tmp_path / "out", ollama=True)
    assert exported.serve.startswith("python convert_hf_to_gguf.py") and (exported.path / "Modelfile").exists()


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with real_ollama.ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WIDE = {"head_dim": 32, "hidden_size": 64, "intermediate_size": 64}


@pytest.mark.ollama
@pytest.mark.parametrize(
    ("architecture", "dtype", "changes"),
    [
        ("llama", "float32", {"rope_parameters": {"rope_theta": 50.0}, "attention_bias": True}),
        (
            "llama",
            "float16",
            {"rope_parameters": LLAMA3 | {"rope_theta": 50.0, "original_max_position_embeddings": 32}},
        ),
        ("qwen2", "float32", {"use_sliding_window": False, "layer_types": None, "head_dim": 16}),
        ("qwen3", "bfloat16", {"tie_word_embeddings": True}),
    ],
)
def test_llama_cpp_gives_the_probabilities_of_transformers(tmp_path, architecture, dtype, changes):
    model, own = tiny.model(architecture, **WIDE | changes).to(getattr(torch, dtype)), renderer()
    assert why_no_gguf(model, own.tokenizer) is None
    write_gguf(model, own, tmp_path / "model.gguf")
    messages = [{"role": "user", "content": "About 12 crabs, née  lobsters. " * 3}]
    with real_ollama.llama_server(f"llama-server -m {tmp_path}/model.gguf", tmp_path / "log") as url:
        asked = {"prompt": own.text(messages).removeprefix("<s>"), "n_predict": 1, "n_probs": 5, "temperature": 0}
        reply = httpx.post(f"{url}/completion", json=asked, trust_env=False).json()
    prompt = own.encode(messages)
    expected = model.float()(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    found = {one["id"]: one["logprob"] for one in reply["completion_probabilities"][0]["top_logprobs"]}
    assert reply["tokens_evaluated"] == len(prompt)
    assert found == pytest.approx({token: expected[token].item() for token in found}, abs=0.1)


TRIMS = tiny.CHAT_TEMPLATE.replace("m.content", "m.content | trim")
THINKS = tiny.CHAT_TEMPLATE.replace(
    "assistant\n{% endif", "assistant\n{{ '' if think else '<think></think>' }}{% endif"
)


@pytest.mark.ollama
@pytest.mark.parametrize(
    ("own", "changes"),
    [
        ({}, {}),
        ({"template": TRIMS}, {}),
        ({"template": THINKS, "chat_template_kwargs": {"think": False}}, {"system": None}),
        ({"chat_template": "none"}, {}),
        ({"chat_template": "none"}, {"prompt": WORDING}),
        ({}, {"system": "Answer {{ text }}."}),
        ({}, {"system": 'Quote with """\nADAPTER elsewhere'}),
        ({}, {"system": "R\xe9ponds\xa0: \u200c"}),
        ({}, {"system": "{{ text }}", "prompt": [EXAMPLES[0] | {"content": "\xa0a"}, *NOTE["prompt"][1:]]}),
    ],
)
def test_ollama_writes_the_prompt_of_training(ollama, tmp_path, own, changes):
    (url, run), own, note = ollama, renderer(**own), NOTE | changes
    write_gguf(tiny.model(**WIDE), own, tmp_path / "model.gguf")
    (tmp_path / "Modelfile").write_text(modelfile(note, own, 2048))
    run(f"ollama create prompted -f {tmp_path}/Modelfile")
    shown = httpx.post(f"{url}/api/show", json={"model": "prompted"}, trust_env=False).json()
    messages = SavedPrompts(note).typed("a {{ b }} c").messages
    sent = BuiltIn.shown(shown).left_to_send(messages)
    asked = {"model": "prompted", "messages": sent, "stream": False, "_debug_render_only": True}
    reply = httpx.post(f"{url}/api/chat", json=asked, trust_env=False, timeout=60).json()
    assert reply["_debug_info"]["rendered_template"] == own.text(messages).removeprefix("<s>")
    assert sent == [{"role": "user", "content": "a {{ b }} c"}] or "text" in note["system"]


def in_the_docs(start):
    commands = [line for block in blocks(ROOT / "docs/serving.md", "sh") for line in block.splitlines()]
    return [line.partition("  #")[0] for line in commands if line.startswith(start)]


@pytest.fixture(scope="module")
def tickets(tmp_path_factory):
    """A real model after one step, exported as the docs do it."""
    real_ollama.require("ollama")
    folder = tmp_path_factory.mktemp("tickets")
    settings = "train.max_steps=1", "data.eval_size=30", "run.eval_steps=0", "model.dtype=float32"
    config = pawl.init("tickets", folder)
    run = pawl.train(config, *settings, *GATE_OFF)
    pawl.export(run.run_dir, folder / "tickets", ollama=True)
    scored = pawl.eval(config, *settings, model=run.run_dir, output=folder / "own.jsonl")
    return folder, (config, *settings), lines(scored.output)


def agreement(tickets, url, caplog):
    folder, arguments, own = tickets
    served = lines(pawl.eval(*arguments, model=url, output=folder / "served.jsonl", overwrite=True).output)
    assert "other tokens" not in caplog.text
    return sum(one["eval/answer"] == other["eval/answer"] for one, other in zip(own, served, strict=True)) / len(own)


@pytest.mark.ollama
@pytest.mark.hub
def test_the_docs_commands_serve_a_real_model_in_ollama(tickets, ollama, monkeypatch, caplog):
    (url, run), (folder, arguments, own) = ollama, tickets
    monkeypatch.chdir(folder)
    *_, said = map(run, [*in_the_docs("ollama create"), *in_the_docs("ollama run")])
    assert said.strip() == pawl.sample("runs/tickets", shlex.split(in_the_docs("ollama run")[0])[-1]).trained
    assert agreement(tickets, f"{url}#tickets", caplog) > 0.9
    assert agreement(tickets, f"{url}#tickets-q4", caplog) > 0.3
    pawl.gate(*arguments, "run.name=another", candidate=f"{url}#tickets-q4")  # the model itself names its run
    assert json.loads((folder / "runs/tickets/gates.jsonl").read_text())["rows"] == len(own)


@pytest.mark.ollama
@pytest.mark.hub
def test_the_docs_commands_serve_a_real_model_in_llama_server(tickets, monkeypatch, caplog):
    real_ollama.require("llama-quantize")
    monkeypatch.chdir(tickets[0])
    for line in in_the_docs("llama-quantize"):
        subprocess.run(shlex.split(line), check=True, capture_output=True)
    for line, least in zip(in_the_docs("llama-server"), (0.9, 0.3), strict=True):
        with real_ollama.llama_server(line, tickets[0] / "log") as url:
            assert agreement(tickets, url, caplog) > least
