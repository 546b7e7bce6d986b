"""The learning benchmark has to keep running, and to report what happened. Nothing here is timed."""

import pytest

import pawl
from benchmarks import instructions, learning
from benchmarks.learning import Result, Trial
from benchmarks.learning_tasks import TASKS, Task
from tests import tiny


@pytest.mark.parametrize(("target", "is_reached"), [(0.6, True), (1.01, False)])
def test_a_trial_finds_when_the_target_is_reached(project, monkeypatch, target, is_reached):
    monkeypatch.setitem(TASKS, "tiny", Task(None, target, steps=10))
    result = learning.measure(Trial("tiny", "defaults", 0, project, ["gate.by=kind"]))
    assert (result.is_reached, result.steps < 10) == (is_reached, is_reached)
    assert 0.6 < result.worst_type <= result.final


def test_the_ratio_is_a_geometric_mean_over_the_tasks():
    seconds = {("tickets", "plain"): 100, ("tickets", "new"): 10, ("tools", "plain"): 10, ("tools", "new"): 25}
    table = learning.table([Result(*names, 0, value, 5, value < 100) for names, value in seconds.items()])
    assert "| tickets | 0.85 | plain | over 100 |" in table
    assert "new takes 0.50 of the time of plain" in table


@pytest.mark.parametrize("name", TASKS)
def test_each_task_is_a_project_that_can_train(name, public_data, tmp_path):
    config = TASKS[name].write(tmp_path / name, public_data / "snips")
    assert pawl.check(config, f"model.name={tiny.save(tmp_path / 'base', max_position_embeddings=4096)}").train_rows


def test_instructions_pay_by_the_share_followed_and_only_for_a_whole_paragraph():
    text = "Today " + " ".join(first + second for first in "bcdfghj" for second in "klmnpqr")
    row = {"kinds": ["no commas", "opening", "word"], "word": "water", "opening": "Today"}
    answers = (f"{text} water", text, f"So, {text}", "Today water", "Today water " * 30)
    assert [instructions.followed(answer, **row) for answer in answers] == pytest.approx([1, 2 / 3, 0, 0, 0])
