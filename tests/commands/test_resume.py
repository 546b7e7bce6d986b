import errno
import itertools
import json
import os
import signal

import pytest
import torch

import pawl
from pawl.runs.checkpoint import TrainState, newest_checkpoint, save_checkpoint
from pawl.runs.folder import RunFolder
from pawl.training.step import Learner, LocalBackprop
from tests.processes import forked
from tests.projects import GATE_OFF, REWARDS, manifest, outcome


def checkpoints(run_dir):
    return sorted(path.name for path in run_dir.glob("checkpoints/*"))


@pytest.mark.parametrize(
    "settings",
    [
        ["run.eval_steps=2", "train.replace_tied_groups=1", "sampling.num_generations=3"],
        ["train.beta=0.1", "train.num_iterations=2", "lora.dropout=0.1", "train.warmup_steps=4", "model.dtype=float16"],
    ],
)
def test_three_steps_and_three_more_are_six(project, settings):
    whole = pawl.train(project, *GATE_OFF, *settings, "train.max_steps=6", "run.name=whole")
    pawl.train(project, *GATE_OFF, *settings, "train.max_steps=3")
    halves = pawl.train(project, *GATE_OFF, *settings, "train.max_steps=6", resume=True)
    assert outcome(halves.run_dir) == outcome(whole.run_dir)


@pytest.mark.parametrize(
    ("sent", "code", "status"),
    [("SIGINT", 130, "interrupted"), ("SIGTERM", 143, "interrupted"), ("SIGKILL", -9, "running")],
)
def test_a_signal_loses_nothing(project, sent, code, status):
    settings = [
        *GATE_OFF,
        "run.save_steps=3",
        "train.lr_scheduler_type=cosine",
        f"rewards.0.use={project.parent}/rewards.py:signalling",
    ]
    environment = {"SIGNAL": str(getattr(signal, sent).value), "SIGNAL_STEP": "6"}
    with forked("pawl", "train", project, *settings, environment=environment) as process:
        _, errors = process.communicate()
    run_dir = project.parent / "runs" / "config"
    assert (process.returncode, manifest(run_dir)["status"]) == (code, status)
    assert "Traceback" not in errors
    assert checkpoints(run_dir) == ["step-000003", *["step-000005"] * (code > 0)]
    with (run_dir / "metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "torn')
    pawl.train(project, *settings, resume=True)
    assert outcome(run_dir) == outcome(pawl.train(project, *settings, "run.name=whole").run_dir)


def test_only_the_newest_checkpoints_are_kept(project):
    run = pawl.train(project, *GATE_OFF, "run.save_steps=3", "run.save_total_limit=2")
    assert checkpoints(run.run_dir) == ["step-000006", "step-000008"]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(project, caplog):
    run = pawl.train(project, *GATE_OFF, "run.save_steps=4")
    expected, weights = outcome(run.run_dir), run.run_dir / "checkpoints/step-000008/optimizer.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    assert outcome(pawl.train(project, *GATE_OFF, "run.save_steps=4", resume=True).run_dir) == expected
    assert f"step-000008 is damaged, in {weights}" in caplog.text
    longer = pawl.train(project, "train.max_steps=9", resume=True)
    assert outcome(longer.run_dir) == outcome(pawl.train(project, *GATE_OFF, "train.max_steps=9", "run.name=b").run_dir)


@pytest.mark.parametrize("log", ["rollouts", "metrics"])
def test_a_log_that_cannot_grow_is_named_and_costs_no_step(project, log):
    run_dir = project.parent / "runs" / "config"

    def filling(completion_ids, trainer_state, **_):
        if trainer_state.global_step == 2 and not (kept := project.parent / log).exists():
            (run_dir / f"{log}.jsonl").rename(kept)
            (run_dir / f"{log}.jsonl").symlink_to("/dev/full")
        return [ids[0] for ids in completion_ids]

    with pytest.raises(OSError, match=rf"No space left on device: .*{log}\.jsonl"):
        pawl.train(project, *GATE_OFF, "train.max_steps=4", rewards=[filling])
    assert checkpoints(run_dir) == ["step-000002" if log == "rollouts" else "step-000003"]
    assert not list(run_dir.glob(".room*"))


@pytest.mark.parametrize("state", ["", "[]", '{"sha256": 1}', '{"sha256": {}, "position": {"stop": 2}}'])
def test_a_checkpoint_whose_state_has_another_shape_is_damaged(tmp_path, state):
    for step in (1, 2):
        save_checkpoint(tmp_path, TrainState(step), lambda _: None, keep=None)
    (tmp_path / "step-000002" / "state.json").write_text(state)
    assert newest_checkpoint(tmp_path) == (tmp_path / "step-000001", TrainState(1))


def test_a_reward_s_bug_leaves_a_checkpoint_to_go_on_from(project):
    def buggy(completion_ids, trainer_state, **_):
        return [1.0] if trainer_state.global_step == 2 else [ids[0] for ids in completion_ids]

    with pytest.raises(pawl.RunError, match="buggy"):
        pawl.train(project, *GATE_OFF, rewards=[buggy])
    assert checkpoints(project.parent / "runs" / "config") == ["step-000002"]


@pytest.mark.parametrize(("failing_pass", "saved"), [(2, ["step-000001"]), (3, [])])
def test_running_out_of_memory_saves_the_last_whole_step_and_never_half_of_one(
    project, monkeypatch, failing_pass, saved
):
    backward, passes, settings = (
        LocalBackprop.forward_backward,
        itertools.count(),
        (*GATE_OFF, "train.num_iterations=2"),
    )

    def until_full(self, *arguments):
        if next(passes) == failing_pass:
            raise torch.OutOfMemoryError
        return backward(self, *arguments)

    monkeypatch.setattr(LocalBackprop, "forward_backward", until_full)
    with pytest.raises(pawl.RunError, match=r"train\.token_budget"):
        pawl.train(project, *settings)
    assert checkpoints(project.parent / "runs" / "config") == saved
    resumed = pawl.train(project, *settings, resume=True)
    assert outcome(resumed.run_dir) == outcome(pawl.train(project, *settings, "run.name=whole").run_dir)


def test_a_resume_reports_what_changed_and_refuses_what_it_cannot_honour(project, caplog):
    pawl.train(project, *GATE_OFF, "train.max_steps=1")
    with pytest.raises(pawl.InputError, match=r"lora\.r was 4 and is now 8"):
        pawl.train(project, *GATE_OFF, "lora.r=8", resume=True)
    (project.parent / "rewards.py").write_text(REWARDS + "# edited")
    pawl.train(project, *GATE_OFF, "train.max_steps=2", resume=True)
    assert "train.max_steps was 1 and is now 2" in caplog.text and "rewards.py has been edited" in caplog.text
    with pytest.raises(pawl.InputError, match="has taken 2 steps"):
        pawl.train(project, *GATE_OFF, "train.max_steps=1", resume=True)
    with pytest.raises(pawl.InputError, match=r"data\.eval_size was 40 and is now 9\. To resume as it was"):
        pawl.train(project, *GATE_OFF, "data.eval_size=9", resume=True)
    with (project.parent / "rows.jsonl").open("a") as rows:
        rows.write(json.dumps({"text": "one more"}) + "\n")
    with pytest.raises(pawl.InputError, match="rows are not those that this run began with"):
        pawl.train(project, *GATE_OFF, resume=True)


def test_a_finished_run_with_no_checkpoint_is_not_trained_over(project):
    pawl.train(project, *GATE_OFF, "train.max_steps=1", "run.save_steps=0")
    with pytest.raises(pawl.InputError, match="kept no checkpoint"):
        pawl.train(project, "train.max_steps=2", resume=True)


def test_a_run_stopped_at_the_gate_needs_no_checkpoint_to_finish(project, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("pawl.commands.evidence.gate_verdict", lambda *_: 1 / 0)
        pawl.train(project, "run.save_steps=0")
    expected = outcome(project.parent / "runs" / "config")
    monkeypatch.setattr(Learner, "step", None)
    resumed = pawl.train(project, "run.save_steps=0", resume=True)
    assert resumed.model and outcome(resumed.run_dir) == expected


def test_a_verdict_is_not_rolled_again_unless_the_settings_change(project):
    first = pawl.train(project)
    written = (first.run_dir / "gate.json").stat().st_mtime_ns
    assert pawl.train(project, "sampling.timeout=5", resume=True).verdict == first.verdict
    assert (first.run_dir / "gate.json").stat().st_mtime_ns == written

    shorter = pawl.train(project, "sampling.max_completion_length=2", resume=True).verdict
    assert shorter.metrics["reward"].after <= 0.5 and "look 2 at the same held-out rows" in shorter.notes[0]


def test_a_model_that_was_merged_without_the_gate_goes_when_the_gate_refuses_it(project):
    assert pawl.train(project, "gate.enabled=false").model
    assert pawl.train(project, "gate.enabled=true", "gate.min_gain=0.99", resume=True).model is None
    assert pawl.train(project, resume=True).model is None


@pytest.mark.parametrize("foreign", ['{"tool": "other"}', "[1]"])
def test_another_tool_s_run_json_is_left_alone(tmp_path, foreign):
    (tmp_path / "run.json").write_text(foreign)
    with pytest.raises(pawl.InputError, match="other files in it"):
        RunFolder(tmp_path).refuse_if_taken("train", resume=True)


def test_a_second_process_cannot_use_the_folder(project):
    run_dir = pawl.train(project, *GATE_OFF, "train.max_steps=1").run_dir
    with RunFolder(run_dir).claimed("train", resume=True), pytest.raises(pawl.InputError, match="Another process"):
        pawl.train(project, *GATE_OFF, resume=True)


@pytest.mark.parametrize("room", [3, 16])
def test_a_disk_that_fills_up_at_any_point_is_named_and_loses_nothing(project, monkeypatch, room):
    settings, writes = (*GATE_OFF, "train.max_steps=4", "run.save_steps=2"), itertools.count()

    def fsync(_):
        if next(writes) >= room:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        pawl.train(project, *settings)
    resumed = pawl.train(project, *settings, resume=True)
    assert outcome(resumed.run_dir) == outcome(pawl.train(project, *settings, "run.name=whole").run_dir)
