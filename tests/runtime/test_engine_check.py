import asyncio
import json
import shlex

import httpx
import pytest

from pawl.config.load import load_config
from pawl.errors import InputError
from pawl.runtime.spec import ModelSpec
from pawl.runtime.vllm import check_engine, serve_command, vllm_command
from pawl.types import Row
from tests.rewards.llm.servers import HANG_UP, Response, refusal
from tests.serving import proxied, served, through

ROWS = [Row({}, "rows.jsonl:1", ({"role": "user", "content": "x" * 100},), True)]


@pytest.fixture(scope="module")
def url(base, tmp_path_factory):
    with served(base, tmp_path_factory.getbasetemp()) as url:
        yield url


@pytest.fixture
def check(project):
    def checked(*overrides, rank=4, training=True):
        config = load_config(project, overrides)
        spec = ModelSpec.of(config.model, config.sampling, config.env.max_total_tokens)
        try:
            asyncio.run(check_engine(config, spec, project.parent / "runs" / ".adapters", ROWS, rank, training))
        finally:
            assert not (project.parent / "runs").exists()

    return checked


def offering(base, **changes):
    card = {"id": str(base), "root": str(base), "max_model_len": 2048} | changes
    return lambda request: Response({"data": [card]}) if request.path == "/v1/models" else None


def on_load(response):
    return lambda request: response if request.path == "/v1/load_lora_adapter" else None


def test_a_suitable_server_passes_and_is_left_as_it_was(check, url):
    before = httpx.get(f"{url}/v1/models").json()
    check(*through(url, f"{url}/v1"))
    assert httpx.get(f"{url}/v1/models").json() == before


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda _: HANG_UP, "does not answer: the connection failed"),
        (lambda _: Response({"error": "Unauthorized"}, 401), "sampling.api_key_env"),
        (offering("Qwen/Qwen3-4B"), "it serves Qwen/Qwen3-4B, not /"),
        (on_load(Response({"detail": "Not Found"}, 404)), "does not load adapters"),
        (on_load(refusal(404, "No adapter found")), "must be able to read adapters in /"),
        (on_load(refusal(500, "LoRA rank 24 is greater than max_lora_rank 16.")), "LoRA rank 24 is greater"),
    ],
)
def test_an_unsuitable_server_is_refused_with_the_line_that_starts_a_suitable_one(check, url, spoil, cause):
    with proxied(url, spoil) as proxy, pytest.raises(InputError) as raised:
        check(*through(url, proxy.url), rank=24)
    assert cause in str(raised.value)
    assert f"--port {proxy.server_port} --enable-lora --max-lora-rank 32 " in str(raised.value)


def test_the_context_must_hold_the_longest_episode_that_can_happen(check, url, base):
    with proxied(url, offering(base, max_model_len=200)) as proxy:
        check(*through(proxy.url))
        with pytest.raises(InputError, match="holds 200 tokens, and an episode can have 218"):
            check(*through(proxy.url), "sampling.max_completion_length=99")
        dialogue = (*through(proxy.url), "env={use: dialogue, max_turns: 2, counterpart: {system: Hi}}")
        with pytest.raises(InputError, match=r"can have 2,048.*env\.max_total_tokens: 200"):
            check(*dialogue)
        check(*dialogue, "env.max_total_tokens=200")


@pytest.mark.parametrize("setting", ["sampling.repetition_penalty=1.1", "sampling.min_completion_length=2"])
def test_processed_log_probabilities_that_cannot_be_corrected_are_refused_for_training(check, url, setting):
    logprobs = {"token_logprobs": [0.0], "top_logprobs": [{"token_id:5": 0.0, "token_id:6": -9999.0}]}
    processed = Response(json.dumps({"choices": [{"token_ids": [5], "logprobs": logprobs}]}))
    with proxied(url, lambda request: processed if request.path == "/v1/completions" else None) as proxy:
        check(*(filtered := (*through(proxy.url), "sampling.top_p=0.9")))
        check(*filtered, setting, training=False)
        with pytest.raises(InputError, match=r"(?s)cannot be trained on.*--logprobs-mode raw_logprobs"):
            check(*filtered, setting)


def test_what_vllm_cannot_do_is_refused_before_it_is_asked(check, monkeypatch):
    monkeypatch.setattr("pawl.runtime.vllm.find_spec", lambda _: None)
    check("sampling.temperature=3", rank=600)
    for overrides, rank, cause in [
        (["sampling.temperature=3"], 4, "temperatures from"),
        ([], 600, "no rank above 512"),
        ([], 4, "pip install vllm"),
    ]:
        with pytest.raises(InputError, match=cause):
            check("sampling.engine=vllm-colocate", *overrides, rank=rank)


def test_the_lines_follow_the_config_and_name_the_key_without_showing_it(project, base, monkeypatch):
    monkeypatch.setenv("SAMPLER_KEY", "secret")
    config = load_config(
        project, ["train.max_staleness=4", "sampling.temperature=0.7", "sampling.api_key_env=SAMPLER_KEY"]
    )
    assert vllm_command(config, ModelSpec.of(config.model, config.sampling), 16, "http://127.0.0.1:8001") == (
        f'VLLM_API_KEY="$SAMPLER_KEY" VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve {base} --host 127.0.0.1 '
        "--port 8001 --enable-lora --max-lora-rank 16 --max-loras 6 --logprobs-mode processed_logprobs "
        "--generation-config vllm --structured-outputs-config.backend guidance --dtype float32 --max-model-len auto"
    )
    scratch = project.parent / "my runs; too"
    assert shlex.split(serve_command(config, scratch, "http://127.0.0.1:8001")) == [
        *("PAWL_API_KEY=$SAMPLER_KEY", "pawl", "serve", str(base), "--adapters", str(scratch)),
        *("--host", "127.0.0.1", "--port", "8001", "--dtype", "float32"),
    ]
