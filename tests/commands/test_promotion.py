"""A promoted model stays until a better one replaces it."""

import json

import pytest
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.runs.folder import RunFolder


def handed_over(run_dir):
    return [(run_dir / name).read_bytes() for name in ("adapter/adapter_model.safetensors", "model/model.safetensors")]


def deciding(project):
    return json.dumps([{"use": f"{project.parent}/rewards.py:low_tokens", "range": [0, 1]}])


def test_an_extension_that_is_worse_leaves_the_promoted_model_and_its_evidence(project, tmp_path):
    first = pawl.train(project, f"gate.metrics={deciding(project)}")
    kept, drifted = handed_over(first.run_dir), f"rewards.0.use={project.parent}/rewards.py:high_tokens"
    run = CliRunner().invoke(app, ["train", str(project), "--resume", "train.max_steps=20", drifted])
    assert run.exit_code == 3 and "stays until a better one" in run.output

    second = pawl.train(project, resume=True)
    assert handed_over(first.run_dir) == kept and second.verdict.verdict == "rejected"
    assert second.verdict.metrics["low_tokens"].before == first.verdict.metrics["low_tokens"].after
    cards = [
        pawl.export(model, tmp_path / model.name, adapter=True).path for model in (second.adapter, second.candidate)
    ]
    assert [json.loads((card / "pawl.json").read_text())["gate"]["verdict"] for card in cards] == [
        "promoted",
        "rejected",
    ]


def test_the_report_and_the_gate_know_of_the_model_that_an_extension_did_not_replace(project):
    first = pawl.train(project, f"gate.metrics={deciding(project)}")
    drifted = f"rewards.0.use={project.parent}/rewards.py:high_tokens"
    second = pawl.train(project, "train.max_steps=20", drifted, resume=True)
    promoted = first.verdict.metrics["low_tokens"]
    page = (first.run_dir / "report.html").read_text()
    assert "promoted earlier stays" in page and f"from {promoted.before:.3f} to {promoted.after:.3f}" in page

    again = pawl.gate(project, f"gate.metrics={deciding(project)}", candidate=second.candidate)
    assert again.metrics["low_tokens"].before == promoted.after != promoted.before


def test_an_extension_that_fails_or_has_no_gate_leaves_it_too(project):
    run_dir = pawl.train(project).run_dir
    kept = handed_over(run_dir)
    with pytest.raises(pawl.RunError):
        pawl.train(project, "train.max_steps=20", rewards=[lambda completions, **_: []], resume=True)
    assert handed_over(run_dir) == kept
    rewards = [f"{project.parent}/rewards.py:high_tokens"]
    assert pawl.train(project, "train.max_steps=9", "gate.enabled=false", rewards=rewards, resume=True).candidate
    assert handed_over(run_dir) == kept


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_extension_that_is_proven_better_replaces_it(project, monkeypatch, is_killed):
    settings = ["data.eval_size=null"], {"eval_rows": [{"text": f"unseen {n}"} for n in range(200)]}
    first = pawl.train(project, "train.max_steps=2", *settings[0], **settings[1])
    assert first.verdict.promoted
    before = handed_over(first.run_dir)
    if is_killed:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(RunFolder, "adopt_candidate", lambda _: 1 / 0)
            pawl.train(project, "train.max_steps=12", resume=True, **settings[1])
    second = pawl.train(project, "train.max_steps=12", resume=True, **settings[1])
    assert second.verdict.promoted and second.candidate is None
    assert all(old != new for old, new in zip(before, handed_over(first.run_dir), strict=True))
    assert json.loads((second.model / "pawl.json").read_text())["gate"]["alpha"] == second.verdict.alpha < 0.01
