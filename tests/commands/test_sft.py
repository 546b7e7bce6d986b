import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.training.sft import Sft
from pawl.training.step import Learner, StepReport
from tests.projects import GATE_OFF, lines, manifest, outcome


@pytest.fixture
def warm(project):
    """The project, with demonstrations on prompts of their own."""
    rows = [{"text": f"{number} birds", "completion": "ZQ"} for number in range(24)]
    (project.parent / "demos.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    project.write_text(
        project.read_text() + "sft: {data: demos.jsonl, rows_per_step: 8, max_steps: 6, learning_rate: 1e-2}"
    )
    return project


def test_the_loss_is_that_of_transformers_on_the_assistant_s_tokens_alone(warm, base):
    talk = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["Hi", "Yo", "And?", "No"], strict=True)
    ]
    (warm.parent / "demos.jsonl").write_text(json.dumps({"messages": talk}))
    run = pawl.sft(warm, "sft.max_steps=1", "data.system=null")
    ids = AutoTokenizer.from_pretrained(base).apply_chat_template(talk, return_tensors="pt")["input_ids"]
    labels, ends = torch.full_like(ids, -100), (ids[0] == 3).nonzero()[1::2, 0]
    for end in ends:
        labels[0, end - 2 : end + 1] = ids[0, end - 2 : end + 1]
    expected = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)(ids, labels=labels).loss.item()
    (metrics,) = lines(run.run_dir / "metrics.jsonl")
    assert (metrics["loss"], metrics["trained_tokens"]) == (pytest.approx(expected, abs=1e-4), 8 * 6)


def test_the_warm_start_learns_its_demonstrations_and_peft_loads_it(warm, in_float32):
    run = pawl.sft(warm, "sft.max_steps=40")
    assert pawl.sample(run.run_dir, "99 birds", device="cpu").trained == "ZQ"
    assert AutoPeftModelForCausalLM.from_pretrained(run.adapter)
    assert manifest(run.run_dir).items() >= {"command": "sft", "status": "finished", "steps": 40}.items()


def test_grpo_starts_from_the_warm_start_which_is_also_the_kl_reference_and_the_incumbent(warm):
    run = pawl.train(warm, "train.beta=0.1", "train.max_steps=2", "run.merge=false")
    warm_score, cold_score = (pawl.eval(warm, model=m).metrics["reward"].mean for m in (run.run_dir / "sft", None))
    assert run.verdict.metrics["reward"].before == pytest.approx(warm_score) != cold_score
    assert pawl.gate(warm, candidate=run.run_dir).metrics["reward"].before == pytest.approx(warm_score)
    assert lines(run.run_dir / "metrics.jsonl")[0]["kl"] == pytest.approx(0, abs=1e-7)
    by_hand = pawl.train(
        warm,
        "sft=null",
        f"model.adapter={run.run_dir}/sft",
        "run.name=b",
        "train.beta=0.1",
        "train.max_steps=2",
        *GATE_OFF,
    )
    assert outcome(by_hand.run_dir) == outcome(run.run_dir)


def test_train_and_improve_take_up_a_warm_start_that_is_done_and_refuse_one_that_differs(warm, monkeypatch):
    for name in ("config", "rounds"):
        pawl.sft(warm, f"run.name={name}")
    monkeypatch.setattr(Sft, "next_batch", None)
    with pytest.raises(pawl.InputError, match="--resume"):
        pawl.sft(warm)
    with pytest.raises(pawl.InputError, match=r"sft\.max_steps was 6 and is now 7"):
        pawl.train(warm, "sft.max_steps=7")
    first = pawl.train(warm, "train.max_steps=1", "run.merge=false")
    with pytest.raises(pawl.InputError, match="sft was 'set' and is now 'unset'"):
        pawl.train(warm, "sft=null", resume=True)
    rounds = pawl.improve(warm, "run.name=rounds", "train.max_steps=1", "run.merge=false", rounds=1)
    assert outcome(rounds.run_dir / "rounds/001") == outcome(first.run_dir)
    assert rounds.rounds[0].verdict.metrics["reward"].before == first.verdict.metrics["reward"].before


WANTS_ZQ = "gate={metrics: [{use: regex, pattern: ZQ}], guards: {same_answer: null, general_ability: null}}"


@pytest.mark.parametrize("command", [["train"], ["improve", "--rounds", "1"]])
def test_a_warm_start_that_grpo_adds_nothing_to_is_gated_against_the_base_and_offered(warm, command):
    arguments = [*command, str(warm), WANTS_ZQ, "sft.max_steps=40", "train.max_steps=1", "train.learning_rate=1e-6"]
    first, again = (CliRunner().invoke(app, [*arguments, *more]) for more in ([], ["--resume", "--json"]))
    run = warm.parent / "runs/config"
    assert first.exit_code == again.exit_code == 3 and f"To take it: pawl export {run}/sft DIR" in first.stdout
    (record,), offered = lines(run / "gates.jsonl"), json.loads(again.stdout)["warm_start"]
    assert (offered["verdict"], offered["metrics"]["regex"]["gain"]) == ("promoted", 1) and offered["alpha"] < 0.01
    assert record.items() >= offered.items() and not (run / "model").exists()
    for candidate in (run / "sft", pawl.export(run / "sft", warm.parent / "out", adapter=True).path):
        assert pawl.gate(warm, WANTS_ZQ, candidate=candidate).metrics["regex"].before == 0
    with pytest.raises(pawl.InputError, match="may have either model"):
        pawl.gate(warm, WANTS_ZQ, candidate="http://127.0.0.1:1")


def test_an_interrupted_warm_start_resumes_exactly(warm, monkeypatch):
    step, calls = Learner.step, iter([True] * 4)
    with monkeypatch.context() as patch, pytest.raises(pawl.RunError, match="out of memory"):
        patch.setattr(Learner, "step", lambda *given: step(*given) if next(calls, False) else _run_out())
        pawl.sft(warm)
    assert (warm.parent / "runs/config/sft/checkpoints/step-000004").is_dir()
    assert "The run stopped after 4 steps" in (warm.parent / "runs/config/sft/report.html").read_text()
    assert outcome(pawl.sft(warm, resume=True).run_dir) == outcome(pawl.sft(warm, "run.name=whole").run_dir)


def test_a_gradient_that_stays_infinite_stops_a_resumed_warm_start_too(warm, monkeypatch):
    step, calls = Learner.step, iter([True])
    monkeypatch.setattr(Learner, "step", lambda *given: step(*given) if next(calls, False) else StepReport(0, None))
    for command, steps in ((pawl.train, 21), (pawl.sft, 22)):
        with pytest.raises(pawl.RunError, match="not finite"):
            command(warm, "sft.max_steps=30", resume=True)
        assert f"The run stopped after {steps} steps" in (warm.parent / "runs/config/sft/report.html").read_text()


def _run_out():
    raise torch.OutOfMemoryError


def test_demonstrations_that_are_held_out_or_too_long_are_dropped_and_counted(warm, caplog):
    rows = [row | {"completion": "Z"} for row in lines(warm.parent / "rows.jsonl")]
    rows.append({"text": "long", "completion": "Z" * 200})
    (warm.parent / "demos.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    findings = pawl.check(warm, "sft.max_length=100", "sft.max_steps=null")
    assert (findings.sft_rows, findings.sft_steps) == (40, 5)
    assert "Dropped 40 of 81 demonstrations, whose prompts are held out" in caplog.text
    assert "Dropped 1 of 41 demonstrations, which are over 100 tokens" in caplog.text


def test_a_warm_start_needs_no_prompts_or_rewards(base, tmp_path):
    (tmp_path / "demos.csv").write_text("prompt,completion\nHi,007\n")
    config = {"model": {"name": str(base)}, "run": {"dir": tmp_path / "run"}}
    with pytest.raises(pawl.InputError, match="no warm start"):
        pawl.sft(config)
    config |= {"sft": {"data": str(tmp_path / "demos.csv"), "rows_per_step": 1}}
    findings = pawl.check(config)
    assert (findings.sft_rows, findings.sft_steps, findings.steps) == (1, 1, 0)
    assert "user\nHi<|end|>" in findings.first_prompt and "007" not in findings.first_prompt
    with pytest.raises(pawl.InputError, match=r"data\.train"):
        pawl.check(config, "rewards=[{use: exact_match}]")
    run = pawl.sft(config)
    assert lines(run.run_dir / "metrics.jsonl")[0]["trained_tokens"] == 4


def test_a_run_cannot_resume_over_another_warm_start(warm):
    run = pawl.train(warm, *GATE_OFF, "train.max_steps=1")
    shutil.rmtree(run.run_dir / "sft")
    (demos := warm.parent / "demos.jsonl").write_text(demos.read_text().replace("ZQ", "QZ"))
    with pytest.raises(pawl.InputError, match="warm start that this run began from has changed"):
        pawl.train(warm, *GATE_OFF, "train.max_steps=2", resume=True)


@pytest.mark.parametrize("killed_at", [0, 1], ids=["warm start", "run"])
def test_a_kill_before_a_folder_has_its_config_can_be_resumed(warm, monkeypatch, killed_at):
    settings, writes = (*GATE_OFF, "sft.max_steps=1", "train.max_steps=1"), iter(range(9))

    def write_unless_killed(path, text):
        if next(writes) == killed_at:
            raise KeyboardInterrupt
        path.write_text(text)

    monkeypatch.setattr("pawl.training.checkpointer.write_text", write_unless_killed)
    with pytest.raises(KeyboardInterrupt):
        pawl.train(warm, *settings)
    assert pawl.train(warm, *settings, resume=True).adapter.exists()
