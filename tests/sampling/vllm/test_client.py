import asyncio
from contextlib import ExitStack, asynccontextmanager

import httpx
import pytest
import torch

from pawl.config.schema import ModelConfig, SamplingConfig
from pawl.errors import RunError
from pawl.runtime.model import open_runtime
from pawl.runtime.spec import ModelSpec
from pawl.threads import all_of, cancel
from pawl.training.mismatch import probe_sampler
from pawl.types import Request, SamplingParams
from tests import tiny
from tests.rewards.llm.servers import HANG_UP, STALL, Response, refusal
from tests.serving import proxied, served

PROMPT = (20, 21, 22)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("pawl.sampling.vllm.client.FIRST_PAUSE", 0.01)
    monkeypatch.setattr("pawl.sampling.vllm.client.LONGEST_PAUSE", 0.05)


@pytest.fixture(scope="module")
def upstream(base, tmp_path_factory):
    with served(base, tmp_path_factory.getbasetemp()) as url:
        yield url


@pytest.fixture
def staged(base, tmp_path):
    """With an adapter in the slot `policy`."""

    @asynccontextmanager
    async def runtime_on(*urls, **settings):
        sampling = SamplingConfig(engine="vllm-server", urls=list(urls), **settings)
        spec = ModelSpec.of(ModelConfig(name=str(base), device="cpu", dtype="float32"), sampling)
        async with open_runtime(spec, tmp_path / "adapters") as runtime:
            await runtime.sampler.update("policy", tiny.adapter(runtime.policy.model))
            yield runtime

    return runtime_on


async def answer(runtime, groups):
    """One request for each entry, which its seed also names. They must all come from the adapter."""
    requests = (Request(PROMPT, SamplingParams(2), "policy", 100 + (group or 0), group) for group in groups)
    turns = await all_of(map(runtime.sampler.sample, requests))
    with runtime.policy.using(tiny.adapter(runtime.policy.model)):
        expected = runtime.policy.logprobs(turns, 1.0)
    torch.testing.assert_close(torch.tensor([p for turn in turns for p in turn.logprobs]), expected, atol=1e-3, rtol=0)


def is_sampling(request):
    return (request.body or {}).get("seed", 0) >= 100


def groups_at(proxy):
    return sorted(request.body["seed"] - 100 for request in proxy.requests if is_sampling(request))


def adapters_at(url):
    return [model["id"] for model in httpx.get(f"{url}/v1/models").json()["data"] if model["parent"]]


def test_a_group_stays_on_one_server_and_other_requests_are_shared_out(staged, upstream):
    async def main(first, second):
        async with staged(first.url, second.url) as runtime:
            await answer(runtime, [1, 2, 3, 4] * 2)
            await answer(runtime, [None] * 4)

    with proxied(upstream) as first, proxied(upstream) as second:
        asyncio.run(main(first, second))
    assert (groups_at(first), groups_at(second)) == ([0, 0, 2, 2, 4, 4], [0, 0, 1, 1, 3, 3])
    assert sum(request.path == "/v1/load_lora_adapter" for request in first.requests) == 1
    assert adapters_at(upstream) == []


def test_every_sampling_field_is_sent_even_if_it_is_off(staged, upstream):
    async def main(url):
        async with staged(url) as runtime:
            await answer(runtime, [0])

    with proxied(upstream) as proxy:
        asyncio.run(main(proxy.url))
    off = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    off |= {"presence_penalty": 0, "frequency_penalty": 0}
    assert off.items() <= next(filter(is_sampling, proxy.requests)).body.items()


@pytest.mark.parametrize(
    "fault",
    [
        HANG_UP,
        refusal(500, "EngineCore encountered an issue"),
        Response("<html>Bad gateway</html>"),
        Response('{"choices": [{"token_ids": [5], "logprobs": {"token_logprobs": [NaN], "top_logprobs": [{}]}}]}'),
        Response({"choices": [{"token_ids": [], "logprobs": {"token_logprobs": [], "top_logprobs": []}}]}),
    ],
)
def test_a_server_that_dies_hands_its_work_to_the_others_until_it_is_back(staged, upstream, fault):
    faults = []

    def spoil(request):
        return faults[0] if faults else None

    async def main(first, second, third):
        async with staged(first.url, second.url, third.url, retries=0) as runtime:
            await answer(runtime, [0, 1, 2])
            faults.append(fault)
            await answer(runtime, [3, 3, 6, 6])
            assert (groups_at(second), groups_at(third)) == ([1, 6, 6], [2, 3, 3])
            faults.clear()
            async with asyncio.timeout(60):
                while 9 not in groups_at(first):
                    await answer(runtime, [9])

    with proxied(upstream, spoil) as first, proxied(upstream) as second, proxied(upstream) as third:
        asyncio.run(main(first, second, third))


def test_a_server_that_restarts_gets_the_adapter_again(staged, base, tmp_path):
    async def main(running):
        url = running.enter_context(served(base, tmp_path))
        async with staged(url) as runtime:
            await answer(runtime, [0])
            running.close()
            running.enter_context(served(base, tmp_path, port=httpx.URL(url).port))
            assert adapters_at(url) == []
            await answer(runtime, [0, 1, 2])

    with ExitStack() as running:
        asyncio.run(main(running))


def test_no_name_serves_two_adapters_even_in_one_slot_and_version(staged, upstream):
    """vLLM keys its prefix cache by the name, and keeps it when the adapter is unloaded."""

    async def main(url):
        async with staged(url) as runtime:
            await answer(runtime, [0])
            await runtime.sampler.update("policy", tiny.adapter(runtime.policy.model, seed=1))
            await runtime.sampler.sample(Request(PROMPT, SamplingParams(2), "policy", 100))

    with proxied(upstream) as proxy:
        asyncio.run(main(proxy.url))
    assert len({request.body["model"] for request in filter(is_sampling, proxy.requests)}) == 2


def test_a_request_that_stalls_times_out_and_is_sent_again(staged, upstream):
    stalls = [STALL]

    async def main(url):
        async with staged(url, timeout=0.5, retries=20) as runtime, asyncio.timeout(15):
            await answer(runtime, [0])

    with proxied(upstream, lambda request: stalls.pop() if stalls and is_sampling(request) else None) as proxy:
        asyncio.run(main(proxy.url))
    assert not stalls


def test_with_every_server_gone_the_error_names_each_and_its_fault(staged, upstream, tmp_path, caplog):
    gone = []

    async def main(*urls):
        async with staged(*urls, retries=2) as runtime:
            await answer(runtime, [0, 1])
            gone.append(True)
            await answer(runtime, [0, 1])

    with (
        proxied(upstream, lambda _: HANG_UP if gone else None) as first,
        proxied(upstream, lambda _: refusal(503, "The engine is dead") if gone else None) as second,
        pytest.raises(RunError) as raised,
    ):
        asyncio.run(main(first.url, second.url))
    assert f"{first.url.removesuffix('/v1')}: the connection failed" in str(raised.value)
    assert "HTTP 503: The engine is dead" in str(raised.value)
    assert any((tmp_path / "adapters").iterdir()) and "were left in" in caplog.text


def test_the_files_of_an_abandoned_request_stay_until_the_server_has_moved_on(staged, upstream, tmp_path):
    files_seen = []

    def spoil(request):
        files_seen.append((request.path, any((tmp_path / "adapters").glob("*/*.safetensors"))))
        return STALL if is_sampling(request) else None

    async def main(proxy):
        async with staged(proxy.url) as runtime:
            waiting = asyncio.create_task(answer(runtime, [0]))
            while not groups_at(proxy):
                await asyncio.sleep(0.01)
            await cancel([waiting])

    with proxied(upstream, spoil) as proxy:
        asyncio.run(main(proxy))
    assert files_seen[-2:] == [("/v1/unload_lora_adapter", True), ("/v1/completions", True)]
    assert not (tmp_path / "adapters").exists()


def test_the_probe_finds_the_one_server_that_samples_the_base(staged, upstream, base):
    def ignore_adapters(request):
        if request.path == "/v1/completions":
            request.body["model"] = str(base)

    async def main(*urls):
        async with staged(*urls) as runtime:
            await probe_sampler(
                runtime.sampler, runtime.policy, runtime.model_thread, tiny.adapter(runtime.policy.model), PROMPT
            )

    with proxied(upstream, ignore_adapters) as deaf, pytest.raises(RunError, match=r"Server 2 .* does not apply"):
        asyncio.run(main(upstream, deaf.url))


def test_one_failed_request_costs_those_in_the_queue_none_of_their_tries(staged, upstream):
    failed = set()

    def fail_some_once(request):
        if is_sampling(request) and (seed := request.body["seed"]) % 3 == 0 and seed not in failed:
            failed.add(seed)
            return HANG_UP
        return None

    async def main(url):
        async with staged(url, max_batch_size=1, retries=1) as runtime:
            await answer(runtime, range(9))

    with proxied(upstream, fail_some_once) as proxy:
        asyncio.run(main(proxy.url))
    assert len(failed) == 3


def test_a_queue_does_not_try_a_dead_server_request_by_request(staged, upstream):
    asked = []

    def die(request):
        if asked or is_sampling(request):
            asked.append(request.path)
            return HANG_UP
        return None

    async def main(*urls):
        async with staged(*urls, max_batch_size=1, retries=0) as runtime:
            await answer(runtime, range(0, 16, 2))

    with proxied(upstream, die) as proxy:
        asyncio.run(main(proxy.url, upstream))
    assert asked.count("/v1/completions") == 1
