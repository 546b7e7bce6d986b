import asyncio
import json
import shutil

import httpx
import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from pawl.config.schema import ModelConfig
from pawl.model.lora import WEIGHTS_FILE, save_adapter
from pawl.sampling.engine import Engine
from pawl.server.protocol import ChatBody, CompletionBody
from tests import tiny
from tests.serving import served

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the adapters `one`, `two` and `broken`."""
    folder, model = tmp_path_factory.mktemp("adapters"), tiny.model()
    for name, size in (("one", 0.1), ("two", 0.2), ("broken", torch.nan)):
        (folder / name).mkdir()
        save_adapter(tiny.adapter(model, size), folder / name, model, ModelConfig(name="tiny"))
    return folder


@pytest.fixture(scope="module")
def url(base, folder):
    with served(base, folder) as url:
        yield url


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
        yield http


@pytest.fixture(scope="module")
def client(url, http):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def batches(monkeypatch):
    """The sequences that were running after each step of the engine."""
    seen, step = [], Engine.step

    def noted(engine, *news):
        ended = step(engine, *news)
        seen.append(list(engine.scheduler.running if engine.scheduler else ()))
        return ended

    monkeypatch.setattr(Engine, "step", noted)
    return seen


def test_the_openai_client_gets_the_model_s_own_answer_and_probabilities(client, base):
    name = client.models.list().data[0].id
    reply = client.chat.completions.create(
        model=name, messages=HELLO, temperature=0, max_completion_tokens=6, logprobs=True, top_logprobs=3
    )
    tokenizer, model = tiny.tokenizer(), AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    said = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :].tolist()
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (tokenizer.decode(said), "length")
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.completion_tokens) == (str(base), len(prompt), 6)
    expected = tiny.own_logprobs(model, [tiny.turn(prompt, said)]).tolist()
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(expected, abs=1e-4)
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].logprob == e.logprob for e in choice.logprobs.content)


def test_a_stream_adds_up_to_the_whole_answer_and_holds_back_a_stop_string(client):
    asked = {"model": "", "messages": HELLO, "seed": 3, "n": 2, "max_tokens": 30, "logprobs": True}
    text = client.chat.completions.create(**asked).choices[0].message.content
    stop = next(text[n : n + 2] for n in range(5, 25) if text[n : n + 2].isascii())
    whole = client.chat.completions.create(**asked, stop=stop)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text.partition(stop)[0], "stop")
    *chunks, last = client.chat.completions.create(
        **asked, stop=stop, stream=True, stream_options={"include_usage": True}
    )
    assert last.usage == whole.usage
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert len(parts) == len(choice.logprobs.content) and parts[0].delta.role == "assistant"
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_come_prompt_by_prompt_and_sample_i_takes_seed_plus_i(client):
    several = client.completions.create(model="", prompt=["Once", "Twice"], n=2, seed=5, max_tokens=5)
    assert [choice.index for choice in several.choices] == [0, 1, 2, 3]
    alone = client.completions.create(model="", prompt=tiny.tokenizer().encode("Twice"), seed=6, max_tokens=5)
    assert alone.choices[0].text == several.choices[3].text != several.choices[2].text


def test_requests_for_different_adapters_join_a_running_batch_and_leave_when_their_clients_do(url, http, batches):
    for name in ("one", "two"):
        assert http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": name}).is_success

    async def until(count):
        async with asyncio.timeout(120):
            while not batches or len(batches[-1]) != count:
                await asyncio.sleep(0.005)

    async def main():
        async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as others:
            waiting = []
            for count, asked in enumerate([{}, {"model": "one"}, {"model": "two", "stream": True}], start=1):
                waiting.append(asyncio.create_task(others.post("/v1/completions", json=ENDLESS | asked)))
                await until(count)
            running = batches[-1]
            for name in ("one", "two"):
                assert (await others.post("/v1/unload_lora_adapter", json={"lora_name": name})).is_success
            for task in waiting:
                task.cancel()
            async with asyncio.timeout(120):
                while not all(sequence.abandoned for sequence in running):
                    await asyncio.sleep(0.005)
            return running

    running = asyncio.run(main())
    assert len({sequence.snapshot for sequence in running}) == 3
    assert not any(sequence.stop_reason for sequence in running)


def test_adapters_load_and_unload_with_vllm_s_replies(http, folder):
    def post(route, **body):
        reply = http.post(f"/v1/{route}", json=body)
        return reply.status_code, reply.text

    load = {"lora_name": "mine", "lora_path": str(folder / "one")}
    assert post("load_lora_adapter", **load) == (200, "Success: LoRA adapter 'mine' added successfully.")
    base, mine = http.get("/v1/models").json()["data"]
    assert (mine["id"], mine["root"], mine["parent"]) == ("mine", load["lora_path"], base["id"])
    assert (
        post("load_lora_adapter", **load)[0] == post("load_lora_adapter", **load | {"lora_name": base["id"]})[0] == 400
    )
    assert post("load_lora_adapter", **load, load_inplace=True)[0] == 200
    assert post("load_lora_adapter", lora_name="other", lora_path="absent")[0] == 404
    assert "not finite" in post("load_lora_adapter", lora_name="other", lora_path="broken")[1]
    assert post("unload_lora_adapter", lora_name="mine") == (200, "Success: LoRA adapter 'mine' removed successfully.")
    assert post("unload_lora_adapter", lora_name="mine")[0] == post("completions", model="mine", prompt="a")[0] == 404


def test_adapters_load_only_from_the_named_folder(http, folder, tmp_path):
    outside = shutil.copytree(folder / "one", tmp_path / "outside")
    (folder / "linked").symlink_to(outside)
    (shutil.copytree(outside, folder / "half") / WEIGHTS_FILE).unlink()
    (folder / "half" / WEIGHTS_FILE).symlink_to(outside / WEIGHTS_FILE)
    for path in (outside, tmp_path / "absent", f"../{tmp_path.name}/outside", "linked", "half"):
        assert http.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": str(path)}).status_code == 403


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("completions", {"prompt": [tiny.VOCABULARY]}, 400, "Token ids"),
        ("completions", {"prompt": [5], "stop_token_ids": [-1]}, 400, "Token ids"),
        ("completions", {"prompt": []}, 400, "empty"),
        ("completions", {"prompt": [5] * 2048}, 400, "context length"),
        ("completions", {"prompt": "a" * 100_000}, 400, "too long"),
        ("completions", {"prompt": "a" * 5_000_000}, 413, "too large"),
        ("completions", {"prompt": ["a", "b"], "n": 65}, 400, "128 answers"),
        ("completions", {"prompt": "a", "logprobs": 21}, 400, "logprobs"),
        ("completions", {"prompt": "a", "presence_penalty": 1}, 400, "not support presence_penalty"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
        ("completions", {"prompt": "a", "response_format": {"type": "json_object"}}, 400, "not support"),
        ("completions", {"prompt": "a", "structured_outputs": {"grammar": "start: absent"}}, 400, "cannot be held"),
        ("chat/completions", {"messages": HELLO, "tool_choice": "required"}, 400, "not among the tools"),
        ("chat/completions", {"messages": HELLO, "tools": [{"function": {}}]}, 400, "tools.0.function.name"),
        (
            "chat/completions",
            {"messages": HELLO, "response_format": {"type": "json_schema"}},
            400,
            "json_schema.schema",
        ),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, 400, "web_search"),
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, 404, "No response"),
        ("chat/completions", {"messages": HELLO, "chat_template_kwargs": {"chat_template": "a"}}, 400, "cannot set"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(http, route, body, status, cause):
    error = http.post(f"/v1/{route}", json=body).json()["error"]
    assert error["code"] in (status, "context_length_exceeded") and cause in error["message"]


def test_a_full_queue_refuses_more(http, monkeypatch):
    monkeypatch.setattr("pawl.server.generate.MAX_WAITING", 2)
    statuses = [
        http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1, "n": n}).status_code for n in (2, 3, 2)
    ]
    assert statuses == [200, 429, 200]


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from([1e-300, "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
_FIELDS = sorted(
    (ChatBody.model_fields.keys() | CompletionBody.model_fields.keys()) - {"max_tokens", "max_completion_tokens"}
)


@given(route=st.sampled_from(["completions", "chat/completions"]), field=st.sampled_from(_FIELDS), value=_VALUES)
def test_no_value_of_any_field_fails_the_engine(http, route, field, value):
    body = json.dumps({"prompt": "a", "messages": HELLO, "max_tokens": 1, field: value})
    reply = http.post(f"/v1/{route}", content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code in (200, 400, 404) and "engine failed" not in reply.text


def test_a_web_page_cannot_use_a_server_that_has_no_key(http):
    assert (
        http.post("/v1/completions", content='{"prompt": "a"}', headers={"Content-Type": "text/plain"}).status_code
        == 415
    )
    assert http.get("/v1/models", headers={"Host": "pages.example"}).status_code == 403
