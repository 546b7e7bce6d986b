import json
from collections import Counter

import pytest

import pawl
from pawl.commands.models import resolve_model
from pawl.commands.setup import open_job
from pawl.runs.folder import RunFolder
from tests import tiny
from tests.projects import GATE_OFF, lines, manifest


def metric(project, function, **settings):
    return {"use": f"{project.parent}/rewards.py:{function}", "range": [0, 1], **settings}


def test_the_gate_alone_repeats_the_verdict_and_eval_gives_its_means(project, trained):
    assert pawl.gate(project, candidate=trained.run_dir) == trained.verdict
    before, after = (pawl.eval(project, model=model) for model in (None, trained.adapter))
    compared, score = trained.verdict.metrics["reward"], after.metrics["reward"]
    assert (before.metrics["reward"].mean, score.mean, after.rows) == (compared.before, compared.after, 40)
    assert score.low < score.mean <= score.high


def test_a_run_that_was_not_gated_or_not_promoted_takes_the_verdict_and_loses_none(project, base):
    run = pawl.train(project, *GATE_OFF).run_dir
    few = pawl.gate(project, "data.eval_size=2", candidate=run)
    assert few.verdict == RunFolder(run).read_verdict().verdict == "inconclusive"
    fresh = [{"text": f"{number} owls"} for number in range(40)]
    assert pawl.gate(project, candidate=run, eval_rows=fresh) == RunFolder(run).read_promotion()
    assert pawl.report(run).runs[0].headline.outcome == "promoted" and len(lines(run / "answers.jsonl")) == 40

    # Neither a later doubt nor another question takes a promotion away.
    pawl.gate(project, "data.eval_size=3", candidate=run / "adapter")
    for _ in range(2):
        pawl.gate(project, candidate=base, incumbent=run)
    assert RunFolder(run).read_verdict().promoted
    records = [(line["candidate"], line["verdict"]) for line in lines(run / "gates.jsonl")]
    assert records == [
        (str(run), "inconclusive"),
        (str(run), "promoted"),
        (str(run / "adapter"), "inconclusive"),
        (str(base), "rejected"),
    ]


def test_a_verdict_on_another_question_is_not_the_run_s_and_one_that_is_replaced_is_kept(project, trained):
    result = pawl.train(project, "train.max_steps=1", "train.learning_rate=1e-9")
    pawl.gate(project, candidate=result.run_dir, incumbent=trained.adapter)
    pawl.gate(project, "gate.alpha=0.5", candidate=result.run_dir)
    assert RunFolder(result.run_dir).read_verdict() == result.verdict
    later = pawl.gate(project, "data.eval_size=20", candidate=result.run_dir)
    assert RunFolder(result.run_dir).read_verdict() == later
    assert [line["rows"] for line in lines(result.run_dir / "gates.jsonl")] == [40, 40, 40, 20]
    (result.run_dir / "gate.json").write_text("{")
    assert pawl.gate(project, "data.eval_size=20", candidate=result.run_dir) == RunFolder(result.run_dir).read_verdict()


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_is_not_promoted_over_itself(project, base, temperature):
    verdict = pawl.gate(project, f"gate.temperature={temperature}", candidate=base)
    assert (verdict.verdict, verdict.metrics["reward"].gain) == ("inconclusive", 0)


def test_a_candidate_is_not_gated_on_rows_that_it_trained_on(project, trained, caplog):
    everything = {"eval_rows": lines(project.parent / "rows.jsonl"), "rows": [{"text": "other"}]}
    with pytest.raises(pawl.InputError, match="trained on 32 of the 80 held-out rows"):
        pawl.gate(project, "data.eval_size=null", candidate=trained.model, **everything)
    pawl.eval(project, "data.eval_size=null", model=trained.run_dir, **everything)
    assert "Its scores flatter it" in caplog.text


def test_rows_that_an_earlier_run_trained_on_count_too(project, trained, caplog):
    data = {"eval_rows": lines(project.parent / "rows.jsonl"), "rows": [{"text": "other"}]}
    child = pawl.train(
        project, *GATE_OFF, "data.eval_size=null", "train.max_steps=1", f"model.adapter={trained.adapter}", **data
    )
    assert "32 of the 80 held-out rows" in caplog.text and "leaves them out" in caplog.text
    with (child.run_dir / "rollouts.jsonl").open("ab") as rollouts:
        rollouts.write(b'{"step": 2, "torn\0\0\n')
    with pytest.raises(pawl.InputError, match="trained on 32 of the 80"):
        pawl.gate(project, "data.eval_size=null", candidate=child.run_dir, **data)


def test_a_minimum_length_does_not_hide_empty_answers(project, tmp_path):
    silent = tiny.save(tmp_path / "silent", eos_token_id=list(range(90, tiny.VOCABULARY)))
    lengths = [lambda completion_ids, **_: [len(completion_ids[0])]]
    evaluation = pawl.eval(project, f"model.name={silent}", "sampling.min_completion_length=4", rewards=lengths)
    assert evaluation.metrics["reward"].mean < 2


def test_a_full_model_can_be_on_either_side(project, base, trained):
    assert pawl.gate(project, candidate=trained.model).promoted
    assert pawl.gate(project, candidate=base, incumbent=trained.model).verdict == "rejected"


def test_trust_in_a_model_s_code_does_not_extend_to_a_base_that_only_an_adapter_names(project, trained, tmp_path):
    overrides = [f"model.name={tiny.save(tmp_path / 'trusted')}", "model.init_kwargs.trust_remote_code=true"]
    with open_job(project, overrides, None, None, None, None) as job:
        bases = [resolve_model(job, name)[0] for name in (trained.adapter, trained.model)]
    assert [base.settings.init_kwargs["trust_remote_code"] for base in bases] == [False, True]


def test_a_gamed_reward_is_named_and_leaves_no_model(project):
    result = pawl.train(project, metrics=[metric(project, "high_tokens")])
    assert result.verdict.verdict == "rejected"
    assert "reward hacking" in result.verdict.reasons[0]
    worst = result.verdict.hacking.rows[0]
    assert worst.reward_gain > 0 > worst.metric_gain and worst.prompt.startswith("Say: ")
    assert result.model is None and not (result.run_dir / "model").exists()
    assert (pawl.export(result.run_dir, project.parent / "anyway").path / "config.json").exists()


def test_a_regression_suite_can_veto_and_is_kept_out_of_training(project, trained):
    suite = project.parent / "suite.jsonl"
    suite.write_text("".join(json.dumps({"prompt": f"Another task, number {n}"}) + "\n" for n in range(60)))
    metrics = [metric(project, "low_tokens"), metric(project, "high_tokens", data=str(suite))]
    verdict = pawl.gate(project, candidate=trained.run_dir, metrics=metrics)
    assert (verdict.verdict, verdict.metrics["high_tokens"].rows) == ("rejected", 60)
    assert pawl.gate(project, candidate=trained.run_dir, metrics=[metrics[0], metrics[1] | {"tolerance": 0.9}]).promoted

    suite.write_text("".join(json.dumps({"text": f"{n} CATS"}) + "\n" for n in range(40)))
    assert 0 < pawl.check(project, metrics=metrics).train_rows < 30


def test_a_collapse_on_one_type_is_not_hidden_by_a_gain_on_another(project, trained):
    def lopsided(completion_ids, kind, **_):
        low = sum(4 <= token < 90 for token in completion_ids[0]) / 4
        return [low if kind[0] == "cats" else 1 - low]

    rows = [{"text": f"number {n}", "kind": "dogs" if n < 30 else "cats"} for n in range(150)]
    options = {"candidate": trained.run_dir, "metrics": [{"use": lopsided, "range": [0, 1]}], "eval_rows": rows}
    assert pawl.gate(project, "data.eval_size=null", **options).promoted
    verdict = pawl.gate(project, "data.eval_size=null", "gate.by=kind", **options)
    assert verdict.verdict == "rejected"
    assert 'on type "dogs" got worse' in " ".join(verdict.reasons)


def test_repeats_and_samples_of_a_prompt_count_once(project, trained):
    rows = [{"text": f"thing {n}"} for n in range(3)] * 30
    verdict = pawl.gate(project, "data.eval_size=null", "gate.temperature=1", candidate=trained.run_dir, eval_rows=rows)
    assert (verdict.verdict, verdict.rows) == ("inconclusive", 3)


def test_a_metric_applies_only_where_its_when_says(project):
    evaluation = pawl.eval(
        project, metrics=[metric(project, "low_tokens", name=kind, when={"kind": kind}) for kind in ("cats", "dogs")]
    )
    assert evaluation.metrics["cats"].rows + evaluation.metrics["dogs"].rows == 40


def test_an_unscored_row_is_tried_again_before_it_is_counted(project):
    calls = Counter()

    def flaky(text, kind, **_):
        calls[text[0]] += 1
        return [1.0 if calls[text[0]] == 2 and kind[0] == "cats" else float("nan")]

    score = pawl.eval(project, metrics=[flaky]).metrics["flaky"]
    assert (score.mean, score.unscored) == (1.0, sum("dogs" in text for text in calls))


def test_a_loss_of_general_ability_vetoes(project, base, trained):
    # The low tokens include most letters, so here it is the untrained model that is worse at prose.
    options = {"candidate": base, "incumbent": trained.run_dir, "metrics": [metric(project, "high_tokens")]}
    assert pawl.gate(project, **options).promoted
    verdict = pawl.gate(project, "gate.guards.general_ability=0.2", **options)
    assert (verdict.verdict, "ordinary text fell" in verdict.reasons[0]) == ("rejected", True)


def test_rows_that_train_watch_and_confirm_never_overlap(project):
    seen = {"train": set(), "exam": []}

    def reward(completion_ids, text, **_):
        seen["train"].update(text if len(text) > 1 else ())
        return [ids[0] for ids in completion_ids]

    def spy(text, **_):
        seen["exam"].append(text[0])
        return [0.0]

    run = pawl.train(project, "run.eval_steps=4", rewards=[reward], metrics=[{"use": spy, "range": [0, 1]}])
    watched, confirmed = set(seen["exam"][:-80]), set(seen["exam"][-80:])
    assert (len(seen["train"]), len(watched), len(confirmed)) == (32, 8, 40)
    assert len(seen["train"] | watched | confirmed) == 80
    assert [(line["step"], line["metrics"]) for line in lines(run.run_dir / "watch.jsonl")] == [
        (n, {"spy": 0}) for n in (0, 4, 8)
    ]


def test_a_collapse_on_the_watch_rows_stops_the_run_and_keeps_its_checkpoints(project):
    settings = (
        "train.max_steps=50",
        "run.eval_steps=8",
        "run.save_steps=4",
        "run.save_total_limit=1",
        "data.watch_size=100",
    )
    options = {"metrics": [metric(project, "high_tokens")], "rows": [{"text": f"row {n}"} for n in range(200)]}
    result = pawl.train(project, *settings, **options)
    assert "collapsed" in manifest(result.run_dir)["stopped"]
    assert manifest(result.run_dir)["steps"] < 50
    assert len(list((result.run_dir / "checkpoints").iterdir())) == 2
    assert result.verdict.verdict == "rejected"
    with pytest.raises(pawl.RunError, match="not merged"):
        pawl.train(project, *settings, "gate.enabled=false", "run.name=ungated", **options)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.eval_size=0"], "No rows are held out"),
        (["gate.by=colour"], "gate.by"),
        (["gate.metrics=[{use: length, max: 1}, {use: length, max: 2}]"], 'Two metrics are named "length"'),
        (["gate.metrics=[{use: length, max: 1, when: {kind: fish}}]"], "No held-out row has"),
        (["gate.metrics=[{use: exact_match}]"], 'needs the column "answer"'),
        (["rewards.0.tolerance=0.1"], "belong to gate.metrics"),
    ],
)
def test_a_gate_that_could_not_run_is_refused_before_training(project, overrides, message):
    with pytest.raises(pawl.InputError, match=message):
        pawl.train(project, *overrides)
    assert not (project.parent / "runs").exists()
