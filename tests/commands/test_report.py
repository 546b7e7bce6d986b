import json
import subprocess
import sys
from itertools import pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.evaluation.guards import Guard
from pawl.evaluation.verdict import PairedScores, decide
from pawl.runs.folder import RunFolder
from pawl.runs.report import page, transcripts
from pawl.runs.report.reading import read_run
from tests.runs.report import folders
from tests.runs.report.folders import page_data, verdict_of, write_lines, write_run


def curves(path, title):
    return next(chart["curves"] for chart in page_data(path)["charts"] if chart["title"] == title)


def test_the_command_writes_into_the_run_folder_and_never_loads_torch(tmp_path):
    write_run(tmp_path, verdict=verdict_of(30, 70), unscored=4)
    command = [sys.executable, "-X", "importtime", "-m", "pawl", "report", str(tmp_path), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    result = json.loads(done.stdout)
    assert result["path"] == str(tmp_path / "report.html")
    assert "accuracy went from 0.300 to 0.700" in (tmp_path / "report.html").read_text()
    assert [diagnosis["title"] for diagnosis in result["runs"][0]["diagnoses"]] == ["Answers go unscored"]
    assert " jinja2\n" in done.stderr and " torch\n" not in done.stderr


def test_several_runs_go_to_one_page_and_equal_names_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "a"), write_run(tmp_path / "b", status="running")
    output = CliRunner().invoke(app, ["report", "a", "b", "./a"]).output
    assert [run["name"] for run in page_data(tmp_path / "comparison.html")["runs"]] == ["a", "b"]
    assert "b: No verdict yet." in output and "Wrote comparison.html" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs/v11"], "no such folder. Did you mean v1?"),
        (["runs"], "not a run folder: it has no run.json. Did you mean runs/v1?"),
        (["runs/v1/config.yaml"], "not a run folder"),
        (["runs/v1", "--output", "runs/v1/metrics.jsonl"], "ends in .html"),
        (["runs/v1", "--output", "runs/v1/run.json/page.html"], "cannot be written"),
        (["newer"], "A newer pawl wrote this run"),
    ],
)
def test_bad_input_gets_the_cause_and_the_fix(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "runs" / "v1", 1)
    RunFolder(write_run(tmp_path / "newer", 1)).record(format=2)
    result = CliRunner().invoke(app, ["report", *arguments])
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize(
    ("fields", "title", "sentence"),
    [
        ({"status": "failed"}, "Failed", "stopped after 3 steps"),
        ({"status": "interrupted"}, "Interrupted", "no verdict"),
        ({"command": "sft"}, "Warm start finished", "3 steps"),
        ({"verdict": verdict_of(50, 51)}, "Inconclusive", "a change of +0.010"),
        (
            {"verdict": decide([PairedScores("m", [None], [None], (0, 1))])},
            "Inconclusive",
            "No held-out prompt was scored",
        ),
        (
            {
                "verdict": decide(
                    [PairedScores("m", [0] * 50, [1] * 50, (0, 1))], {"empty": Guard(False, 0, 1, 0.05, "Why.")}
                )
            },
            "Rejected",
            "vetoed",
        ),
    ],
)
def test_the_headline_says_how_the_run_ended(fields, title, sentence, tmp_path):
    (run,) = pawl.report(write_run(tmp_path, 3, **fields)).runs
    assert run.headline.title == title and sentence in run.headline.sentence


def test_a_run_that_is_part_way_through_a_line_is_not_called_damaged(tmp_path):
    write_run(tmp_path, 3, status="running")
    for name in ("metrics", "rollouts", "watch"):
        with (tmp_path / f"{name}.jsonl").open("ab") as file:
            file.write(b'{"step": 4, "text": "caf\xc3')
    path = pawl.report(tmp_path).path
    assert curves(path, "Reward")[0]["x"] == [1, 2, 3]
    assert len(page_data(path)["runs"][0]["rollouts"]["groups"]) == 6
    assert "is damaged and left out" not in path.read_text()


def test_damage_is_named_and_the_rest_is_shown(tmp_path):
    write_run(tmp_path, 3)
    first, _, third = (tmp_path / "metrics.jsonl").read_text().splitlines()
    (tmp_path / "metrics.jsonl").write_text(f"{first}\n\0\0\n{third}\n")
    (tmp_path / "gate.json").write_text('{"verdict": "promoted"}')
    path = pawl.report(tmp_path).path
    assert curves(path, "Reward")[0]["x"] == [1, 3]
    assert f"Line 2 of {tmp_path.name}/metrics.jsonl is damaged" in path.read_text()
    assert "gate.json cannot be read" in path.read_text()


def test_a_run_with_nothing_but_its_manifest_has_a_report(tmp_path):
    RunFolder(tmp_path).record(command="train", status="failed", reason="The judge is down.")
    page.leave_report(tmp_path)
    assert "The judge is down." in (tmp_path / "report.html").read_text()


def test_a_report_that_cannot_be_written_does_not_fail_the_run(tmp_path, caplog):
    (write_run(tmp_path, 1) / "report.html").mkdir()
    page.leave_report(tmp_path)
    assert "report.html could not be written" in caplog.text


def test_a_warm_start_alone_keeps_its_report_out_of_the_way_of_a_later_run(tmp_path):
    write_run(tmp_path / "sft", 2, command="sft")
    assert pawl.report(tmp_path).path == tmp_path / "sft" / "report.html"
    RunFolder(tmp_path).refuse_if_taken("train", resume=False)


def test_a_warm_start_that_was_gated_shows_that_verdict(tmp_path):
    report = pawl.report(write_run(tmp_path, 2, command="sft", verdict=verdict_of(30, 70)))
    assert "gated afterwards" in report.runs[0].headline.sentence
    assert "0.300 to 0.700" in report.path.read_text()


def test_a_last_step_that_is_too_large_is_cut_and_the_page_knows_it(tmp_path):
    run = read_run(write_run(tmp_path, 5))
    whole, cut = (transcripts.sample_rollouts(run, budget) for budget in (1000, 100))
    assert [[group["step"] for group in sample["groups"]].count(5) for sample in (whole, cut)] == [2, 1]
    assert (whole["isLastWhole"], cut["isLastWhole"]) == (True, False)


def test_a_fix_sets_the_names_of_settings_as_code(tmp_path):
    path = pawl.report(write_run(tmp_path, 3, truncated_completions=8)).path
    assert "Raise <code>sampling.max_completion_length</code>," in path.read_text()


def test_a_warm_start_and_a_judge_s_calls_are_accounted_for(tmp_path):
    write_run(tmp_path, 4, **{"calls/judge": 300})
    write_lines(tmp_path / "sft" / "metrics.jsonl", [{"step": n, "loss": 1 / n, "step_seconds": 2} for n in (1, 2)])
    assert curves(pawl.report(tmp_path).path, "Warm start")[0]["y"] == [1, 0.5]
    costs = page.costs(read_run(tmp_path))
    assert costs.seconds == {"Warm start": 4, "Sampling and scoring": 8, "Training": 4}
    assert costs.totals["Calls: judge"] == "1,200"


@pytest.mark.parametrize(
    ("config", "task", "expected"),
    [
        ("gate: {by: kind}", "triage", {"triage"}),
        ("gate: {by: kind}", None, {"math", "code"}),
        ("rewards: [{use: math}, {use: judge, when: {kind: code}}]", None, {"math", "code"}),
        ("rewards: [{use: math}]", None, {None}),
    ],
)
def test_a_group_s_type_is_its_task_or_the_column_that_splits_or_routes_rows(config, task, expected, tmp_path):
    (write_run(tmp_path, 1) / "config.yaml").write_text(config)
    write_lines(tmp_path / "rollouts.jsonl", folders.rollout_lines(1, task=task))
    assert {group["type"] for group in transcripts.sample_rollouts(read_run(tmp_path), 10**6)["groups"]} == expected


def test_a_long_run_gives_a_small_page_that_keeps_its_spikes_and_its_regressions(tmp_path):
    write_run(tmp_path, 10_000, verdict=verdict_of(30, 70), grad_norm=lambda done: 900 if done == 0.5003 else 1)
    answers = (folders.answer_line(n, n == 777, n != 777, "word " * 200) for n in range(2000))
    write_lines(tmp_path / "answers.jsonl", answers)
    path = pawl.report(tmp_path).path
    (run,), (norms,) = page_data(path)["runs"], curves(path, "Gradient norm")
    steps = sorted({group["step"] for group in run["rollouts"]["groups"]})
    assert path.stat().st_size < 10e6
    assert len(norms["y"]) <= 400 and max(norms["y"]) == 900
    assert (steps[0], steps[-1], run["rollouts"]["total"]) == (1, 10_000, 20_000)
    assert max(b - a for a, b in pairwise(steps)) <= 10_000 / 30
    assert {len(group["episodes"]) for group in run["rollouts"]["groups"]} == {4}
    assert run["answers"]["counts"] == {"better": 1999, "worse": 1}
    assert "rows.jsonl:777" in [pair["place"] for pair in run["answers"]["pairs"]]
    assert len(run["answers"]["pairs"]) < 1000


def test_a_huge_answer_keeps_its_start_and_its_end_and_says_what_is_cut():
    text = transcripts.as_text("start" + "x" * 10**6 + "end")
    assert text.startswith("start") and text.endswith("end") and "994,008 characters are left out" in text


@given(st.integers(0, 200))
def test_spreading_keeps_each_item_once(count):
    assert sorted(transcripts.spread(range(count))) == list(range(count))


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.sampled_from(["metrics.jsonl", "rollouts.jsonl", "answers.jsonl", "gate.json", "run.json"]), st.data())
def test_any_value_in_any_field_still_gives_a_page(tmp_path, monkeypatch, name, data):
    monkeypatch.setattr(page, "_scripts", lambda: ([], []))
    monkeypatch.setattr("os.fsync", lambda _: None)
    if not (tmp_path / "run.json").exists():
        write_run(tmp_path, 1, verdict=verdict_of(30, 70))
        write_lines(tmp_path / "answers.jsonl", [folders.answer_line(1, 0, 1)])
    sound = (file := tmp_path / name).read_text()
    holder = value = json.loads(sound.splitlines()[0] if name.endswith("l") else sound)
    key = data.draw(st.sampled_from(sorted(set(holder) - {"format"})))
    while isinstance(holder[key], dict) and holder[key] and data.draw(st.booleans()):
        holder = holder[key]
        key = data.draw(st.sampled_from(sorted(holder)))
    holder[key] = data.draw(ANYTHING)
    write_lines(file, [value])
    try:
        assert page_data(pawl.report(tmp_path).path)["runs"][0]["name"] == "v1"
    finally:
        file.write_text(sound)
