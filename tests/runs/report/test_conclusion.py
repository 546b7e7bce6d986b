import json
import shlex
import shutil

import pytest
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.cli.show.verdict import judged
from pawl.config.raw import format_yaml
from pawl.evaluation.guards import Guard
from pawl.runs.folder import RunFolder
from pawl.text import contrasted
from tests.runs.report.folders import gamed_verdict, verdict_of, write_gated, write_run

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def concluded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *runs: pawl.report(*runs).conclusion


def test_a_lead_wins_only_if_it_is_proven_allowing_for_the_number_of_runs(concluded, tmp_path):
    """Six rows gained and none lost has a chance of 1 in 64: under 5% / 2, and over 5% / 6."""
    a, b, c = (write_gated(tmp_path / name, range(right)) for name, right in (("a", 60), ("b", 66), ("c", 35)))
    assert concluded(a) is None
    assert (concluded(a, b).winner, concluded(a, b).command) == ("b", None)
    assert "b wins. It scores 0.660 in accuracy" in CliRunner().invoke(app, ["report", "a", "b"]).output
    assert json.loads(CliRunner().invoke(app, ["report", "a", "b", "--json"]).output)["conclusion"]["winner"] == "b"
    open_question = concluded(a, b, c)
    assert open_question.winner is None and "b scores 0.660 and a 0.600" in open_question.sentence
    assert open_question.command in CliRunner().invoke(app, ["report", "a", "b", "c"]).output


def test_the_same_lead_proves_nothing_if_the_runs_are_right_on_different_rows(concluded, tmp_path):
    found = concluded(write_gated(tmp_path / "a", range(60)), write_gated(tmp_path / "b", range(34, 100)))
    assert found.winner is None and "put about" in found.advice and "data.eval=FRESH.jsonl" in found.command


@pytest.mark.parametrize(
    ("differs", "settings", "why", "needs_fresh_rows"),
    [
        ({"rows": "others"}, {}, "different held-out rows", True),
        ({"metric": "f1"}, {}, "different metrics, accuracy and f1", False),
        ({}, {"metrics": [{"use": "number"}]}, "define accuracy differently", False),
        ({}, {"temperature": 1.0}, "gate.temperature", False),
    ],
)
def test_runs_that_were_measured_differently_have_no_winner(
    differs, settings, why, needs_fresh_rows, concluded, tmp_path
):
    a, b = write_gated(tmp_path / "a", range(40)), write_gated(tmp_path / "b", range(99), **differs)
    for run, own in ((a, {}), (b, settings)):
        (run / "config.yaml").write_text(format_yaml({"gate": {"metrics": [{"use": "exact_match"}]} | own}))
    found = concluded(a, b)
    assert found.winner is None and why in found.sentence
    assert ("FRESH.jsonl" in found.command) == needs_fresh_rows


def test_a_vetoed_run_cannot_win_and_a_running_one_leaves_the_question_open(concluded, tmp_path):
    a = write_gated(tmp_path / "a", range(60))
    b = write_gated(tmp_path / "b", range(99), guards={"empty": Guard(False, 0, 1, 0.05, "Blank.")})
    assert (concluded(a, b).winner, concluded(a, b).notes) == ("a", ("b cannot win: its gate vetoed it.",))
    assert concluded(a, write_run(tmp_path / "c", 1, status="running")).title == "No winner yet"


def test_a_run_whose_extension_was_rejected_competes_with_the_model_that_it_kept(concluded, tmp_path):
    a, b = write_gated(tmp_path / "a", range(60)), write_gated(tmp_path / "b", range(10), before=90)
    RunFolder(b).earlier_promotion.write_text(json.dumps(verdict_of(30, 90).to_json()))
    assert concluded(a, b).winner == "b"


def test_the_command_that_would_settle_a_tie_runs(concluded, trained, tmp_path):
    runs = [shutil.copytree(trained.run_dir, tmp_path / name) for name in ("one run", "another")]
    (tmp_path / "FRESH.jsonl").write_text("".join(json.dumps({"text": f"{n} emus"}) + "\n" for n in range(3)))
    found = concluded(*runs)
    assert "alike on every one" in found.sentence
    result = CliRunner().invoke(app, [*shlex.split(found.command)[1:], "--json"])
    assert (result.exit_code, json.loads(result.stdout)["rows"]) == (3, 3)


def test_the_terminal_s_examples_show_where_the_answers_differ():
    opening = "Let me think. " * 50
    parts = [part for part in judged(gamed_verdict(f"{opening}41 {opening}", f"{opening}42")) if isinstance(part, str)]
    before, after = (next(part for part in parts if part.startswith(f"  {side}")) for side in ("before", "after"))
    assert before.index("41") == after.index("42") and len(before) <= 90
    assert contrasted("a b", "a\nb") == ('"a b"', '"a\\nb"')
    assert contrasted("yes", "no") == ("yes", "no")
