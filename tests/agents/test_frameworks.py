"""Real frameworks on a tiny real model, which makes its calls because `tool_choice` holds it to their grammar."""

import asyncio

import agents
import openai
import pytest

import pawl
from tests.agents import frameworks
from tests.projects import GATE_OFF, lines
from tests.serving import served, through

ROOM = ("sampling.max_completion_length=120", "train.prompts_per_step=2", "data={train: rows.jsonl, eval_size: 4}")


def trained(project, agent, *overrides):
    use = f"env={{use: 'tests.agents.frameworks:{agent}', range: [0, 1]}}"
    return pawl.train(project, use, "rewards=[]", *ROOM, *overrides)


@pytest.fixture(autouse=True)
def in_the_project(project, monkeypatch):
    monkeypatch.chdir(project.parent)


@pytest.mark.parametrize("agent", ["with_agents_sdk", "with_pydantic_ai"])
def test_an_unchanged_agent_trains_and_then_runs_against_pawl_serve(project, agent):
    run = trained(project, agent, "train.max_steps=3", *GATE_OFF)
    assert all(line["grad_norm"] and not line["unscored"] and line["logprob_gap"] < 1e-3 for line in run.history)
    results = [
        m["content"] for line in lines(run.run_dir / "rollouts.jsonl") for m in line["messages"] if m["role"] == "tool"
    ]
    assert len(set(results)) > 1 and all(result.startswith("3 tins of") for result in results)

    async def ask(url):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
            asking = (getattr(frameworks, agent)(client, {"text": f"{n} cats"}) for n in range(12))
            return await asyncio.gather(*asking, return_exceptions=True)

    with served(run.run_dir) as url:
        outcomes = asyncio.run(ask(url))
    assert {0.0, 1.0} & set(outcomes)
    assert all(type(outcome).__name__ in ("float", "UsageLimitExceeded") for outcome in outcomes)


def test_the_agents_sdk_reads_a_stream_of_calls_and_text(base):
    async def ask(url):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
            result = agents.Runner.run_streamed(frameworks.agents_sdk(client), "Any paint?")
            return [event.name async for event in result.stream_events() if hasattr(event, "name")], result

    with served(base) as url:
        names, result = asyncio.run(ask(url))
    assert names == ["tool_called", "tool_output", "message_output_created"]
    assert isinstance(result.final_output, frameworks.Verdict)


def test_an_agent_learns_on_a_server_ahead_of_training_and_is_audited_gated_and_reported(project, base, tmp_path):
    with served(base, tmp_path) as url:
        settings = ("train.max_staleness=1", "train.audit=true", "train.max_steps=8", "data.eval_size=20")
        run = trained(project, "with_agents_sdk", *through(url), *settings, "gate.temperature=1")
    assert max(line["max_staleness"] for line in run.history) == 1
    assert run.verdict.promoted and run.verdict.metrics["reward"].after > 0.8
    assert "tins of red" in (run.run_dir / "report.html").read_text()
    assert (
        pawl.eval(run.run_dir / "config.yaml", "sampling.engine=builtin", model=run.run_dir).metrics["reward"].mean
        > 0.8
    )
