import contextlib
import shutil

import pytest
import torch
from transformers import AutoConfig
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.commands.project import EXAMPLES
from tests import tiny


def test_check_needs_no_weights_and_writes_nothing(project, base, tmp_path):
    weightless = shutil.copytree(base, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    findings = pawl.check(project, f"model.name={weightless}")
    assert (findings.train_rows, findings.eval_rows, findings.steps, findings.path) == (40, 40, 8, "fast")
    assert findings.first_prompt.startswith("<s><|start|>system\nBe brief.<|end|><|start|>user\nSay: ")
    assert findings.trainable_parameters == 2 * 4 * (64 + 48 + 48 + 64 + 3 * 80)
    assert findings.config["train"]["learning_rate"] == 0.01
    assert 0.2 < findings.smallest_detectable_gain < 0.3
    assert not (project.parent / "runs").exists()


def test_a_prompt_that_is_rendered_already_gets_a_warning(project, caplog):
    pawl.check(project, "data.prompt=<|start|>user {{ text }}")
    assert "already holds <|start|>" in caplog.text


def test_long_rope_is_used_only_within_its_original_length(project, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    phi = tiny.save(tmp_path / "phi", "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert pawl.check(project, f"model.name={phi}").prompt_tokens["limit"] == 60


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.target_modules=[qproj]", "Did you mean q_proj"),
        ("sampling.max_completion_length=5000", "context of 2048 tokens"),
        ("model.device=cuda:63", "finds no cuda:63"),
        ("model.init_kwargs.dtype=float16", "Set model.dtype instead"),
        ({"train.max_steps": 2}, "as a string"),
        ("rewards=[]", "No reward is set"),
    ],
)
def test_what_would_stop_a_run_stops_check(project, override, message):
    with pytest.raises(pawl.InputError, match=message):
        pawl.check(project, override)


def test_only_pawl_s_float32_merges_override_the_machine_s_dtype(project, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("pawl.model.hardware.choose_dtype", lambda name, _: getattr(torch, name, torch.bfloat16))
    wide, narrow = (pawl.export(trained.run_dir, tmp_path / name, dtype=name).path for name in ("float32", "bfloat16"))
    foreign = shutil.copytree(wide, tmp_path / "foreign", ignore=shutil.ignore_patterns("pawl.json"))
    found = [pawl.check(project, f"model.name={model}", "model.dtype=auto").dtype for model in (wide, narrow, foreign)]
    assert found == ["float32", "bfloat16", "bfloat16"]


def test_a_run_folder_given_as_the_base_points_at_model_adapter(project, trained):
    with pytest.raises(pawl.InputError, match=r"model\.adapter"):
        pawl.check(project, f"model.name={trained.run_dir}")


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_passes_check_and_is_never_overwritten(example, base, tmp_path):
    config = pawl.init(example, tmp_path)
    if example not in ("env-server", "gsm8k"):  # which have their own tests, with a server and with public data
        assert pawl.check(config, f"model.name={base}").train_rows > 50
    with pytest.raises(pawl.InputError, match="here already"):
        pawl.init(example, tmp_path)


def test_the_gsm8k_recipe_passes_check_with_the_override_that_its_config_and_init_both_give(
    base, tmp_path, public_data
):
    printed = CliRunner().invoke(app, ["init", "gsm8k", str(tmp_path)]).stdout.splitlines()[-1].split()
    config = tmp_path / "config.yaml"
    assert printed[3:] == " ".join(config.read_text().splitlines()[3:5]).replace("#", "").replace("\\", "").split()[3:]
    here = [f"data.train={public_data}/gsm8k/train.jsonl", f"data.eval={public_data}/gsm8k/test.jsonl"]
    findings = pawl.check(config, *printed[3:], f"model.name={base}", *here)
    assert (findings.eval_rows, findings.steps) == (50, 20)
    assert "Put the final number in \\boxed{}." in findings.first_prompt


@pytest.fixture(scope="module")
def qwen3_4b(tmp_path_factory):
    """Its shape, and no weights."""
    folder = tmp_path_factory.mktemp("qwen3-4b")
    shape = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
    shape |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "tie_word_embeddings": True}
    AutoConfig.for_model("qwen3", **shape).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return f"model={{name: {folder}, device: cuda}}", "sampling.max_completion_length=4096", "train.prompts_per_step=8"


def test_a_plan_for_a_card_needs_neither_the_card_nor_its_engine(project, qwen3_4b):
    small, middling, large = (
        pawl.check(project, *qwen3_4b, "sampling.engine=vllm-colocate", gpu=size) for size in (8, 16, 80)
    )
    assert (large.device, large.dtype, large.device_memory_gb) == ("a GPU of 80 GB", "bfloat16", 80)
    assert large.memory.weights_gb == pytest.approx(2 * 4.02, abs=0.01)
    assert [plan.memory.fits for plan in (small, middling, large)] == [False, True, True]
    assert [plan.memory.vllm.fits for plan in (small, middling, large)] == [False, False, True]
    one_answer = 4096 * 36 * 2 * 8 * 128 * 2 / 1e9
    assert middling.memory.cache_gb / middling.memory.answers_at_once == pytest.approx(one_answer, rel=0.01)
    assert 1 < middling.memory.answers_at_once < large.memory.answers_at_once == 64 and middling.memory_gb < 16


def test_the_plan_is_printed_with_what_to_do_if_it_does_not_fit(project, qwen3_4b):
    printed = CliRunner().invoke(app, ["check", str(project), *qwen3_4b, "--gpu", "8"]).stdout
    assert "weights 8.0" in printed and "It does not fit. Set model.quantize" in printed
    assert "colocated, it does not fit" in printed


@pytest.mark.parametrize(("options", "message"), [({"gpu": 0}, "such as 24"), ({"gpu": 24, "time": True}, "one at")])
def test_a_plan_that_makes_no_sense_is_refused(project, options, message):
    with pytest.raises(pawl.InputError, match=message):
        pawl.check(project, **options)


def test_timing_takes_two_steps_and_leaves_no_trace_and_sees_no_held_out_row(project):
    (project.parent / "demos.csv").write_text("text,completion\n1 bird,Z\n2 birds,ZZ\n")
    settings, seen, steps = ("sft={data: demos.csv, max_steps: 50}", "train.max_steps=1000"), set(), set()

    def reward(completion_ids, text, trainer_state, **_):
        seen.update(text)
        steps.update([trainer_state.global_step] if len(text) > 1 else [])
        return [ids[0] for ids in completion_ids]

    held_out = [{"text": f"held out {number}"} for number in range(40)]
    with contextlib.chdir(project.parent):
        time = pawl.check(project, *settings, time=True, rewards=[reward], eval_rows=held_out).time
    assert steps == {0, 1} and not any("held out" in text for text in seen)
    assert not (project.parent / "runs").exists()
    parts = time.loading_seconds, time.sft_seconds, time.training_seconds, time.gate_seconds
    assert min(parts) > 0 and time.total_seconds == pytest.approx(sum(parts))
    assert time.training_seconds >= 999 * time.step_seconds


@pytest.mark.parametrize("watch", ["run.eval_steps=0", "run.eval_steps=1"])
def test_the_time_left_after_the_last_step_is_the_gate_s(project, caplog, watch):
    caplog.set_level("INFO", "pawl")
    for gate in ("true", "false"):
        pawl.train(project, "train.max_steps=1", "run.merge=false", watch, f"gate.enabled={gate}", f"run.name=g{gate}")
    gated, ungated = (record.progress.seconds_left for record in caplog.records if hasattr(record, "progress"))
    assert gated > ungated == 0


def test_the_pace_of_sampling_counts_the_groups_that_were_replaced(project, monkeypatch):
    counted = []
    monkeypatch.setattr("pawl.training.grpo.share_of_one_row", lambda groups, _: counted.append(len(groups)) or 1.0)
    settings = "train={max_steps: 1, prompts_per_step: 2, replace_tied_groups: 2, audit: false}", "gate.enabled=false"
    pawl.train(project, *settings, "run.merge=false", rewards=[lambda completions: [0.0] * len(completions)])
    assert counted == [6]


@pytest.mark.hub
def test_the_first_example_trains_on_the_real_model(tmp_path):
    from tests.projects import GATE_OFF, lines, manifest

    run = pawl.train(
        pawl.init("tickets", tmp_path), *GATE_OFF, "train.max_steps=1", "run.eval_steps=0", "model.dtype=float32"
    )
    (metrics,) = lines(run.run_dir / "metrics.jsonl")
    assert metrics["grad_norm"] > 0 and metrics["logprob_gap"] < 1e-3
    assert len(manifest(run.run_dir)["model"]["revision"]) == 40


def test_check_shows_how_the_user_s_environment_opens_or_why_it_cannot(project):
    (project.parent / "game.py").write_text(
        "class Game:\n"
        "    def __init__(self, column): self.column = column\n"
        "    def reset(self, row): return [{'role': 'user', 'content': 'Pick ' + row[self.column]}]\n"
        "    def step(self, message): return [], 0.0, True\n"
    )
    settings = (f"env.use={project.parent}/game.py:Game", "data.prompt=null")
    assert "Pick cats" in pawl.check(project, *settings, "env.options.column=kind").first_prompt.replace("dogs", "cats")
    with pytest.raises(pawl.InputError, match=r"rows\.jsonl:\d+  The environment cannot begin.*KeyError"):
        pawl.check(project, *settings, "env.options.column=kynd")
