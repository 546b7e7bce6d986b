import io
import json
import logging
import os
import subprocess
import sys

import pytest
import typer
from rich.console import Console
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.cli.terminal import Reporter, Trend
from pawl.runs.logs import Progress
from tests.projects import GATE_OFF, lines


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    "code", ["import pawl; pawl.reward", "from pawl.cli.main import app; app(['--help'], standalone_mode=False)"]
)
def test_importing_pawl_and_asking_for_help_do_not_import_torch(code):
    assert (
        subprocess.run([sys.executable, "-c", f"{code}; import sys; sys.exit('torch' in sys.modules)"]).returncode == 0
    )


def test_piped_training_prints_plain_lines_that_lead_with_reward_and_end_with_the_verdict(project):
    result = run("train", project, "run.logging_steps=4", "run.log_completions=true")
    steps = [line for line in result.stdout.splitlines() if line.startswith("step")]
    assert [line.split()[1:3] + line.split()[4:6] for line in steps] == [
        [f"{n}/8", "reward", "grad", "norm"] for n in (4, 8)
    ]
    assert " -> " in result.stdout and "vllm serve" in result.stdout and "\x1b" not in result.stdout
    assert result.stdout.splitlines()[-1].startswith("promoted: reward improved")
    assert result.exit_code == 0


def test_a_model_that_is_not_promoted_exits_3_and_can_still_be_exported(project):
    result = run("train", project, f"gate.metrics=[{{use: '{project.parent}/rewards.py:high_tokens', range: [0, 1]}}]")
    assert result.exit_code == 3
    assert "pawl export" in result.stdout and "reward hacking" in result.stdout


def test_json_output_is_one_object_even_if_a_reward_prints(project, trained):
    noisy = f"rewards.0.use={project.parent}/rewards.py:constant"
    evaluation = json.loads(run("eval", project, noisy, "--json").stdout)
    assert (evaluation["rows"], evaluation["metrics"]["reward"]["mean"]) == (40, pytest.approx(0.35))
    assert json.loads(run("check", project, "--json").stdout).keys() >= {
        "config",
        "train_rows",
        "eval_rows",
        "first_prompt",
    }
    verdict = run("gate", project, "--candidate", trained.run_dir, "--json")
    assert json.loads(verdict.stdout) == json.loads((trained.run_dir / "gate.json").read_text())
    assert json.loads(run("train", project, *GATE_OFF, "train.max_steps=1", "--json").stdout)["model"] is None


def test_each_command_reports_its_result(project, trained, base, tmp_path):
    (tmp_path / "demos.csv").write_text("text,completion\n1 bird,Z\n")
    for arguments, code, expected in [
        (["init", "tickets", tmp_path / "new"], 0, "pawl train"),
        (["check", project], 0, "can show a gain of about"),
        (["check", project, "data.train=null", "rewards=[]", f"sft.data={tmp_path}/demos.csv"], 0, "`pawl sft` takes"),
        (["eval", project, "--model", trained.run_dir], 0, "95% interval"),
        (["gate", project, "--candidate", base], 3, "inconclusive: "),
        (["sample", trained.run_dir, "hi"], 0, "base"),
        (["export", trained.run_dir, tmp_path / "out", "--adapter"], 0, "--lora-modules"),
        (["improve", project, "--rounds", 1], 0, "that flatters it"),
        (
            ["improve", project, "--rounds", 1, "gate.min_gain=0.99", "run.name=b", "train.max_steps=1"],
            3,
            "No round was",
        ),
    ]:
        result = run(*arguments)
        assert (result.exit_code, expected in result.stdout) == (code, True), result.output


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["train", "CONFIG", "train.learning_rat=1"], "Did you mean train.learning_rate?"),
        (["train", "CONFIG", "--train.max_steps", "2"], "section.key=value: train.max_steps=..."),
        (["check", "CONFIG", "--learning-rate=1"], "section.key=value: train.learning_rate=..."),
        (["train", "CONFIG", "--env.max_turns", "2"], "section.key=value: env.max_turns=..."),
        (["train", "CONFIG", "--resum"], "--resume"),
        (["train", "missing.yaml"], "no such file"),
        (["sample", "./nowhere", "hi"], "no such folder"),
        (["init", "ticket", "x"], "Did you mean tickets?"),
    ],
)
def test_bad_input_exits_2_with_the_fix(project, arguments, expected):
    result = run(*(project if argument == "CONFIG" else argument for argument in arguments))
    assert (result.exit_code, result.stdout) == (2, "")
    assert expected in result.stderr


def test_convert_points_out_a_misspelt_key_in_the_terminal(tmp_path):
    (tmp_path / "trl.yaml").write_text("model_name_or_path: a/b\nlerning_rate: 1\n")
    assert "Did you mean learning_rate?" in run("convert", tmp_path / "trl.yaml", "--from", "trl").stderr


def test_a_failure_while_running_exits_1(project):
    result = run("train", project, f"rewards.0.use={project.parent}/rewards.py:constant", "train.max_tied_steps=1")
    assert (result.exit_code, "nothing to learn" in result.stderr) == (1, True)


def test_text_from_a_row_cannot_control_the_terminal(project):
    output = run("check", project, "data.system=\x1b[2J[red]:smile:").stdout
    assert "\\x1b[2J[red]:smile:" in output


def test_text_that_the_locale_cannot_print_is_escaped(tmp_path):
    command = [sys.executable, "-m", "pawl", "init", "tickets", tmp_path / "café"]
    process = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert (process.returncode, b"caf\\xe9" in process.stdout) == (0, True)


def test_the_live_view_shows_progress_trend_held_out_score_and_answers(trained):
    console = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=100)
    reporter = Reporter(console, console)
    for metrics in lines(trained.run_dir / "metrics.jsonl"):
        progress = Progress(metrics, 8, 75, "accuracy 0.5 at step 4", ("q -> \x1b]0;[bold]a",))
        reporter.emit(logging.makeLogRecord({"progress": progress}))
    screen = console.file.getvalue()
    assert all(part in screen for part in ("8/8", "1:15 left", "▁", "█", "accuracy 0.5", "q -> \\x1b]0;[bold]a"))


def test_a_loss_that_is_not_finite_does_not_break_the_live_view():
    console = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=100)
    reporter = Reporter(console, console)
    for step, loss in enumerate([1.0, float("nan"), float("inf")], 1):
        metrics = {"step": step, "loss": loss, "grad_norm": None, "step_seconds": 1}
        reporter.emit(logging.makeLogRecord({"progress": Progress(metrics, 3, 0, None, ())}))
    assert "3/3" in console.file.getvalue()


def test_the_trend_of_a_long_run_keeps_its_shape_in_the_panel_s_width():
    trend = Trend()
    for step in range(10_000):
        trend.add(7 if 4096 <= step < 8192 else 5)
    assert trend.sparkline() == "▁" * 8 + "█" * 8 + "▁" * 4


def test_every_command_is_a_function_and_the_shell_can_complete_it():
    assert set(typer.main.get_command(app).commands) <= set(pawl.__all__)
    asking = {"_PAWL_COMPLETE": "complete_bash", "COMP_WORDS": "pawl tr", "COMP_CWORD": "1"}
    completed = subprocess.run([sys.executable, "-m", "pawl"], env=os.environ | asking, capture_output=True, text=True)
    assert completed.stdout.split() == ["train"]
    assert run("--version").stdout == f"pawl {pawl.__version__}\n"
