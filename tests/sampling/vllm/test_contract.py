"""What a Sampler promises, asked of `pawl serve`, and with `-m vllm` of the real vLLM: as a server, and in process."""

import asyncio
import json
import os
import subprocess
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from pawl.config.load import load_config
from pawl.errors import InputError
from pawl.model.logprobs import keep_allowed, keep_likeliest
from pawl.model.lora import BASE, Lora
from pawl.runtime.frozen import SamplerChat
from pawl.runtime.model import ModelRuntime, builtin_sampler, open_runtime
from pawl.runtime.spec import ModelSpec
from pawl.runtime.vllm import check_engine, vllm_command
from pawl.threads import all_of, cancel
from pawl.training.mismatch import probe_sampler
from pawl.types import BASE_SLOT, ChatRequest, Request, SamplingParams
from tests import real_vllm, tiny
from tests.serving import served

RANK = 4
PROMPT = tuple(range(10, 30))
GREEDY = SamplingParams(max_tokens=24, temperature=0)
ENGINES = ["pawl-serve", *(pytest.param(name, marks=pytest.mark.vllm) for name in ("raw", "processed", "colocate"))]


@dataclass
class Bench:
    name: str
    config: object
    runtime: ModelRuntime
    runner: asyncio.Runner
    scratch: Path
    reference: object

    def put(self, slot, adapter, version=0):
        self.runner.run(self.runtime.sampler.update(slot, adapter, version))

    def sample(self, *requests):
        return self.runner.run(all_of(map(self.runtime.sampler.sample, requests)))

    def built_in(self, params):
        async def answer():
            sampler = builtin_sampler(self.runtime.spec, self.runtime.policy, self.runtime.model_thread)
            await sampler.update(BASE_SLOT, BASE)
            return await sampler.sample(Request(PROMPT, params, BASE_SLOT, 0))

        return self.runner.run(answer())

    def adapter(self, seed):
        return tiny.adapter(self.reference, seed=seed)

    def distributions(self, turn, adapter, params):
        """[tokens, vocabulary], in the sense that the turn says that it reports."""
        policy = self.runtime.policy
        with torch.no_grad(), policy.using(adapter):
            hidden, positions, _ = policy.states([turn])
            logits = policy.head.logits(hidden[positions]).cpu()
        logits = keep_allowed(logits, turn.allowed) if turn.allowed else logits
        probabilities = (logits / (1 if turn.reported == "untempered" else params.temperature or 1)).softmax(-1)
        if turn.reported == "filtered":  # vLLM applies min-p first
            probabilities = keep_likeliest(
                keep_likeliest(probabilities, min_p=params.min_p), params.top_k, params.top_p
            )
        return (probabilities / probabilities.sum(-1, keepdim=True)).log()

    def assert_sampled_by(self, turn, adapter, params=GREEDY):
        expected = self.distributions(turn, adapter, params)
        chosen = expected[range(len(expected)), list(turn.sampled_ids)]
        torch.testing.assert_close(torch.tensor(turn.logprobs), chosen, atol=2e-3, rtol=0)
        for row, others in zip(expected, turn.top_logprobs, strict=bool(params.top_logprobs)):
            values, tokens = row.topk(params.top_logprobs)
            likeliest = {
                token: value for token, value in zip(tokens.tolist(), values.tolist(), strict=True) if value > -1e9
            }
            assert others == pytest.approx(likeliest, abs=2e-3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """vLLM's kernels need wider heads than the other tests' models have."""
    folder = tiny.save(tmp_path_factory.mktemp("model"), head_dim=32, hidden_size=64, intermediate_size=64)
    GenerationConfig(do_sample=True, top_k=2, repetition_penalty=1.5, eos_token_id=1).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=ENGINES)
def bench(request, model, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("contract")
    scratch = folder / "adapters"
    with ExitStack() as stack:
        if name == "colocate":
            if not (os.environ.get("PAWL_VLLM_PYTHON") and find_spec("vllm")):
                pytest.skip("this runs under PAWL_VLLM_PYTHON")
            sampling = {"engine": "vllm-colocate", "max_batch_size": 16}
        else:
            url = stack.enter_context(served(model, scratch)) if name == "pawl-serve" else real_vllm.free_url()
            sampling = {"engine": "vllm-server", "urls": [url]}
        sampling["temperature"] = 1.0 if name == "raw" else 0.9  # which decides the mode that vLLM is started in
        config = load_config({"model": {"name": str(model), "dtype": "float32"}, "sampling": sampling})
        spec = ModelSpec.of(config.model, config.sampling)
        if name in ("raw", "processed"):
            line = vllm_command(config, spec, RANK, url)
            line = line.replace(" --generation-config vllm", "")  # as a careless user would start it
            stack.enter_context(real_vllm.started(line, url, folder / "log"))
        runner, staged = stack.enter_context(asyncio.Runner()), AsyncExitStack()
        runtime = runner.run(staged.enter_async_context(open_runtime(spec, scratch, RANK)))
        yield Bench(name, config, runtime, runner, scratch, AutoModelForCausalLM.from_pretrained(model))
        runner.run(staged.aclose())
        assert not scratch.exists()


@pytest.mark.vllm
def test_the_contract_holds_in_process():
    command = [real_vllm.python(), "-m", "pytest", "-q", "--tb=short", __file__, "-k", "colocate"]
    result = subprocess.run(command, env=real_vllm.environment(), capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout.splitlines()[-1], result.stdout[-8000:]
    print(result.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("settings", "raw", "processed"),
    [
        ({}, "exact", "exact"),
        ({"temperature": 0.7}, "untempered", "exact"),
        ({"top_k": 3}, "exact", "filtered"),
        ({"temperature": 0.9, "top_p": 0.95}, "untempered", "filtered"),
        ({"temperature": 1.3, "top_k": 20, "top_p": 0.8, "min_p": 0.2}, "untempered", "filtered"),
    ],
)
def test_log_probabilities_are_what_the_turn_says_that_they_are(bench, settings, raw, processed):
    adapter, params = bench.adapter(0), SamplingParams(max_tokens=10, top_logprobs=8, **settings)
    bench.put("policy", adapter, version=7)
    for turn in bench.sample(*(Request(PROMPT, params, "policy", seed) for seed in range(3))):
        assert turn.reported == {"pawl-serve": "exact", "raw": raw}.get(bench.name, processed)
        assert (turn.prompt_ids, len(turn.sampled_ids), turn.policy_version) == (PROMPT, 10, 7)
        bench.assert_sampled_by(turn, adapter, params)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.7, "top_p": 0.9}])
def test_under_a_grammar_they_are_over_the_tokens_that_it_allows(bench, settings):
    renderer, adapter = bench.runtime.spec.renderer, bench.adapter(0)
    grammar = renderer.grammar(
        PROMPT, {"type": "array", "items": {"type": "string", "maxLength": 4}, "maxItems": 2}, {}, False
    )
    params = SamplingParams(max_tokens=80, top_logprobs=4, stop_ids=renderer.stop_ids, grammar=grammar, **settings)
    bench.put("policy", adapter)
    for turn in bench.sample(*(Request(PROMPT, params, "policy", seed) for seed in range(4))):
        assert turn.stop_reason == "eos" and isinstance(json.loads(renderer.decode(turn.sampled_ids)), list)
        bench.assert_sampled_by(turn, adapter, params)


def test_a_greedy_request_gets_whole_distributions_whatever_it_is_batched_with(bench):
    greedy = replace(GREEDY, max_tokens=10, top_k=1, top_p=0.1, min_p=0.9, top_logprobs=20)
    other = Request(PROMPT, SamplingParams(max_tokens=30, temperature=0.5, top_k=2), BASE_SLOT, 0)
    for requests in ([], [other]):
        turn = bench.sample(*requests, Request(PROMPT, greedy, BASE_SLOT, 0))[-1]
        assert (turn.reported, turn.sampled_ids) == ("exact", bench.built_in(greedy).sampled_ids)
        bench.assert_sampled_by(turn, BASE, greedy)


def test_a_judge_can_use_the_base(bench):
    async def sampler():
        return bench.runtime.sampler

    bench.put("policy", bench.adapter(0))
    renderer, question = bench.runtime.spec.renderer, ({"role": "user", "content": "Is it so?"},)
    reply = bench.runner.run(
        SamplerChat("base", renderer, 2048, sampler).reply(ChatRequest(question, 1, top_logprobs=5))
    )
    chances = bench.reference.float()(torch.tensor([renderer.encode(question)])).logits[0, -1].softmax(-1)
    assert sum(reply.first_tokens.values()) == pytest.approx(chances.topk(5).values.sum().item(), abs=1e-3)


def test_a_seed_gives_one_answer_and_the_model_s_own_defaults_do_not_apply(bench):
    turns = bench.sample(
        *(Request(PROMPT, SamplingParams(3), BASE_SLOT, seed) for seed in [2**63 - 1, *range(15), 2**63 - 1])
    )
    assert turns[0].sampled_ids == turns[-1].sampled_ids
    assert len({turn.sampled_ids[0] for turn in turns}) > 2


def test_answers_end_where_the_built_in_engine_s_do(bench):
    decode, free = bench.runtime.spec.renderer.decode, bench.built_in(GREEDY).sampled_ids
    end = next(
        n
        for n in range(5, 24)
        if (pair := decode(free[n - 2 : n])).isascii() and len(pair) > 1 and pair not in decode(free[: n - 1])
    )
    stop = decode(free[end - 2 : end])
    cases = [
        ({"stop_ids": frozenset({free[6], 1})}, "eos"),
        ({"stop_ids": frozenset({free[0], free[1]}), "min_tokens": 4}, None),
        ({"stop_strings": (stop,)}, "stop_string"),
        ({"stop_strings": ("one", "two", "three", "four", stop)}, "stop_string"),
        ({"stop_strings": (stop,), "min_tokens": end}, "stop_string"),
        ({"stop_strings": (stop,), "min_tokens": end + 1}, None),
        ({"stop_strings": (stop,), "max_tokens": end}, "stop_string"),
        ({"repetition_penalty": 1.5}, "length"),
    ]
    for settings, reason in cases:
        expected = bench.built_in(params := replace(GREEDY, **settings))
        (turn,) = bench.sample(Request(PROMPT, params, BASE_SLOT, 0))
        assert (turn.sampled_ids, turn.stop_reason) == (expected.sampled_ids, reason or expected.stop_reason), settings


def test_only_the_request_s_stop_ids_end_an_answer(bench):
    params = SamplingParams(max_tokens=100, temperature=2.0)
    turns = bench.sample(*(Request(PROMPT, params, BASE_SLOT, seed) for seed in range(12)))
    assert any(1 in turn.sampled_ids[:-1] for turn in turns)
    assert {(len(turn.sampled_ids), turn.stop_reason) for turn in turns} == {(100, "length")}


def test_no_prefix_cache_outlives_its_adapter(bench):
    """The version stays the same, as it does when the gate examines one model after another."""
    prompt, params = PROMPT * 20, replace(GREEDY, max_tokens=3)  # longer than vLLM's blocks
    for adapter in (bench.adapter(1), bench.adapter(2), BASE, bench.adapter(1)):
        bench.put("examined-0", adapter)
        for _ in range(2):
            bench.assert_sampled_by(*bench.sample(Request(prompt, params, "examined-0", 0)), adapter)


def test_a_turn_ends_on_the_adapter_that_began_it_and_its_files_go_after_that(bench):
    sampler, first, second = bench.runtime.sampler, bench.adapter(1), bench.adapter(2)

    async def play():
        await sampler.update("policy", first, 101)
        long = asyncio.create_task(sampler.sample(Request(PROMPT, replace(GREEDY, max_tokens=200), "policy", 0)))
        await asyncio.sleep(0)
        await sampler.update("policy", trained := bench.adapter(2), 102)
        assert not long.done() and any(bench.scratch.glob("*-v101"))
        for lora in trained.values():
            lora.up.zero_()
        turns = await sampler.sample(Request(PROMPT, replace(GREEDY, max_tokens=3), "policy", 0)), await long
        async with asyncio.timeout(60):
            while any(bench.scratch.glob("*-v101")):
                await asyncio.sleep(0.01)
        return turns

    new, old = bench.runner.run(play())
    assert (old.policy_version, new.policy_version) == (101, 102)
    bench.assert_sampled_by(old, first)
    bench.assert_sampled_by(new, second)


def test_more_adapters_than_the_engine_has_room_for_answer_at_once(bench):
    adapters = {f"slot-{seed}": bench.adapter(seed) for seed in range(4)}
    adapters["slot-3"] = {
        path: Lora(lora.down[: 1 + n % 4].clone(), lora.up[:, : 1 + n % 4].clone(), n + 0.5)
        for n, (path, lora) in enumerate(adapters["slot-3"].items())
    }
    for slot, adapter in adapters.items():
        bench.put(slot, adapter)
    turns = bench.sample(*(Request(PROMPT, replace(GREEDY, max_tokens=5), slot, 0) for slot in adapters))
    for turn, adapter in zip(turns, adapters.values(), strict=True):
        bench.assert_sampled_by(turn, adapter)


def test_the_base_answers_as_itself_in_a_batch_with_adapters(bench):
    for slot in ("slot-0", "slot-1"):
        bench.put(slot, bench.adapter(0))
    turns = bench.sample(*(Request(PROMPT, GREEDY, slot, 0) for slot in ("slot-0", "slot-1", BASE_SLOT)))
    bench.assert_sampled_by(turns[-1], BASE)


def test_the_engine_outlives_requests_that_are_cancelled_as_their_adapter_goes(bench):
    sampler = bench.runtime.sampler

    async def play():
        for version in range(4):
            await sampler.update("policy", bench.adapter(version), version)
            short, *long = (
                asyncio.create_task(sampler.sample(Request(PROMPT, SamplingParams(length), "policy", 0)))
                for length in (1, *[2000] * 20)
            )
            await (short if version % 2 else asyncio.sleep(0))
            await cancel([short, *long])
        await sampler.update("policy", bench.adapter(0))

    bench.runner.run(play())
    bench.assert_sampled_by(*bench.sample(Request(PROMPT, GREEDY, "policy", 0)), bench.adapter(0))


def test_the_start_up_checks_pass(bench):
    runtime = bench.runtime
    asyncio.run(check_engine(bench.config, runtime.spec, bench.scratch, [], RANK))
    bench.runner.run(probe_sampler(runtime.sampler, runtime.policy, runtime.model_thread, bench.adapter(0), PROMPT))
    if bench.name in ("raw", "processed"):
        with pytest.raises(InputError, match=r"(?s)cannot load the adapter.*--max-lora-rank 16 "):
            asyncio.run(check_engine(bench.config, runtime.spec, bench.scratch, [], 9))
