import shutil

import pytest
import torch

import pawl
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
    if example != "env-server":  # which has its own test, with its server
        assert pawl.check(config, f"model.name={base}").train_rows > 50
    with pytest.raises(pawl.InputError, match="here already"):
        pawl.init(example, tmp_path)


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
