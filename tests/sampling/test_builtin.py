import asyncio
import weakref
from dataclasses import replace

import pytest
import torch

from pawl.errors import RunError
from pawl.model.lora import BASE, Lora
from pawl.model.policy import Policy
from pawl.sampling.engine import BuiltinSampler, Engine
from pawl.sampling.sample import Sequence, Snapshot
from pawl.sampling.scheduler import Limits, Scheduler
from pawl.threads import ModelThread
from pawl.training.mismatch import probe_sampler
from pawl.types import Request, SamplingParams
from tests import tiny

ROOMY = Limits(batch_size=64, cache_tokens=10_000, prefill_tokens=1000)
SYSTEM = tuple(range(10, 30))
PROMPTS = [(*SYSTEM, 40, 41, 42), (*SYSTEM, 50), SYSTEM, (7,)]
UNEVEN = SamplingParams(max_tokens=12, stop_ids=frozenset(range(0, tiny.VOCABULARY, 6)))


def with_sampler(policy, use, limits=ROOMY):
    async def main():
        with ModelThread() as model_thread:
            return await use(BuiltinSampler(policy, model_thread, limits, tiny.tokenizer().decode), model_thread)

    return asyncio.run(main())


def sample(policy, prompts, params, adapter=BASE, limits=ROOMY):
    async def use(sampler, _):
        await sampler.update("policy", adapter)
        requests = (Request(prompt, params, "policy", seed) for seed, prompt in enumerate(prompts))
        return await asyncio.gather(*map(sampler.sample, requests))

    return with_sampler(policy, use, limits)


def assert_trainer_agrees(policy, turns, adapter=BASE, temperature=1.0):
    with policy.using(adapter):
        expected = policy.logprobs(turns, temperature)
    torch.testing.assert_close(torch.tensor([p for turn in turns for p in turn.logprobs]), expected, atol=1e-3, rtol=0)


def count_tokens(policy):
    """Of each pass. Graphs are turned off, as capturing and checking them would count too."""
    seen = []
    policy.fast = policy.fast and replace(policy.fast, can_capture=False)
    policy.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    return seen


@pytest.fixture(scope="module")
def llama():
    return Policy(tiny.model())


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_sampler_and_trainer_agree_as_rows_finish_and_are_replaced(architecture):
    policy = Policy(tiny.model(architecture))
    adapter, params = tiny.adapter(policy.model), replace(UNEVEN, temperature=0.8)
    turns = sample(policy, sorted(PROMPTS * 3), params, adapter, replace(ROOMY, batch_size=7))
    assert len({len(turn.sampled_ids) for turn in turns}) > 3
    assert_trainer_agrees(policy, turns, adapter, temperature=0.8)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3_5_text"])
def test_greedy_answers_are_those_of_generate(architecture):
    turns = sample(Policy(tiny.model(architecture)), PROMPTS, SamplingParams(10, temperature=0, repetition_penalty=1.3))
    reference = tiny.model(architecture)
    for turn in turns:
        options = {"max_new_tokens": 10, "do_sample": False, "repetition_penalty": 1.3, "eos_token_id": None}
        expected = reference.generate(torch.tensor([turn.prompt_ids]), **options)
        assert list(turn.prompt_ids + turn.sampled_ids) == expected[0].tolist()


@pytest.mark.parametrize(
    "setting", [{"top_p": 0.5}, {"top_k": 3}, {"min_p": 0.3}, {"repetition_penalty": 2.0}, {"min_tokens": 9}]
)
def test_filters_change_the_draws_but_not_what_a_logprob_means(llama, setting):
    turns = sample(llama, PROMPTS, replace(UNEVEN, **setting))
    assert turns != sample(llama, PROMPTS, UNEVEN)
    assert_trainer_agrees(llama, turns)


def test_an_answer_ends_at_any_stop_id_and_keeps_it(llama):
    turns = sample(llama, PROMPTS * 4, replace(UNEVEN, max_tokens=200, min_tokens=3))
    assert len({turn.sampled_ids[-1] for turn in turns}) > 1
    for turn in turns:
        assert len(turn.sampled_ids) > 3
        assert [token in UNEVEN.stop_ids for token in turn.sampled_ids] == [False] * (len(turn.sampled_ids) - 1) + [
            True
        ]


def test_a_stop_string_may_span_tokens():
    tokenizer = tiny.tokenizer()
    sequence = Sequence(Request((0,), SamplingParams(50, stop_strings=("</é>",)), "policy", 0), Snapshot(BASE, 0))
    reasons = []
    for token in tokenizer.encode("a </e> b </é>", add_special_tokens=False):
        sequence.append(token, 0.0, tokenizer.decode)
        reasons.append(sequence.stop_reason)
    assert reasons == [None] * 13 + ["stop_string"]


def test_each_distinct_prefix_is_computed_once_and_stored_once():
    policy = Policy(tiny.model())
    seen, engine, snapshot = count_tokens(policy), Engine(policy, ROOMY, None), Snapshot(BASE, 0)
    greedy = SamplingParams(4, temperature=0)
    engine.step([Sequence(Request(prompt, greedy, "policy", 0), snapshot) for prompt in PROMPTS[:2] * 8])
    engine.step([])
    assert seen == [len(SYSTEM) + 3 + 1, 2]
    assert len(engine.scheduler.cache) == sum(seen)


def test_a_shared_prefix_outlives_the_rows_that_first_needed_it():
    policy = Policy(tiny.model())
    seen = count_tokens(policy)
    sample(policy, [(*SYSTEM, token) for token in range(6)], SamplingParams(1), limits=replace(ROOMY, batch_size=2))
    assert seen == [len(SYSTEM) + 2, 2, 2]


def test_the_plain_path_computes_a_group_s_prompt_once():
    policy = Policy(tiny.model("cohere"))
    seen = count_tokens(policy)
    sample(policy, [SYSTEM] * 8, SamplingParams(2))
    assert seen == [len(SYSTEM), 8]


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_a_turn_ends_on_the_adapter_that_began_it_and_no_cache_outlives_one(architecture):
    policy = Policy(tiny.model(architecture))
    first, second = (tiny.adapter(policy.model, seed=seed) for seed in (1, 2))

    async def use(sampler, _):
        await sampler.update("policy", first, version=1)
        long = asyncio.create_task(sampler.sample(Request(SYSTEM, SamplingParams(40), "policy", 0)))
        await asyncio.sleep(0)
        await sampler.update("policy", second, version=2)
        assert not long.done()
        return await sampler.sample(Request(SYSTEM, SamplingParams(3), "policy", 0)), await long

    new, old = with_sampler(policy, use)
    assert (old.policy_version, new.policy_version) == (1, 2)
    assert_trainer_agrees(policy, [old], first)
    assert_trainer_agrees(policy, [new], second)


def test_a_hundred_updates_leave_every_bit_of_the_base():
    policy, turns = Policy(tiny.model()), []
    before = {name: weight.clone() for name, weight in policy.model.state_dict().items()}

    async def use(sampler, _):
        for version in range(100):
            await sampler.update("policy", tiny.adapter(policy.model, seed=version), version)
            if version % 25 == 0:
                turns.append(await sampler.sample(Request(SYSTEM, SamplingParams(10), "policy", 0)))

    with_sampler(policy, use)
    assert len({turn.logprobs for turn in turns}) == 4
    assert [name for name, weight in policy.model.state_dict().items() if not weight.equal(before[name])] == []


def test_a_cancelled_request_frees_its_place():
    policy = Policy(tiny.model())
    seen = count_tokens(policy)

    async def use(sampler, _):
        await sampler.update("policy", BASE)
        long, short = (
            asyncio.create_task(sampler.sample(Request(SYSTEM, SamplingParams(n), "policy", 0))) for n in (1000, 2)
        )
        while not seen:
            await asyncio.sleep(0)
        long.cancel()
        return await short

    assert len(with_sampler(policy, use, replace(ROOMY, batch_size=1)).sampled_ids) == 2
    assert len(seen) < 1000


def test_logits_that_are_not_finite_fail_every_request_with_the_cause(llama):
    broken = {path: Lora(lora.down, lora.up * torch.nan, 1) for path, lora in tiny.adapter(llama.model).items()}
    with pytest.raises(RunError, match="not finite"):
        sample(llama, PROMPTS, UNEVEN, broken)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_passes_the_engine_and_catches_one_that_ignores_adapters(dtype):
    policy = Policy(tiny.model().to(dtype))

    async def use(sampler, model_thread):
        await probe_sampler(sampler, policy, model_thread, tiny.adapter(policy.model), SYSTEM)
        update = sampler.update
        sampler.update = lambda slot, adapter: update(slot, BASE)
        with pytest.raises(RunError, match="does not apply adapters"):
            await probe_sampler(sampler, policy, model_thread, tiny.adapter(policy.model), SYSTEM)

    with_sampler(policy, use)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_long_answers_agree_with_the_trainer_and_leave_the_base_as_it_was(architecture):
    policy, turns = Policy(tiny.model(architecture)), [tiny.turn(SYSTEM, [5, 6])]
    before, adapter = policy.logprobs(turns, 1.0), tiny.adapter(policy.model)
    assert_trainer_agrees(policy, sample(policy, PROMPTS, SamplingParams(30), adapter), adapter)
    assert policy.logprobs(turns, 1.0).equal(before)


def test_the_cache_of_an_engine_that_failed_is_freed_without_the_collector(llama, monkeypatch):
    caches = weakref.WeakSet()
    monkeypatch.setattr(Scheduler, "end_pass", lambda scheduler: caches.add(scheduler.cache) or 1 / 0)
    with pytest.raises(ZeroDivisionError) as failure:
        sample(llama, PROMPTS, UNEVEN)
    assert failure.tb and not caches
