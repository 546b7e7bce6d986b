"""The benchmark has to keep running, and to give each side the work that it says. Nothing here is timed."""

import pytest
from transformers import AutoTokenizer

from benchmarks import endurance, overlap, sides
from benchmarks.random_model import write_random_model
from benchmarks.workloads import WORKLOADS, rows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_random_model("tiny", folder := tmp_path_factory.mktemp("random"))
    return str(folder)


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_prompts_have_their_length_and_share_only_their_opening(model, workload):
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = [
        tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        for row in rows(workload, 2, tokenizer)
    ]
    assert {len(prompt) for prompt in prompts} == {workload.prompt_tokens}
    assert len({tuple(prompt[:5]) for prompt in prompts}) == len(prompts)


@pytest.mark.parametrize("side", ["pawl", "plain", "trl"])
def test_each_side_takes_its_steps(model, side, monkeypatch):
    if side == "trl":
        pytest.importorskip("trl")
    monkeypatch.setattr("logging.root.handlers", [])
    ticks, data = [], rows(WORKLOADS["short"], 2, AutoTokenizer.from_pretrained(model))
    getattr(sides, f"with_{side}")(model, WORKLOADS["short"], data, 2, 8, lambda: ticks.append(1))
    assert len(ticks) == 2


def test_the_overlap_benchmark_has_every_answer_graded_and_trained_on(model):
    lines = overlap.train(model, judge := overlap.SlowJudge(), steps=3, staleness=2)
    judge.shutdown()
    assert [(line["unscored"], line["tied_groups"], line["max_staleness"]) for line in lines] == [
        (0, 0, age) for age in range(3)
    ]


def test_the_endurance_benchmark_trains_on_every_step_and_reads_each_tenth(capsys):
    endurance.main(steps=20, staleness=0)
    output = capsys.readouterr().out
    assert all(f"| {step} | " in output for step in range(2, 21, 2)) and "20 of 20 steps trained" in output
