import itertools
import json
import signal

import pytest

import pawl
from pawl.config.sweep import split_axes
from pawl.runtime import model
from tests.processes import forked
from tests.projects import GATE_OFF, lines, manifest, outcome

WATCHED = ("data.watch_size=8", "run.eval_steps=4")
RATES = "train.learning_rate=1e-6,1e-2,1e-5"


def test_losers_are_dropped_early_and_the_winner_is_the_run_that_train_would_give(project, monkeypatch):
    loads, load = [], model.load_policy
    monkeypatch.setattr(model, "load_policy", lambda *arguments: loads.append(1) or load(*arguments))
    settings = (*WATCHED, "train.lr_scheduler_type=linear")
    result = pawl.sweep(project, RATES, *settings)
    assert (result.arms[0].name, [arm.steps for arm in result.arms]) == ("2-learning_rate=1e-2", [8, 4, 2])
    assert (result.verdict.promoted, result.model, len(loads)) == (True, result.run_dir / "model", 1)
    assert [(arm.run_dir / "gate.json").exists() for arm in result.arms] == [True, False, False]
    assert len(json.loads((result.run_dir / "looks.json").read_text())[0]["looks"]) == 1

    alone = pawl.train(project, *settings, "run.name=alone")
    assert outcome(result.arms[0].run_dir) == outcome(alone.run_dir)
    assert outcome(result.run_dir)[0] == outcome(alone.run_dir)[0]
    report = pawl.report(result.run_dir)
    assert [run.headline.title for run in report.runs] == ["Promoted", "Dropped", "Dropped"]
    assert report.path == result.run_dir / "report.html"
    later = pawl.gate(project, *WATCHED, candidate=result.arms[1].run_dir)
    assert "look 2" in later.notes[0]
    extended = pawl.train(
        result.arms[0].run_dir / "config.yaml", "train.max_steps=9", "run.keep_best=false", resume=True
    )
    assert "look 3" in extended.verdict.notes[0]


def test_the_arms_share_one_warm_start(project, caplog):
    demonstrations = project.parent / "demonstrations.jsonl"
    demonstrations.write_text(json.dumps({"text": "hello", "completion": "a"}) + "\n")
    warm_start = f"sft={{data: {demonstrations}, max_steps: 2}}"
    result = pawl.sweep(project, "sampling.temperature=0.7,1", warm_start, *WATCHED, *GATE_OFF)
    assert caplog.text.count("Warm start:") == 1
    assert {manifest(run.run_dir)["start"] for run in result.arms} == {manifest(result.run_dir)["start"]} != {None}
    with pytest.raises(pawl.InputError, match=r"lora.r .*goes on from one adapter"):
        pawl.sweep(project, "lora.r=2,4", warm_start, *WATCHED, "run.name=ranks")


def test_ranks_and_rewards_can_be_swept_together(project):
    def low_tokens(completion_ids, **_):
        return [sum(4 <= token < 90 for token in ids) / 4 for ids in completion_ids]

    given = {"rewards": [low_tokens], "metrics": [{"use": low_tokens, "range": [0, 1]}]}
    result = pawl.sweep(project, "rewards.0.weight=-1,1", "lora.r=2,8", *WATCHED, "train.max_steps=12", **given)
    assert "weight=1-" in result.arms[0].name
    ranks = {json.loads((arm.run_dir / "adapter" / "adapter_config.json").read_text())["r"] for arm in result.arms}
    assert (ranks, result.verdict.promoted) == ({2, 8}, True)


def test_an_arm_that_fails_is_out_and_the_rest_go_on(project, caplog):
    result = pawl.sweep(project, "sampling.top_k=1,0", "train.max_tied_steps=2", *WATCHED, *GATE_OFF)
    assert [(arm.name, arm.score is None) for arm in result.arms] == [("2-top_k=0", False), ("1-top_k=1", True)]
    assert "nothing to learn from" in caplog.text


def test_a_reward_that_breaks_down_stops_the_sweep_and_drops_no_arm(project):
    calls = itertools.count()

    def failing(completion_ids, **_):
        return [None if 10 < next(calls) // 8 < 40 else sum(ids) / 1000 for ids in completion_ids]

    with pytest.raises(pawl.RunError, match=r"could not be scored|No answer was scored"):
        pawl.sweep(project, "train.seed=0,1", "data.watch_size=8", *GATE_OFF, rewards=[failing])
    assert "rungs" not in manifest(project.parent / "runs" / "config")


def test_a_killed_sweep_resumes_to_the_same_result(project):
    settings = [RATES, *WATCHED, *GATE_OFF, f"rewards.0.use={project.parent}/rewards.py:signalling"]
    environment = {"SIGNAL": str(signal.SIGKILL.value), "SIGNAL_STEP": "4"}
    with forked("pawl", "sweep", project, *settings, environment=environment) as process:
        process.communicate()
    assert process.returncode == -9
    with pytest.raises(pawl.InputError, match=f"began with {RATES}"):
        pawl.sweep(project, "train.learning_rate=1e-6,1e-2", resume=True)
    resumed, whole = pawl.sweep(project, RATES, resume=True), pawl.sweep(project, *settings, "run.name=whole")
    assert [outcome(arm.run_dir) for arm in resumed.arms] == [outcome(arm.run_dir) for arm in whole.arms]
    assert len(lines(resumed.arms[0].run_dir / "metrics.jsonl")) == 8
    assert pawl.sweep(project, RATES, resume=True) == resumed


def test_the_command_prints_the_standings(project):
    with forked("pawl", "sweep", project, RATES, *WATCHED, "--json", environment={}) as process:
        output, _ = process.communicate()
    result = json.loads(output)
    assert (process.returncode, result["gate"]["verdict"], result["arms"][0]["steps"]) == (0, "promoted", 8)


def test_only_a_comma_outside_brackets_and_quotes_lists_values():
    fixed = ["rewards.0.range=[0, 1]", 'data.system="Be brief, please"', "run.name=a", "data.prompt={{ a }}: b"]
    axes, rest = split_axes(
        ["lora.target_modules=[q_proj, v_proj],all-linear", "train.learning_rate=auto, 1e-4", *fixed]
    )
    assert axes == {
        "lora.target_modules": ['["q_proj", "v_proj"]', "all-linear"],
        "train.learning_rate": ["auto", "1e-4"],
    }
    assert rest == fixed


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        (["train.seed=1", *WATCHED], "nothing to sweep"),
        (["train.seed=1,1", *WATCHED], "each of its values once"),
        (["train.seed=1,2"], "there are none. Set data.watch_size"),
        (["train.learning_rat=1,2", *WATCHED], "Did you mean train.learning_rate"),
        (["train.learning_rate=1,-2", *WATCHED], "learning_rate"),
        (["gate.alpha=0.05,0.1", *WATCHED], "cannot be swept"),
        (["data.system=Be brief, please", *WATCHED], "put it in quotes"),
        (["rewards.0.weight=1,2", *WATCHED], "a score in common"),
        ([f"{key}=1,2,3,4,5" for key in ("train.seed", "lora.r", "lora.alpha")], "125 arms"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_before_it_starts(project, overrides, error):
    with pytest.raises(pawl.InputError, match=error):
        pawl.sweep(project, *overrides)
    assert not (project.parent / "runs").exists()
