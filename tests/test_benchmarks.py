"""The benchmark has to keep running, and to give each side the work that it says. Nothing here is timed."""

import asyncio
import logging
import os
import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import (
    child,
    endurance,
    fit,
    gpu_check,
    gpu_report,
    limit,
    long_episodes,
    overlap,
    sides,
    step_time,
)
from benchmarks.lengths import answer_lengths, ending_in_pawl
from benchmarks.random_model import SHAPES, write_random_model
from benchmarks.tensor_meter import TensorMeter
from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS, Workload, rows
from pawl.model import hardware
from pawl.model.memory import MemoryEstimate
from pawl.sampling.engine import BuiltinSampler
from pawl.types import Request, SamplingParams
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


def test_more_prompts_than_there_are_sentences_still_differ_from_their_first_words(model):
    data = rows(Workload(512, 20, 1), 1, AutoTokenizer.from_pretrained(model))
    assert len({tuple(row["prompt"][0]["content"].split()[:4]) for row in data}) > 500


@pytest.mark.parametrize(("side", "turns"), [("pawl", 1), ("plain", 1), ("trl", 1), ("pawl", 3), ("trl", 3)])
def test_each_side_samples_and_trains_on_as_many_tokens(model, side, turns, monkeypatch):
    if side == "trl":
        pytest.importorskip("trl")
    monkeypatch.setattr("logging.root.handlers", [])
    workload = Workload(2, 20, 4, turns=turns, group_size=4, model=model)
    assert sides.run(sides.Trial(side, workload, "float32", steps=2, micro_batch=4)).answer_tokens == 8 * 4 * turns


@pytest.mark.parametrize(
    ("side", "cells"),
    [
        ("both", "6.0 s, 4.00 GB | 2.0 s, 1.00 GB | 3.0 | 0.25 | 10% | 20%"),
        ("pawl", "- | 2.0 s, 1.00 GB | - | - | 10% | 20%"),
        ("peer", "6.0 s, 4.00 GB | - | - | - | - | -"),
    ],
)
def test_the_step_benchmark_runs_the_sides_asked_for_and_the_peer_at_its_best(side, cells, monkeypatch, capsys):
    def measure(trial):
        if trial.side == "pawl":
            return sides.Result(2.0, 1.0, 1, [1.0, 1.0], [{"forward": 1, "backward": 1, "passes": []}])
        return sides.Result({1: 9.0, 2: 6.0}[trial.micro_batch], 4.0, 1)

    monkeypatch.setattr(step_time, "measure", measure)
    monkeypatch.setattr(limit.Machine, "measure", lambda *_: limit.Machine(10, 1))
    monkeypatch.setattr(step_time.hardware, "total_memory", lambda _: 10**11)
    step_time.main(["--workloads", "reasoning", "--model", "tiny", "--micro-batches", "1", "2", "--side", side])
    assert f"| `reasoning` | {cells} |" in capsys.readouterr().out


def test_the_limit_counts_a_shared_token_once_and_the_head_only_where_it_predicts():
    body, head, pair, key = 2 * (32 * 96 + 3 * 32 * 48), 32 * tiny.VOCABULARY, 4 * 2 * 32, 2 * 2 * 16
    episodes = [(tiny.turn([1, 2, 3], [4, 5]),), (tiny.turn([1, 2, 3], [6, 7]),)]
    work = limit.work(tiny.model(), torch.float32, episodes)
    assert work["forward"] == 5 * 2 * body + 3 * 2 * head + (1 + 2 + 3 + 4 + 4) * pair
    assert work["passes"] == [(2 * (2 * body + 2 * head + 4 * pair), 4 * (body + head + 5 * key))]
    assert limit.least_seconds(work, limit.Machine(1, 1e30)) == (work["forward"], 2 * work["forward"] + 14 * pair)


def test_the_limit_gives_a_hybrids_linear_layers_a_state_and_no_keys():
    linear = 32 * (2 * 16 + 32) + 32 * 32 + 2 * 32 * 4 + 32 * 32
    full = 32 * (2 * 32 + 2 * 16) + 32 * 32  # its queries come with a gate
    body, head, pair, key = linear + full + 2 * 3 * 32 * 48, 32 * tiny.VOCABULARY, 4 * 32, 2 * 16
    recurrent, convolution = 4 * 8 * 8, 3 * (2 * 16 + 32)
    episodes = [(tiny.turn([1, 2, 3], [4, 5]),), (tiny.turn([1, 2, 3], [6, 7]),)]
    work = limit.work(tiny.model("qwen3_5_text"), torch.bfloat16, episodes)
    mixing = 5 * 6 * recurrent + (1 + 2 + 3 + 4 + 4) * pair
    assert work["forward"] == 5 * 2 * body + 3 * 2 * head + mixing
    assert work["backward"] == work["forward"] + mixing
    states = 2 * 2 * (4 * recurrent + 2 * convolution)
    assert work["passes"] == [
        (2 * (2 * body + 2 * head + 6 * recurrent + 4 * pair), 2 * (body + head + 5 * key) + states)
    ]


def test_the_limit_reads_fewer_bytes_of_a_quantised_body():
    body, episodes = 2 * (32 * 96 + 3 * 32 * 48), [(tiny.turn([1], [2, 3]),)]
    whole, narrow = (limit.work(tiny.model(), torch.bfloat16, episodes, bits) for bits in (None, "8bit"))
    assert whole["passes"][0][1] - narrow["passes"][0][1] == body


@pytest.mark.parametrize(("shape", "billions"), [("qwen3-4b", 4.02), ("qwen3.5-4b", 4.21), ("3b", 3.09)])
def test_the_gpu_shapes_have_their_models_size(shape, billions):
    with torch.device("meta"):
        meta_model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[shape]))
    assert meta_model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.01)


def test_uneven_answers_span_their_range_and_pawl_is_told_only_the_limit(monkeypatch):
    workload = GPU_WORKLOADS["qwen3-4b-limit-8192"]
    lengths = answer_lengths(workload, step=1)
    assert (len(set(lengths)), min(lengths), max(lengths)) == (64, 300, 2048)

    async def echo(_, request):
        return request.params

    monkeypatch.setattr(BuiltinSampler, "sample", echo)
    with ending_in_pawl(workload, first_step=1):
        params = asyncio.run(BuiltinSampler.sample(None, Request((1,), SamplingParams(8192), "policy", 0, group=0)))
    assert (params.min_tokens, params.max_tokens) == (lengths[0], 8192)


@pytest.mark.parametrize("side", ["pawl", "plain", "trl"])
def test_each_side_ends_its_answers_at_the_same_uneven_lengths(model, side, monkeypatch):
    if side == "trl":
        pytest.importorskip("trl")
    monkeypatch.setattr("logging.root.handlers", [])
    workload = Workload(1, 20, 12, group_size=4, model=model, shortest_answer=3, length_limit=50)
    assert sides.run(sides.Trial(side, workload, "float32", steps=2, micro_batch=2)).answer_tokens == 3 + 6 + 9 + 12


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """`make gpu-check` on a CPU, with one test of its own, and the sides in this process to save their imports."""

    def in_this_process(trial, _):
        logging.root.handlers.clear()
        return sides.run(trial)

    def checked(*arguments, measure=in_this_process, test="pass"):
        file = tmp_path / "test_card.py"
        file.write_text(f"import pytest\n\n@getattr(pytest.mark, 'gpu')\ndef test_it():\n    {test}\n")
        monkeypatch.setattr(gpu_check, "files_with_gpu_tests", lambda: [str(file)])
        monkeypatch.setattr(sides, "measure", measure)
        status = gpu_check.main(["--peer", "plain", *arguments])
        output = capsys.readouterr().out
        return status, output, [line for line in output.splitlines() if line.startswith("| `")]

    if gpu_check.ON_GPU:
        pytest.skip("with a GPU it takes ten minutes")
    monkeypatch.setattr("logging.root.handlers", [])
    monkeypatch.setattr(gpu_check, "_OFFLINE", {})
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return checked


def test_the_gpu_check_runs_to_the_end_on_a_cpu_and_says_what_its_figures_are(check):
    status, output, table = check()
    assert status == 0 and "These are not GPU figures" in output and "1 passed" in output
    assert len(table) == len(GPU_WORKLOADS) and not any("target" in line for line in table)
    assert all(line.count(" GB") == 2 for line in table if "4bit" not in line or find_spec("bitsandbytes"))


@pytest.mark.parametrize(("broken", "status"), [("pawl", 1), ("plain", 0), ("the test", 1)])
def test_the_gpu_check_goes_on_after_a_failure_and_fails_only_for_pawls(check, broken, status):
    def measure(trial, _):
        if trial.side == broken and not trial.workload.is_evaluation:
            raise child.Failed("the card fell over")
        return sides.Result(2.0, 1.0, 1, [1.0, 1.0], [{"forward": 1, "backward": 1, "passes": []}])

    test = f"assert {broken != 'the test'}, 'the card fell over'"
    found, output, table = check("--workloads", "qwen3.5-4b", "qwen3.5-4b-eval", measure=measure, test=test)
    assert found == status and output.count("**failed**") == 1 and "the card fell over" in output
    assert table[1].count("2.0 s") == 2


def test_the_gpu_check_starts_nothing_once_its_time_is_spent(check):
    status, _, table = check("--minutes", "0", measure=None)
    assert status == 1 and table[0].count("out of time") == 2


def test_the_gpu_check_finds_the_files_that_have_gpu_tests():
    assert str(child.ROOT / "tests" / "commands" / "test_train.py") in gpu_check.files_with_gpu_tests()


def test_the_gpu_report_holds_qwen3_to_its_targets_and_names_the_kernels():
    work = [{"forward": 7, "backward": 7, "passes": []}]
    ours = sides.Result(50.0, 20.0, 1, [10.0, 40.0], work, kernels="triton")
    theirs = gpu_report.Outcome(replace(ours, seconds=300.0))
    row = gpu_report.Row("qwen3-4b", GPU_WORKLOADS["qwen3-4b"], gpu_report.Outcome(ours), "plain", theirs)
    text = gpu_report.report(torch.device("cpu"), torch.bfloat16, limit.Machine(1, 1), gpu_report.Outcome(), [row])
    assert "| 6.0 (target met) | 70% (target met) | 35% (target missed) | triton |" in text


def test_a_child_that_fails_or_outlasts_its_time_is_reported():
    with pytest.raises(child.Failed, match="ZeroDivisionError"):
        child.run_python(["-c", "1 / 0"])
    with pytest.raises(child.OutOfTime):
        child.run_python(["-c", "import threading; threading.Event().wait()"], seconds=0.2)


@pytest.mark.skipif(os.name != "posix", reason="the stand-in is a script")
def test_the_decoding_benchmark_gives_llama_cpp_each_type_of_weights_at_its_best(model, tmp_path):
    pytest.importorskip("gguf")
    from benchmarks import decoding

    program = tmp_path / "llama-batched-bench"
    seconds = "4 if {'off', '-kvu'} <= set(sys.argv) else 8"
    program.write_text(f"#!{sys.executable} -S\nimport json, sys\nprint(json.dumps({{'t_tg': {seconds}}}))")
    program.chmod(0o755)
    workload = replace(decoding.WORKLOAD, model=model, answer_tokens=4)
    table = decoding.table(*asyncio.run(decoding.race(workload, ["float32", "bfloat16"], program, rounds=1)))
    assert "| pawl, float32 |" in table and "| pawl, bfloat16 |" in table
    assert all(f"| llama.cpp, {weights}, `-fa off -kvu` | 1000.0 |" in table for weights in ("f32", "bf16", "f16"))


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
    pytest.importorskip("triton")
    monkeypatch.setattr(MemoryEstimate, "token_budget", 400)
    assert "300 tokens, 2 GB | 400 | 0.0 GB |" in fit.row("tiny", fit.Job(8, 300, 2), tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_benchmark_of_long_episodes_counts_the_cache_of_a_whole_group(model):
    found = long_episodes.measure(model, "sample", 600)
    per_token = 2 * 2 * 2 * 16 * hardware.choose_dtype("auto", torch.device("cpu")).itemsize
    assert found["cache"] == pytest.approx(8 * 600 * per_token, rel=0.02)
