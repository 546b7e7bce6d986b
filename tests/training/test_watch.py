import json

import pytest
from safetensors.torch import load_file

import pawl
from pawl.runs.checkpoint import WatchState
from pawl.training.watch import after_scoring, stalled, watch_score
from tests.projects import GATE_OFF, lines, manifest, outcome

WATCHED = ("run.eval_steps=2", "data.watch_size=8", "run.save_steps=2", "run.stop_on_collapse=false")


def turns_at_step_4(completion_ids, trainer_state, **_):
    """What it teaches at first is what the metric wants, and then the opposite."""
    sign = 1 if trainer_state.global_step < 4 else -1
    return [sign * share for share in low_tokens(completion_ids)]


def low_tokens(completion_ids, **_):
    return [sum(4 <= token < 90 for token in ids) / 4 for ids in completion_ids]


def noise(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def flat(completion_ids, **_):
    return [1.0] * len(completion_ids)


def train(project, *settings, **options):
    metrics = [{"use": low_tokens, "range": [0, 1]}]
    return pawl.train(project, *WATCHED, *settings, rewards=[turns_at_step_4], metrics=metrics, **options)


def weights(folder):
    return {name: tensor.tolist() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}


def test_the_gate_and_the_merge_get_the_step_that_did_best(project):
    best = train(project, "train.max_steps=16", "run.patience=0")
    looks = {look["step"]: look["metrics"]["low_tokens"] for look in lines(best.run_dir / "watch.jsonl")}
    kept = manifest(best.run_dir)["kept_step"]
    assert looks[kept] == max(looks.values()) > looks[16]
    assert weights(best.adapter) == weights(best.run_dir / "checkpoints" / f"step-{kept:06d}")
    assert f"step {kept} kept" in (best.run_dir / "report.html").read_text()

    last = train(project, "train.max_steps=16", "run.patience=0", "run.keep_best=false", "run.name=last")
    assert weights(last.adapter) == weights(last.run_dir / "checkpoints" / "step-000016")
    assert (best.verdict.promoted, last.verdict.promoted) == (True, False)


def test_the_best_step_outlives_its_checkpoint_and_stays_out_of_an_export(project, tmp_path):
    settings = (*GATE_OFF, "run.patience=0", "run.save_total_limit=1")
    whole = train(project, *settings, "train.max_steps=16", "run.name=whole")
    train(project, *settings, "train.max_steps=13")
    halves = train(project, "train.max_steps=16", resume=True)
    assert manifest(halves.run_dir)["kept_step"] < 12
    assert outcome(halves.run_dir) == outcome(whole.run_dir)
    checkpoint = halves.run_dir / "checkpoints" / "step-000016"
    exported = pawl.export(checkpoint, tmp_path / "out", adapter=True).path
    assert [(folder / "best.safetensors").exists() for folder in (checkpoint, exported)] == [True, False]


def test_a_run_that_has_stopped_improving_ends_and_can_be_told_to_go_on(project, caplog):
    given = {"rewards": [noise], "metrics": [{"use": flat, "range": [0, 1]}]}
    run = pawl.train(project, *GATE_OFF, *WATCHED, "train.max_steps=14", **given)
    assert manifest(run.run_dir)["steps"] == 12
    assert "Stopped early, after step 12. It has stopped improving" in caplog.text
    assert "stopped improving" in (run.run_dir / "report.html").read_text()
    assert manifest(pawl.train(project, resume=True, **given).run_dir)["steps"] == 12
    assert manifest(pawl.train(project, "run.patience=0", resume=True, **given).run_dir)["steps"] == 14


def first_stop(scores, rewards):
    state = WatchState()
    for look, (score, reward) in enumerate(zip(scores, rewards, strict=True), 1):
        state = after_scoring(state.after_step(1, [reward]), 10 * look, score, top_score=1)
        if stalled(state, 10 * look, patience=5):
            return 10 * look
    return None


def test_a_rising_reward_or_a_long_climb_buys_patience():
    rising = [look / 100 for look in range(40)]
    assert first_stop([0.5] * 40, [0.5] * 40) == 60
    assert first_stop([0.5] * 40, rising) is None
    assert first_stop([1.0] * 40, rising) == 60
    assert first_stop([min(score, 0.19) for score in rising], [0.5] * 40) == 300


def test_leaving_rows_unscored_does_not_make_a_step_the_best():
    assert watch_score([1, None, None, None], [1] * 4, (0, 1)) == 0.25
    assert watch_score([1, None, None, None], [1, 0, 1, 1], None) == 0.25
    assert watch_score([None] * 4, [1] * 4, (0, 1)) is None


def test_an_extension_stops_where_an_unbroken_run_would(project):
    given = {"rewards": [noise], "metrics": [{"use": flat, "range": [0, 1]}]}
    pawl.train(project, *GATE_OFF, *WATCHED, "train.max_steps=12", **given)
    assert manifest(pawl.train(project, "train.max_steps=14", resume=True, **given).run_dir)["steps"] == 12


def test_an_extension_with_no_new_best_keeps_its_verdict_and_spends_no_look(project):
    first = train(project, "train.max_steps=12", "run.patience=0")
    looks = (first.run_dir / "looks.json").read_text()
    longer = train(project, "train.max_steps=14", resume=True)
    assert (longer.verdict, longer.candidate, manifest(longer.run_dir)["steps"]) == (first.verdict, None, 14)
    assert (first.run_dir / "looks.json").read_text() == looks
    last = train(project, "run.keep_best=false", resume=True)
    assert weights(last.candidate) == weights(last.run_dir / "checkpoints" / "step-000014")


def test_a_resume_under_other_settings_scores_the_best_again_and_keeps_it(project):
    first = manifest(train(project, *GATE_OFF, "train.max_steps=12", "run.patience=0").run_dir)
    scaled = [{"use": low_tokens, "range": [0, 1], "weight": 0.01}]
    for steps in (12, 14):
        run = pawl.train(project, f"train.max_steps={steps}", rewards=[turns_at_step_4], metrics=scaled, resume=True)
    now = manifest(run.run_dir)
    assert (now["kept_step"], now["watch_score"]) == (first["kept_step"], pytest.approx(first["watch_score"] / 100))


def test_a_metric_that_needs_labels_which_only_the_held_out_rows_have_leaves_the_choice_to_the_reward(project):
    rows = [{"text": f"row {number}"} for number in range(300)]
    labelled = [{"text": f"other {number}", "answer": "a", "kind": "k"} for number in range(40)]
    metrics = [{"use": "exact_match"}, {"use": flat, "range": [0, 1]}]
    settings = ("gate.by=kind", "run.eval_steps=1", "train.max_steps=1")
    run = pawl.train(project, *settings, rows=rows, eval_rows=labelled, metrics=metrics)
    assert manifest(run.run_dir)["watch_score"] == lines(run.run_dir / "watch.jsonl")[-1]["reward"] < 1


@pytest.mark.parametrize(("rows", "watched"), [(239, 0), (240, 40), (900, 100)])
def test_rows_are_watched_by_default_where_there_are_enough(project, rows, watched):
    assert pawl.check(project, rows=[{"text": f"row {number}"} for number in range(rows)]).watch_rows == watched


def test_by_default_watching_takes_about_a_tenth_of_the_work(project):
    rows = [{"text": f"row {number}"} for number in range(900)]
    settings = (*GATE_OFF, "train.prompts_per_step=2", "run.patience=0", "train.max_tied_steps=0")
    short = pawl.train(project, *settings, "run.name=short", "train.max_steps=10", "data.watch_size=4", rows=rows)
    assert not (short.run_dir / "watch.jsonl").exists()
    run = pawl.train(project, *settings, "train.max_steps=50", rows=rows)
    first = lines(run.run_dir / "watch.jsonl")[1]["step"]
    answers_watched, answers_trained = 100, first * 2 * 8
    assert 0.03 < answers_watched / (3 * answers_trained) < 0.12


def test_a_warm_start_that_saw_the_watch_rows_is_not_refused(project):
    rows = [{"text": f"row {number}", "completion": "a"} for number in range(300)]
    (project.parent / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    warm_start = f"sft={{data: {project.parent}/rows.jsonl, max_steps: 1}}"
    pawl.sft(project, warm_start, "run.eval_steps=0")
    assert pawl.check(project, warm_start).watch_rows == 0
    assert manifest(pawl.train(project, warm_start, *GATE_OFF, "train.max_steps=1").run_dir)["steps"] == 1
