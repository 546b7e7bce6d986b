import asyncio
import threading

import httpx
import pytest

import pawl
from pawl.runs.checkpoint import checkpoint_folders
from tests import tiny
from tests.projects import GATE_OFF, lines, write_project
from tests.rewards.llm.servers import STALL, Response
from tests.serving import proxied, served, through

SHORT = (*GATE_OFF, "train.max_steps=2", "train.prompts_per_step=1", "train.audit=false")


@pytest.fixture(scope="module")
def url(base, tmp_path_factory):
    with served(base, tmp_path_factory.getbasetemp()) as url:
        yield url


def test_a_run_through_a_server_learns_and_is_promoted(url, project):
    result = pawl.train(project, *through(url), "run.merge=false")
    assert result.verdict.promoted
    assert max(line["logprob_gap"] for line in lines(result.run_dir / "metrics.jsonl")) < 1e-4
    assert [line["policy_version"] for line in lines(result.run_dir / "rollouts.jsonl")][::32] == list(range(8))
    assert not (result.run_dir.parent / ".adapters").exists()


def test_qwen3_5_as_it_is_published_trains_through_a_server(tmp_path):
    tiny.with_vision("qwen3_5").save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    with served(base, tmp_path) as url:
        result = pawl.train(write_project(tmp_path, base), *through(url), *SHORT)
    metrics = lines(result.run_dir / "metrics.jsonl")
    assert metrics[0]["grad_norm"] > 0 and metrics[1]["logprob_gap"] < 1e-3


def test_a_server_that_ignores_the_adapter_stops_the_run_at_start_up(url, base, project):
    def ignore_adapters(request):
        if request.path == "/v1/completions":
            request.body["model"] = str(base)

    with proxied(url, ignore_adapters) as deaf, pytest.raises(pawl.RunError, match="does not apply adapters"):
        pawl.train(project, *through(deaf.url), *SHORT)
    assert not any(lines(path) for path in project.parent.glob("runs/*/metrics.jsonl"))


def test_on_a_cpu_the_base_is_safe_from_a_server_that_lends_it_an_adapter(url, base, project, trained):
    """As vLLM 0.32 does there in a mixed batch."""
    lent = {"lora_name": "lent", "lora_path": str(trained.adapter)}
    httpx.post(f"{url}/v1/load_lora_adapter", json=lent, trust_env=False).raise_for_status()

    def lend(request):
        if request.path == "/v1/completions" and request.body["model"] == str(base):
            request.body["model"] = "lent"

    with proxied(url, lend) as lender:
        assert pawl.eval(project, *through(lender.url), "model.device=cpu").metrics == pawl.eval(project).metrics
    assert {request.body["watermarking"] for request in lender.requests if "prompt" in (request.body or ())} == {False}


def test_a_stalled_server_ends_the_run_with_a_checkpoint_that_resumes(url, project, monkeypatch):
    stalled, timeout = threading.Event(), asyncio.timeout

    def stall_after_a_step(request):
        """Only then does the time-out become short, so that a slow machine cannot fail the first step."""
        if stalled.is_set():
            return STALL
        if request.path == "/v1/load_lora_adapter" and request.body["lora_name"].endswith("-v1"):
            monkeypatch.setattr(asyncio, "timeout", lambda seconds: timeout(seconds and 0.1))
            stalled.set()
            return Response("Success")
        return None

    monkeypatch.setattr("pawl.sampling.vllm.client.FIRST_PAUSE", 0.01)
    with proxied(url, stall_after_a_step) as proxy, pytest.raises(pawl.RunError, match="no reply within") as raised:
        pawl.train(project, *through(proxy.url), *SHORT, "sampling.retries=2")
    monkeypatch.undo()
    assert raised.value.exit_code == 1
    assert len(checkpoint_folders(project.parent / "runs" / "config" / "checkpoints")) == 1
    result = pawl.train(project, *through(url), *SHORT, resume=True)
    assert [line["step"] for line in lines(result.run_dir / "metrics.jsonl")] == [1, 2]


def test_a_4_bit_trainer_works_with_a_server_that_is_not_quantised(url, project):
    result = pawl.train(project, *through(url), *SHORT, "model.quantize=4bit")
    assert all(line["grad_norm"] and line["logprob_gap"] > 1e-3 for line in lines(result.run_dir / "metrics.jsonl"))


def test_a_quantised_base_is_examined_as_it_is_held_and_not_as_the_server_holds_it(url, project):
    held, served_whole = (pawl.eval(project, *more).metrics for more in (["model.quantize=4bit"], through(url)))
    assert pawl.eval(project, *through(url), "model.quantize=4bit").metrics == held != served_whole
