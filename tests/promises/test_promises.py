"""What pawl has offered keeps working, and what it has stored keeps opening."""

import shutil
from pathlib import Path

import pytest

import pawl
from pawl.config.load import load_config
from tests.projects import lines
from tests.promises.surface import PROMISED, surface


def test_the_functions_flags_and_keys_are_those_that_were_promised(tmp_path, base):
    promised, offered = set(PROMISED.read_text().splitlines()), set(surface(tmp_path, base))
    assert promised - offered == set(), "users rely on these"
    assert offered - promised == set(), "these will have to be kept: run `make format`"


def test_a_run_folder_of_format_1_opens_and_resumes(tmp_path):
    """It was written in /project, and must never be written again."""
    project = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "project")
    run_dir, config = project / "run", project / "run" / "config.yaml"
    for file in run_dir.rglob("config.yaml"):
        file.write_text(file.read_text().replace("/project", str(project)))
    before = lines(run_dir / "metrics.jsonl")

    assert pawl.train(config, resume=True).verdict.verdict == "inconclusive"
    assert pawl.eval(config, model=run_dir).rows == 4
    assert "inconclusive" in pawl.report(run_dir).path.read_text()
    pawl.train(config, "train.max_steps=3", resume=True)
    *kept, third = lines(run_dir / "metrics.jsonl")
    assert (kept, third["step"], third["grad_norm"] > 0) == (before, 3, True)


def test_a_stored_share_of_memory_does_not_outdate_the_verdict_of_a_config_that_leaves_it_out(tmp_path):
    """Format 1 holds the default of its day, 0.3, whatever the engine."""
    project = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "project")
    run_dir, config = project / "run", project / "run" / "config.yaml"
    for file in run_dir.rglob("config.yaml"):
        file.write_text(file.read_text().replace("/project", str(project)))
    verdict = (run_dir / "gate.json").read_text()

    pawl.train(config, "sampling.gpu_memory_utilization=auto", resume=True)
    assert (run_dir / "gate.json").read_text() == verdict


def test_a_stored_run_keeps_its_splits_and_what_it_trained_on(tmp_path):
    project = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "project")
    run_dir, config = project / "run", project / "run" / "config.yaml"
    for file in run_dir.rglob("config.yaml"):
        file.write_text(file.read_text().replace("/project", str(project)))
    export = pawl.export(run_dir, tmp_path / "out", adapter=True).path
    trained = lines(run_dir / "rollouts.jsonl")[0]["row"]
    for row in (trained, {name: f"{value}?" for name, value in trained.items()}):
        with pytest.raises(pawl.InputError, match="trained on 1 of the 1"):
            pawl.gate(config, "data.eval_size=null", candidate=export, eval_rows=[row])

    forms = [{name: f"{value}{mark}" for name, value in trained.items()} for mark in ("", "?", "!", ".", "??", "...")]
    assert pawl.check(config, "sft=null", "data.watch_size=1", rows=forms).watch_rows == 1


def test_a_stored_run_resumes_with_the_settings_that_it_had(tmp_path):
    """Its user's file leaves out all that has a new default."""
    project = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "project")
    run_dir = project / "run"
    for file in run_dir.rglob("config.yaml"):
        file.write_text(file.read_text().replace("/project", str(project)))
    stored = load_config(run_dir / "config.yaml")
    (project / "mine.yaml").write_text("model: {name: base}\nrun: {dir: run}\n")

    pawl.train(project / "mine.yaml", "train.max_steps=3", resume=True)
    now, third = load_config(run_dir / "config.yaml"), lines(run_dir / "metrics.jsonl")[2]
    assert (now.train.scale_rewards, now.run.eval_steps, now.run.keep_best, now.run.patience) == ("group", 0, False, 0)
    assert now.sampling.max_completion_length == stored.sampling.max_completion_length
    assert (third["learning_rate"], "update_kl" in third) == (stored.train.learning_rate, False)
    assert third["episodes"] == stored.train.prompts_per_step * stored.sampling.num_generations
