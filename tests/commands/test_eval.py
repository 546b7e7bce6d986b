import json
import shlex
import shutil
from collections import Counter

import pytest
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.commands.setup import open_job
from tests.projects import GATE_OFF, lines


def texts(rows):
    return {row["text"] for row in rows}


def splits_of(project, *overrides):
    with open_job(project, overrides, None, None, None, None) as job:
        return {name: [row.values for row in getattr(job.splits, name)] for name in ("train", "watch", "confirm")}


@pawl.reward(range=(0, 1))
def likes_cats(completion, kind):
    return float(kind == "cats")


def test_each_split_is_written_row_by_row_with_the_scores_behind_its_mean(project, trained, tmp_path):
    settings = "run.eval_steps=4", "gate.metrics=[{use: length, max: 3}, {use: exact_match, column: kind}]"
    splits = splits_of(project, *settings)
    for split, name in (("test", "confirm"), ("validation", "watch"), ("train", "train")):
        result = pawl.eval(project, *settings, model=trained.run_dir, split=split, output=tmp_path / f"{split}.jsonl")
        rows = lines(result.output)
        assert [{"text": row["text"], "kind": row["eval/reference"]} for row in rows] == splits[name]
        assert result.metrics["length"].mean == pytest.approx(sum(row["eval/score/length"] for row in rows) / len(rows))
        assert all(row["eval/right"] == (row["eval/score/length"] == 1) and row["eval/answer"] for row in rows)
        assert result.wrong == sum(not row["eval/right"] for row in rows)


def test_pass_at_k_is_the_chance_that_one_of_k_of_the_samples_is_right(project, tmp_path):
    def one_cat_in_five(completions, kind, **_):
        return [float(index == 0 and kind[0] == "cats") for index in range(len(completions))]

    result = pawl.eval(project, samples=5, metrics=[one_cat_in_five], output=tmp_path / "all.jsonl")
    rows = lines(result.output)
    cats = sum(row["kind"] == "cats" for row in rows) / len(rows)
    assert {k: score.mean for k, score in result.pass_at.items()} == pytest.approx(
        {k: cats * k / 5 for k in (1, 2, 4, 5)}
    )
    assert set(Counter(row["text"] for row in rows).values()) == {5}
    assert len({row["eval/answer"] for row in rows[:5]}) > 1


def test_full_marks_are_those_of_the_rewards_that_apply_to_the_row(project):
    extra = {"use": likes_cats, "name": "extra", "weight": 0.1, "when": {"kind": "cats"}}
    always = {"use": pawl.reward(range=(0, 1))(lambda completion: 1.0), "name": "always", "weight": 0.2}
    assert pawl.eval(project, rewards=[always, extra]).wrong == 0


@pytest.mark.parametrize("name", ["wrong.jsonl", "wrong.csv", "wrong.parquet"])
def test_wrong_rows_go_back_into_training_as_they_were_and_the_held_out_rows_stay_held_out(project, name):
    source = project.parent / "rows.jsonl"
    source.write_text(source.read_text().replace('"text": "1', '"text": "=1'))
    before = splits_of(project)
    result = pawl.eval(project, wrong_only=True, output=project.parent / name, metrics=[likes_cats])
    dogs = [row for row in before["train"] if row["kind"] == "dogs"]
    assert result.wrong == len(dogs) and any(row["text"].startswith("=") for row in dogs)
    assert splits_of(project, f"data.train={result.output}") == {
        "train": dogs,
        "watch": [],
        "confirm": before["confirm"],
    }

    with pytest.raises(pawl.InputError, match="from the training split, so it cannot be held out"):
        pawl.check(project, metrics=[{"use": likes_cats, "data": str(result.output)}])
    if name == "wrong.jsonl":
        longer = project.with_name("more.jsonl")
        longer.write_text(result.output.read_text() + '{"text": "new", "kind": "cats"}')
        shutil.copy(project.with_name("wrong.test.jsonl"), project.with_name("more.test.jsonl"))
        assert splits_of(project, f"data.train={longer}")["confirm"] == before["confirm"]
    (project.parent / "wrong.test.jsonl").unlink()
    with pytest.raises(pawl.InputError, match="none of them can be held out"):
        pawl.check(project, f"data.train={result.output}")
    with pytest.raises(pawl.InputError, match="from the training split, so it cannot be held out"):
        pawl.check(project, f"data.eval={result.output}")


def test_rows_from_eval_that_are_joined_to_the_others_move_none_between_splits(project, tmp_path, caplog):
    settings = "data.eval_size=null", "run.eval_steps=4"
    before, source = splits_of(project, *settings), project.parent / "rows.jsonl"
    wrong = pawl.eval(project, *settings, wrong_only=True, output=tmp_path / "wrong.jsonl", metrics=[likes_cats])
    test = pawl.eval(project, *settings, output=tmp_path / "test.jsonl")
    with pytest.raises(pawl.InputError, match="leaves none to train on"):
        pawl.check(project, f"data.train={test.output}")

    source.write_text(source.read_text() + wrong.output.read_text() + test.output.read_text())
    after = splits_of(project, *settings)
    assert len(after["train"]) == len(before["train"]) + wrong.wrong and "so they are dropped" in caplog.text
    assert (texts(after["train"]), after["watch"], after["confirm"]) == (
        texts(before["train"]),
        before["watch"],
        before["confirm"],
    )


def test_rows_that_a_run_or_its_rounds_held_out_stay_out_though_the_config_has_changed(project, trained, tmp_path):
    rounds = pawl.improve(project, "run.name=rounds", "train.max_steps=1", "run.merge=false", rounds=1)
    for model in (trained.run_dir, rounds.run_dir / "rounds/001"):
        options = {"model": model, "split": "train", "output": tmp_path / "a.jsonl", "overwrite": True}
        assert texts(lines(pawl.eval(project, "data.eval_size=5", **options).output)) == texts(
            splits_of(project)["train"]
        )


def test_a_metric_that_can_only_veto_does_not_say_what_is_wrong(project):
    metrics = [
        {"use": "length", "max": 9, "data": str(project.with_name("own.txt"))},
        {"use": "length", "name": "b", "max": 99},
    ]
    project.with_name("own.txt").write_text("Another task")
    result = pawl.eval(project, split="train", rewards=[likes_cats], metrics=metrics)
    assert list(result.metrics) == ["reward", "b"] and result.wrong > 0


def test_the_command_that_is_printed_trains_on_the_wrong_rows_and_gates_on_the_same_test_set(project, monkeypatch):
    monkeypatch.chdir(project.parent)
    first = pawl.train(project, "train.max_steps=1", *GATE_OFF)
    found = CliRunner().invoke(
        app, "eval config.yaml train.max_steps=1 --model runs/config --wrong-only --output w.jsonl"
    )
    command = shlex.split(found.stdout.splitlines()[-1])
    second = json.loads(CliRunner().invoke(app, [*command[1:], "--json"]).stdout)
    trained_on = {line["row"]["text"] for line in lines(first.run_dir.with_name("config-2") / "rollouts.jsonl")}
    assert trained_on <= texts(lines(project.parent / "w.jsonl")) and second["gate"]["rows"] == 40
    assert (
        second["gate"]["metrics"]["reward"]["before"] == pawl.eval(project, model=first.run_dir).metrics["reward"].mean
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrong_only": True, "split": "test", "output": "a.jsonl"}, "only the training split"),
        ({"wrong_only": True}, "needs a file"),
        (
            {"wrong_only": True, "output": "a.csv", "rows": [{"text": "a", "b": [1]}], "eval_rows": [{"text": "b"}]},
            "nested",
        ),
        ({"output": "rows.jsonl", "overwrite": True}, "Rows are read from this file"),
        ({"split": "validation"}, "no validation rows"),
        ({"samples": 0}, "from 1 to"),
        ({"api_key_env": "KEY"}, "A key is for a model at a URL"),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_weights_load(project, monkeypatch, options, message):
    monkeypatch.chdir(project.parent)
    monkeypatch.setattr("pawl.runtime.model.load_policy", None)
    with pytest.raises(pawl.InputError, match=message):
        pawl.eval(project, **options)


@pytest.mark.parametrize(("held_out", "is_too_few"), [(4, True), (40, False)])
def test_wrong_rows_come_with_a_warning_if_fixing_them_could_not_be_shown(project, caplog, held_out, is_too_few):
    output = project.with_name("wrong.jsonl")
    pawl.eval(project, f"data.eval_size={held_out}", wrong_only=True, output=output, metrics=[likes_cats])
    assert ("too few for the gate" in caplog.text) == is_too_few
