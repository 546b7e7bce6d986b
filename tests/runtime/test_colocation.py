"""The sizes that a colocated vLLM is started with, for real models' shapes on cards that are made up."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

import pawl
from pawl.config.load import load_config
from pawl.errors import InputError
from pawl.model.memory import MemoryEstimate
from pawl.runtime.spec import ModelSpec
from pawl.runtime.vllm import Demand, check_room, sizing_options
from pawl.sampling.vllm.colocate import Memory
from tests import tiny
from tests.projects import GATE_OFF

GB = 10**9
_4B = {"hidden_size": 2560, "tie_word_embeddings": True, "max_position_embeddings": 32768}
SHAPES = {
    "qwen3": _4B | {"intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8},
    "qwen3_5_text": _4B | {"intermediate_size": 9216},
}
COLOCATE = "sampling.engine=vllm-colocate"


@pytest.fixture
def on_a_card(tmp_path, monkeypatch):
    """Gives a 4B model's spec, with the card as it is once the trainer's weights have loaded."""

    def spec_on(gigabytes, *overrides, architecture="qwen3"):
        AutoConfig.for_model(architecture, **SHAPES[architecture]).save_pretrained(tmp_path)
        tiny.tokenizer().save_pretrained(tmp_path)
        config = load_config({"model": {"name": str(tmp_path), "device": "cpu", "dtype": "bfloat16"}}, overrides)
        card, total = torch.device("cuda"), gigabytes * GB
        spec = replace(ModelSpec.of(config.model, config.sampling), device=card)
        monkeypatch.setattr("pawl.model.hardware.total_memory", lambda _: total)
        free = total - MemoryEstimate.of(spec.meta_model, card, spec.dtype).weights
        monkeypatch.setattr("pawl.runtime.vllm.vllm_device", lambda: card)
        monkeypatch.setattr("pawl.runtime.vllm.measure_memory", lambda _: Memory(total, free))
        return spec

    return spec_on


def share_of(spec, **demand):
    return sizing_options(spec, Demand(**demand), 16)["gpu_memory_utilization"]


@pytest.mark.parametrize("architecture", SHAPES)
def test_a_4b_model_gets_a_cache_on_24_gb_and_leaves_the_trainer_its_own(on_a_card, architecture):
    spec = on_a_card(24, architecture=architecture)
    check_room(spec, Demand(), 16)
    assert 8.4 + 2.2 + 3 < 24 * share_of(spec) < 24 - 8.0 - 1.5


def test_a_card_that_cannot_hold_the_model_twice_is_refused_before_and_after_loading(on_a_card):
    for ask in (check_room, sizing_options):
        with pytest.raises(InputError, match=r"8\.0 GB is a second copy.*sampling\.engine: builtin"):
            ask(on_a_card(16), Demand(), 16)


def test_quantising_makes_room_and_leaves_vllms_copy_whole(on_a_card):
    pytest.importorskip("bitsandbytes")
    assert 16 * share_of(on_a_card(16, "model.quantize=4bit")) > 8.0 + 2.2
    with pytest.raises(InputError, match=r"8\.0 GB is a second copy"):
        share_of(on_a_card(12, "model.quantize=4bit"))


def test_numbers_go_to_vllm_as_they_are_even_if_they_seem_not_to_fit(on_a_card):
    spec = on_a_card(16, "sampling.gpu_memory_utilization=0.3", "sampling.max_batch_size=700")
    check_room(spec, Demand(), 16)
    assert sizing_options(spec, Demand(), 16) == {"gpu_memory_utilization": 0.3, "max_num_seqs": 700}


def test_the_share_leaves_out_what_the_job_cannot_fill_and_what_others_need(on_a_card):
    spec = on_a_card(80)
    assert share_of(spec, answers=2) < 0.3
    assert share_of(spec, runs_ahead=True) < 0.35
    assert share_of(spec, other_weights=8 * GB) == pytest.approx(share_of(spec) - 0.1)


def test_a_hybrid_decodes_no_more_answers_than_its_cache_has_states_for(on_a_card):
    def answers(gigabytes):
        return sizing_options(on_a_card(gigabytes, architecture="qwen3_5_text"), Demand(256), 16)["max_num_seqs"]

    assert 32 < answers(24) < 100
    assert answers(80) == 256


@pytest.mark.parametrize(
    ("overrides", "eval_rows", "answers"),
    [
        ([], 0, 64),
        (["train.max_staleness=2"], 0, 192),
        (["train.max_inflight=2"], 0, 16),
        (["train.prompts_per_step=1000"], 0, 512),
        (["gate.temperature=1"], 30, 120),
        ([], 400, 256),
    ],
)
def test_the_answers_at_once_follow_the_job(overrides, eval_rows, answers):
    assert Demand.of(load_config({"model": {"name": "a/b"}}, overrides), eval_rows, []).answers == answers


def test_a_run_starts_vllm_with_its_own_sizes(project, monkeypatch):
    def report(options):
        raise pawl.RunError(f"{options['max_num_seqs']} answers in {options['gpu_memory_utilization']:.2f}")

    monkeypatch.setattr("pawl.runtime.vllm.find_spec", lambda _: True)
    monkeypatch.setattr("pawl.runtime.vllm.LocalVllm", report)
    monkeypatch.setattr("pawl.runtime.vllm.measure_memory", lambda _: Memory(100 * GB, 50 * GB, 10 * GB))
    sizes = ("train.prompts_per_step=100", "sampling.num_generations=3")
    with pytest.raises(pawl.RunError, match=r"300 answers in 0\.12"):
        pawl.train(project, COLOCATE, *GATE_OFF, *sizes)


def test_a_run_that_cannot_fit_stops_before_its_weights_load(project, monkeypatch):
    monkeypatch.setattr("pawl.runtime.vllm.find_spec", lambda _: True)
    monkeypatch.setattr("pawl.model.hardware.total_memory", lambda _: 2 * GB)
    monkeypatch.delattr("pawl.model.loading.load_model")
    with pytest.raises(InputError, match="vllm-colocate needs"):
        pawl.train(project, COLOCATE)


@pytest.mark.parametrize("share", ["0", "1.5", "most"])
def test_a_share_is_auto_or_above_0_and_at_most_1(share):
    with pytest.raises(InputError, match=r"sampling\.gpu_memory_utilization must be .* or auto"):
        load_config({"model": {"name": "a/b"}}, [f"sampling.gpu_memory_utilization={share}"])
