import json

import pytest

import pawl
from pawl.examples.judge_loop import data, metrics
from tests.projects import lines


def test_the_example_s_own_answers_pass_its_tests_and_its_gate_metric():
    rows = data()["prompts.jsonl"]
    assert len({row["question"] for row in rows}) == len(rows)
    for row in rows:
        if row["type"] == "code":
            exec(f"{row['answer']}\n{row['tests']}", {})
            with pytest.raises(AssertionError):
                exec(f"f = lambda x: x\n{row['tests']}", {})
        right = row.get("answer", "What a lovely one!")
        scores = [metrics.right(answer, row["type"], row.get("answer", "")) for answer in (right, "Not good: 1000", "")]
        assert scores == [1, 0, 0]


def test_the_example_runs_to_a_verdict_with_each_type_routed_to_its_own_rewards(base, tmp_path):
    config = pawl.init("judge-loop", tmp_path)
    # A random model would never begin a reply with Yes or No, but it has favourite letters.
    labels = json.dumps({letter: index / 25 for index, letter in enumerate("abcdefghijklmnopqrstuvwxyz")})
    overrides = [f"model.name={base}", f"rewards.2.labels={labels}", "data.eval_size=9", "train.max_steps=2"]
    smaller = ["sampling.num_generations=2", "sampling.max_completion_length=3", "model.dtype=float32"]
    result = pawl.improve(config, *overrides, *smaller, rounds=1)

    (entry,) = lines(result.run_dir / "ledger.jsonl")
    assert entry["verdict"] in ("inconclusive", "rejected")
    assert set(entry["metrics"]) == {"right", "regression"}
    rollouts = lines(result.run_dir / "rounds" / "001" / "rollouts.jsonl")
    assert {tuple(rollout["rewards"]) for rollout in rollouts} == {
        ("number", "judge"),
        ("python_tests", "judge"),
        ("judge",),
    }
    assert any(rollout["rewards"]["judge"] for rollout in rollouts)
