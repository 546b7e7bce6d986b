import itertools
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import pawl
from pawl.commands.evidence import gate_verdict
from pawl.config.load import load_config
from tests.projects import lines, manifest, outcome, write_project

SHORT = ("train.max_steps=2", "run.save_steps=1")


def script_verdicts(monkeypatch, *verdicts):
    script = iter(verdicts)

    def scripted(*arguments):
        return replace(gate_verdict(*arguments), verdict=next(script, "promoted"))

    monkeypatch.setattr("pawl.commands.improve.gate_verdict", scripted)


def weights(folder):
    return (folder / "adapter" / "adapter_model.safetensors").read_bytes()


def test_rounds_train_on_fresh_draws_and_the_champion_loads(project):
    result = pawl.improve(project, "train.max_steps=5", rounds=2)
    assert result.champion and result.verdict.metrics["reward"].gain > 0.2
    assert AutoModelForCausalLM.from_pretrained(result.model).config.model_type == "llama"
    assert pawl.eval(project, model=result.run_dir).metrics["reward"].mean == result.verdict.metrics["reward"].after
    first, second = (
        {line["row"]["text"] for line in lines(result.run_dir / f"rounds/00{n}/rollouts.jsonl")} for n in (1, 2)
    )
    assert len(first | second) == 40
    assert not list(result.run_dir.glob("rounds/*/model"))


def test_only_a_rejection_rolls_back_and_the_rounds_share_one_error_rate(project, monkeypatch):
    script_verdicts(monkeypatch, "inconclusive", "promoted", "inconclusive", "rejected", "inconclusive")
    result = pawl.improve(project, *SHORT, rounds=5)
    ledger = lines(result.run_dir / "ledger.jsonl")
    assert [(line["parent"], line["incumbent"], line["champion"]) for line in ledger] == [
        (0, 0, 0),
        (1, 0, 2),
        (2, 2, 2),
        (3, 2, 2),
        (2, 2, 2),
    ]
    assert [line["alpha"] / 0.05 for line in ledger] == pytest.approx([3 / 12, 3 / 20, 3 / 30 + 3 / 20, 3 / 42, 3 / 56])
    assert {line["metrics"]["reward"]["before"] for line in ledger[2:]} == {ledger[1]["metrics"]["reward"]["after"]}
    assert weights(result.run_dir) == weights(result.run_dir / "rounds/002")

    # The fifth round is what its own config gives, starting from the champion: nothing of rounds 3 and 4 is in it.
    fifth = result.run_dir / "rounds/005"
    assert load_config(fifth / "config.yaml").model.adapter == str(result.run_dir / "rounds/002/adapter")
    assert lines(fifth / "rollouts.jsonl")[0]["group"] == 4 * 2 * 4


def test_a_later_round_that_has_nothing_left_to_learn_is_inconclusive(project):
    draws = itertools.count()

    def mastered(completion_ids, **_):
        return [ids[0] if next(draws) < 2 * 32 else 500.0 for ids in completion_ids]

    result = pawl.improve(project, *SHORT, "train.max_tied_steps=1", rounds=2, rewards=[mastered])
    assert (result.rounds[1].verdict.verdict, manifest(result.run_dir / "rounds/002")["steps"]) == ("inconclusive", 1)


def test_patience_ends_the_loop_and_no_promotion_leaves_no_model(project, monkeypatch):
    script_verdicts(monkeypatch, "rejected", "inconclusive")
    result = pawl.improve(project, *SHORT, rounds=9, patience=2)
    assert (len(result.rounds), result.champion, result.model) == (2, 0, None)
    assert not (result.run_dir / "model").exists()


class Killed(BaseException):
    pass


def test_a_kill_at_any_rename_is_followed_by_the_same_result(base, tmp_path, monkeypatch):
    """Every state change of a run is a rename. From the chosen one on, the disk takes no more, as after a kill."""
    settings = ("train.max_steps=1", "data.eval_size=4")
    script_verdicts(monkeypatch)  # both rounds are promoted, so that one champion replaces another
    budget = [float("inf"), 0]

    def guarded(operation, counts):
        def call(*arguments, **options):
            budget[1] += counts
            if budget[1] > budget[0]:
                raise Killed
            return operation(*arguments, **options)

        return call

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, guarded(getattr(Path, name), 1))
    monkeypatch.setattr("shutil.rmtree", guarded(shutil.rmtree, 0))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    project = write_project(tmp_path, base)

    def state(result):
        merged = (result.model / "model.safetensors").read_bytes()
        return outcome(result.run_dir), merged, [outcome(folder) for folder in sorted(result.run_dir.glob("rounds/*"))]

    whole = pawl.improve(project, *settings, rounds=2)
    assert [round.verdict.verdict for round in whole.rounds] == ["promoted"] * 2
    for moment in range(budget[1]):
        budget[:] = moment, 0
        with pytest.raises(Killed):
            pawl.improve(project, *settings, f"run.name={moment}", rounds=2)
        budget[0] = float("inf")
        resumed = pawl.improve(project, *settings, f"run.name={moment}", rounds=2, resume=True)
        assert state(resumed) == state(whole), moment
        assert {manifest(folder)["status"] for folder in (resumed.run_dir, *resumed.run_dir.glob("rounds/*"))} == {
            "finished"
        }


def test_a_resume_adds_rounds_but_cannot_loosen_the_gate(project):
    pawl.improve(project, *SHORT, rounds=1)
    with pytest.raises(pawl.InputError, match=r"gate\.alpha was 0\.05"):
        pawl.improve(project, *SHORT, "gate.alpha=0.4", rounds=2, resume=True)
    with pytest.raises(pawl.InputError, match="confirm rows are not those"):
        pawl.improve(project, *SHORT, "data.eval_size=30", rounds=2, resume=True)
    assert [round.number for round in pawl.improve(project, *SHORT, rounds=2, resume=True).rounds] == [1, 2]


def test_it_refuses_to_run_without_the_gate(project):
    with pytest.raises(pawl.InputError, match="needs the gate"):
        pawl.improve(project, "gate.enabled=false", rounds=1)
