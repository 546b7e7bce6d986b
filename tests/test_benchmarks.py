"""The benchmark has to keep running, and to give each side the work that it says. Nothing here is timed."""

import logging

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks import defaults, endurance, fit, limit, overlap, sides
from benchmarks.random_model import write_random_model
from benchmarks.tensor_meter import TensorMeter
from benchmarks.workloads import WORKLOADS, Workload, rows
from pawl.model.sizing import Footprint
from tests import tiny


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


@pytest.mark.parametrize(("side", "turns"), [("pawl", 1), ("plain", 1), ("trl", 1), ("pawl", 3), ("trl", 3)])
def test_each_side_samples_and_trains_on_as_many_tokens(model, side, turns, monkeypatch):
    if side == "trl":
        pytest.importorskip("trl")
    monkeypatch.setattr("logging.root.handlers", [])
    workload = Workload(2, 20, 4, turns=turns, group_size=4, model=model)
    assert sides.run(sides.Trial(side, workload, "float32", steps=2, micro_batch=4)).answer_tokens == 8 * 4 * turns


def test_the_limit_counts_a_shared_token_once_and_the_head_only_where_it_predicts():
    body, head, pair, key = 2 * (32 * 96 + 3 * 32 * 48), 32 * tiny.VOCABULARY, 4 * 2 * 32, 2 * 2 * 16
    episodes = [(tiny.turn([1, 2, 3], [4, 5]),), (tiny.turn([1, 2, 3], [6, 7]),)]
    work = limit.work(tiny.model(), torch.float32, episodes)
    assert work["forward"] == 5 * 2 * body + 3 * 2 * head + (1 + 2 + 3 + 4 + 4) * pair
    assert work["passes"] == [(2 * (2 * body + 2 * head + 4 * pair), 4 * (body + head + 5 * key))]
    assert limit.least_seconds(work, limit.Machine(1, 1e30)) == (work["forward"], 2 * work["forward"] + 14 * pair)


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


def test_the_tensor_meter_counts_what_is_alive_at_once_and_views_not_at_all():
    with TensorMeter() as meter:
        for _ in range(3):
            assert (torch.ones(100, 10)[:50] @ torch.ones(10, 20)).shape == (50, 20)
    assert meter.peak == 4 * (100 * 10 + 10 * 20 + 50 * 20)


def test_the_benchmark_of_what_fits_gives_a_row(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(fit, "EPISODES", 2)
    monkeypatch.setattr(Footprint, "token_budget", 400)
    assert "| 400 | 600 |" in fit.row("tiny", fit.Job(8, 300, 2), tmp_path)


def test_a_race_ends_at_its_goal(project, monkeypatch):
    monkeypatch.setattr("logging.root.handlers", [])
    monkeypatch.setattr("logging.root.level", logging.root.level)
    always = "rewards=[{use: regex, pattern: '.*', name: exact_match}]"
    assert defaults.race(project, 0.6, 1000, always).endswith(" s, 3 steps")
