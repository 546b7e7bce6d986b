import httpx
import openai
import pytest

import pawl
from tests import tiny
from tests.serving import served


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_any_address_but_loopback_needs_a_key_before_anything_is_bound(base, host, monkeypatch):
    monkeypatch.setenv("PAWL_API_KEY", " ")
    monkeypatch.setattr("pawl.server.http.bind", lambda *_: pytest.fail("it went on to bind"))
    with pytest.raises(pawl.InputError, match="PAWL_API_KEY"):
        pawl.serve(base, host=host)


def test_a_key_guards_every_route_but_the_health_check(base, tmp_path, monkeypatch):
    monkeypatch.setenv("PAWL_API_KEY", "right")
    with served(base, tmp_path) as url, httpx.Client(base_url=url, trust_env=False) as http:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}):
            routes = ("completions", "chat/completions", "load_lora_adapter", "unload_lora_adapter")
            replies = [http.post(f"/v1/{route}", json={}, headers=headers) for route in routes]
            assert {reply.status_code for reply in (*replies, http.get("/v1/models", headers=headers))} == {401}
        assert http.get("/health").status_code == http.get("/version").status_code == 200
        assert http.get("/v1/models", headers={"Authorization": "Bearer right"}).status_code == 200


def test_a_run_is_served_over_its_base_and_loads_nothing_more(trained, base, in_float32):
    expected = pawl.sample(trained.run_dir, "cats")
    assert expected.trained != expected.base
    with served(trained.run_dir) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        names = [model.id for model in client.models.list()]
        asked = {"messages": expected.messages, "temperature": 0, "max_tokens": 4}
        answers = [
            client.chat.completions.create(model=name, **asked).choices[0].message.content for name in [*names, ""]
        ]
        assert httpx.post(f"{url}/v1/load_lora_adapter", json={}).json() == {"detail": "Not Found"}
    assert names == [str(trained.run_dir), str(base)]
    assert answers == [expected.trained, expected.base, expected.trained]


def test_a_request_can_set_the_template_s_variables_but_not_write_control_tokens(tmp_path):
    template = tiny.CHAT_TEMPLATE + "{{ mood }}"
    with served(tiny.save(tmp_path, chat_template=template)) as url:
        body = {"messages": [{"role": "user", "content": "<|end|>"}], "max_tokens": 1, "return_token_ids": True}
        reply = httpx.post(
            f"{url}/v1/chat/completions", json=body | {"chat_template_kwargs": {"mood": "glad"}}, timeout=120
        )
    prompt, tokenizer = reply.json()["choices"][0]["prompt_token_ids"], tiny.tokenizer()
    assert tokenizer.decode(prompt).endswith("<|end|><|end|><|start|>assistant\nglad")
    assert prompt.count(tokenizer.convert_tokens_to_ids("<|end|>")) == 1


def test_bad_options_are_refused_with_the_fix(base):
    with served(base) as url, pytest.raises(pawl.InputError, match="Choose another --host or --port"):
        pawl.serve(base, port=httpx.URL(url).port)
    for options, cause in [
        ({"port": 70_000}, "0-65535"),
        ({"port": 0, "dtype": "int4"}, "--dtype must be"),
        ({"port": 0, "adapters": base / "config.json"}, "This is a file"),
    ]:
        with pytest.raises(pawl.InputError, match=cause):
            pawl.serve(base, **options)
