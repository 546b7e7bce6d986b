import os

import pytest

import pawl
from pawl.runs.folder import RunFolder
from pawl.runs.resume import load_settings
from tests.projects import GATE_OFF, manifest

FIRST = (*GATE_OFF, "train.max_steps=1", "sampling.temperature=0.7", "rewards.0.weight=2", "train.learning_rate=2e-4")


@pytest.fixture
def run(project):
    return RunFolder(pawl.train(project, *FIRST).run_dir)


def resumed(source, *overrides):
    return load_settings(source, overrides, resume=True).config


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_a_resume_changes_only_what_the_command_or_an_edit_changes(project, run):
    first = load_settings(project, FIRST, resume=False).config
    assert resumed(project) == first
    assert resumed(project, "train.max_steps=5").train == first.train.model_copy(update={"max_steps": 5})

    edit(project, "max_steps: 8, prompts_per_step: 4,", "max_steps: 3, beta: 0.1,")
    edit(project, "range: [0, 1]", "range: [0, 2]")
    edit(project, "sampling: {max_completion_length: 4, max_generations: 1}", "")
    config = resumed(project)
    assert config.train == first.train.model_copy(update={"max_steps": 3, "beta": 0.1, "prompts_per_step": 8})
    assert (config.rewards[0].range, config.rewards[0].weight, config.gate.enabled) == ((0, 2), 2, False)
    assert (config.sampling.max_completion_length, config.sampling.temperature) == ("auto", 0.7)


def test_an_edit_counts_once_and_a_refused_one_is_not_forgotten(project, run):
    edit(project, "max_steps: 8", "max_steps: 2")
    pawl.train(project, "train.max_steps=3", resume=True)
    pawl.train(run.config, resume=True)
    assert resumed(project).train.max_steps == 3
    edit(project, "r: 4", "r: 8")
    for _ in range(2):
        with pytest.raises(pawl.InputError, match=r"lora\.r was 4 and is now 8"):
            pawl.train(project, resume=True)


def test_a_reward_can_become_another_kind(project, run):
    edit(project, '"rewards.py:low_tokens", range: [0, 1]', "length, max: 3")
    assert [(reward.use, reward.weight) for reward in resumed(project).rewards] == [("length", 1)]


def test_a_bad_edit_is_reported_on_its_line(project, run):
    edit(project, "audit: false", "audit: false, bet: 1")
    with pytest.raises(pawl.InputError, match=r"config\.yaml:12  train\.bet is not a setting"):
        resumed(project)


def test_a_value_that_was_overridden_is_not_written_down(project):
    edit(project, "device: cpu", "device: cpu, init_kwargs: {token: made-up-secret}")
    run_dir = pawl.train(project, *FIRST, "model.init_kwargs={}").run_dir
    assert "made-up-secret" not in str(manifest(run_dir))


def test_a_stored_run_without_hashes_keeps_its_overrides(project, run):
    run.record(written=None)
    assert (resumed(project).train.max_steps, resumed(project).gate.enabled) == (1, False)
    edit(project, "max_steps: 8", "max_steps: 9")
    os.utime(project, (2e9, 2e9))
    assert (resumed(project).train.max_steps, resumed(project).gate.enabled) == (9, False)
