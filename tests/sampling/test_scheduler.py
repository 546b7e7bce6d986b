"""The real scheduler and cache at a real model's size. On the meta device they take no memory, and run no model."""

import random

import pytest
import torch
from transformers import AutoConfig

from pawl.model.architectures import cache_shape
from pawl.model.kernels.operands import Storage
from pawl.sampling.kv_cache import KvCache
from pawl.sampling.sample import Sequence, Snapshot
from pawl.sampling.scheduler import Limits, Scheduler
from pawl.types import Request, SamplingParams

QWEN3_4B = AutoConfig.for_model("qwen3", num_hidden_layers=36, num_key_value_heads=8, head_dim=128)
QWEN3_5_4B = AutoConfig.for_model("qwen3_5_text", num_hidden_layers=32, num_key_value_heads=4, head_dim=256)
ON_24_GB = int(0.9 * (23.5e9 - 8.1e9 - 0.7e9) - 2.5e9)
"""The engine's share of what the weights and the adapter's training leave, less a generous workspace."""
END = 0


def run(config, prompts, lengths, limit, capacity=ON_24_GB):
    """Answers differ from their first token, and end at `lengths`. Returns each pass's chunks' sizes, and the peak."""
    cache = KvCache(Storage(cache_shape(config), torch.device("meta"), torch.bfloat16), capacity, keep_finished=512)
    scheduler, snapshot = Scheduler(cache, Limits(512, 0, 4096)), Snapshot({}, 0)
    params = SamplingParams(limit, stop_ids=frozenset({END}))
    numbers = {Sequence(Request(prompt, params, "policy", 0), snapshot): n for n, prompt in enumerate(prompts)}
    scheduler.waiting += numbers
    passes, peak = [], 0
    while scheduler.waiting or scheduler.running:
        batch = scheduler.schedule()[snapshot]
        passes.append([len(chunk.tokens) for chunk in batch.chunks])
        peak = max(peak, cache.nbytes)
        for sequence in batch.ready:
            is_last = len(sequence.sampled) + 1 == lengths[numbers[sequence]]
            sequence.append(END if is_last else numbers[sequence] + 1, 0.0, None)
        scheduler.end_pass()
    assert [len(sequence.sampled) for sequence in numbers] == lengths
    return passes, peak


def groups(count, size, length):
    return [(1000 + number,) * length for number in range(count) for _ in range(size)]


@pytest.mark.parametrize("limit", [2048, 8192, 32768])
def test_uneven_answers_take_hardly_more_passes_than_the_longest_whatever_the_limit(limit):
    lengths = [2048, *random.Random(0).choices(range(300, 2049), k=63)]
    passes, peak = run(QWEN3_4B, groups(8, 8, 300), lengths, limit)
    assert len(passes) == 2048
    assert sum(map(sum, passes)) == 8 * 300 + sum(lengths) - 64  # nothing is computed twice
    assert peak <= ON_24_GB


def test_answers_that_outgrow_the_cache_are_put_back_and_finished_later():
    passes, peak = run(QWEN3_4B, groups(8, 8, 300), [2000] * 64, 8192)
    assert 0.99 * ON_24_GB < peak <= ON_24_GB
    assert len(passes) < 1.6 * 2000
    assert 8 * 300 + 64 * 1999 < sum(map(sum, passes)) < 1.5 * 64 * 2000


def test_the_memory_taken_stays_close_to_the_tokens_held():
    _, peak = run(QWEN3_4B, groups(1, 8, 300), [2000] * 8, 32768)
    assert peak < 1.11 * (300 + 8 * 2000) * cache_shape(QWEN3_4B).bytes_per_token(torch.bfloat16)


def test_recurrent_states_count_against_the_capacity_and_a_system_prompt_s_is_shared():
    prompts = [(7,) * 200 + prompt for prompt in groups(512, 1, 300)]
    passes, peak = run(QWEN3_5_4B, prompts, [100] * 512, 4096)
    assert peak <= ON_24_GB < 512 * cache_shape(QWEN3_5_4B).bytes_per_state
    assert max(map(len, passes)) > 100
    assert sum(map(sum, passes)) < 1.05 * 512 * (300 + 99)


@pytest.mark.parametrize("config", [QWEN3_4B, QWEN3_5_4B], ids=["attention", "hybrid"])
def test_a_prompt_longer_than_a_pass_is_cut_into_chunks_and_runs_once_for_its_group(config):
    passes, _ = run(config, groups(2, 8, 10_000), [3] * 16, 100)
    assert max(map(sum, passes)) <= 4096 + 8
    assert sum(map(sum, passes)) == 2 * 10_000 + 16 * 2


def test_a_sequence_larger_than_the_whole_cache_runs_alone():
    passes, _ = run(QWEN3_4B, groups(3, 1, 100), [50] * 3, 100, capacity=10**6)
    assert set(map(len, passes)) == {1}
