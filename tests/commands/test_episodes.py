"""Jobs of several turns, from the config file to the verdict."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import pawl
from pawl.errors import RunError
from tests import tiny
from tests.playing import FORGETFUL
from tests.projects import GATE_OFF, lines
from tests.rewards.llm.servers import serving
from tests.serving import served, through

DOCS = Path(__file__).parents[2] / "docs"
CODE = '''
import os
import pawl

class Game:
    """Pays each turn for its share of printable ASCII, which the tiny model can learn to prefer."""

    def __init__(self, turns):
        self.left = turns

    async def reset(self, row):
        if row["text"].startswith(os.environ.get("BROKEN", "none")):
            raise OSError("no such level")
        return row["text"]

    async def step(self, message):
        self.left -= 1
        return "More.", sum("!" <= letter <= "v" for letter in message["content"][:4]) / 8, self.left == 0

@pawl.reward(range=(0, 1))
def heard_back(messages):
    return sum(map(ord, "".join(message["content"] for message in messages[2:]))) % 11 / 10

def interrupting(completions, trainer_state, **_):
    return ["no number"] if os.environ.get("FAIL_AT") == str(trainer_state.global_step) else [0.0] * len(completions)
'''
GAME = ("env={use: 'code.py:Game', options: {turns: 2}, range: [0, 1]}", "rewards=[]")
SMALL = ("train.max_steps=2", "train.prompts_per_step=2", "sampling.num_generations=3", "data.eval_size=4")
NO_THINKING = "env.counterpart.chat_template_kwargs={enable_thinking: false}"
ONE_STEP = (*SMALL, "train.max_steps=1")


@pytest.fixture
def config(project, monkeypatch):
    (project.parent / "code.py").write_text(CODE)
    monkeypatch.chdir(project.parent)
    return project


def test_a_class_s_rewards_by_the_turn_are_learnt_and_the_gate_promotes_the_result(config):
    result = pawl.train(config, *GAME, "sampling.num_generations=6", "train.max_steps=6", "run.merge=false")
    assert json.loads((result.run_dir / "gate.json").read_text())["verdict"] == "promoted"
    for episode in lines(result.run_dir / "rollouts.jsonl"):
        assert len(episode["turn_rewards"]) == 2
        assert episode["reward"] == pytest.approx(sum(episode["turn_rewards"]))

    few = (*GAME, "data.eval_size=10")
    verdict = pawl.gate(config, *few, candidate=result.run_dir).to_json()
    after = pawl.eval(config, *few, model=result.run_dir).metrics["reward"].mean
    assert verdict["metrics"]["reward"]["after"] == pytest.approx(after, abs=0.02)
    assert after > verdict["metrics"]["reward"]["before"] + 0.1


def test_rewards_for_the_turn_and_the_episode_add_up_and_a_failed_episode_is_logged(config, monkeypatch):
    monkeypatch.setenv("BROKEN", "1")
    settings = ("rewards=[{use: 'code.py:heard_back', weight: 2}]", "train.prompts_per_step=8", *GATE_OFF)
    run_dir = pawl.train(config, *GAME, *SMALL, *settings).run_dir
    episodes = lines(run_dir / "rollouts.jsonl")
    failed = [episode for episode in episodes if episode["row"]["text"].startswith("1")]
    assert len(episodes) == 2 * 8 * 3
    assert 0 < len(failed) == sum(step["unscored"] for step in lines(run_dir / "metrics.jsonl"))
    for episode in episodes:
        if episode in failed:
            assert (episode["stop_reason"], episode["reward"], episode["advantage"]) == ("env_error", None, None)
        else:
            paid = sum(episode["turn_rewards"]) + 2 * episode["rewards"]["heard_back"]
            assert episode["reward"] == pytest.approx(paid)


def test_a_resumed_run_plays_the_same_episodes_and_ends_on_the_same_adapter_up_to_rounding(config, monkeypatch):
    settings = (*GAME, *SMALL, *GATE_OFF, "rewards=[{use: 'code.py:interrupting'}]", "train.max_steps=3")
    whole = pawl.train(config, *settings, "run.name=whole").run_dir
    monkeypatch.setenv("FAIL_AT", "2")
    with pytest.raises(RunError):
        pawl.train(config, *settings)
    monkeypatch.delenv("FAIL_AT")
    resumed = pawl.train(config, *settings, resume=True).run_dir
    assert lines(resumed / "rollouts.jsonl") == lines(whole / "rollouts.jsonl")
    adapters = (load_file(run / "adapter" / "adapter_model.safetensors") for run in (resumed, whole))
    torch.testing.assert_close(*adapters, atol=1e-3, rtol=0)


def in_the_docs(page, language, having):
    blocks = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return next(block for block in blocks if having in block)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """It takes the plain path, under a template that deletes earlier reasoning."""
    return tiny.save(tmp_path_factory.mktemp("qwen"), "qwen3_5_text", FORGETFUL)


def test_the_policy_s_own_base_can_be_the_counterpart_and_open(config, qwen):
    env = "env={use: dialogue, max_turns: 2, opens: counterpart, counterpart: {system: '{{ kind }}', max_tokens: 3}}"
    settings = (f"model.name={qwen}", env, NO_THINKING, "rewards=[{use: 'code.py:heard_back'}]", *SMALL, *GATE_OFF)
    for step in lines(pawl.train(config, *settings).run_dir / "metrics.jsonl"):
        assert (step["turns"], step["unscored"]) == (12, 0)
        assert step["logprob_gap"] < 1e-3 < step["grad_norm"]


def test_the_documented_dialogue_trains_through_one_server_and_its_judge_reads_every_turn(qwen, tmp_path):
    (config := tmp_path / "dialogue.yaml").write_text(in_the_docs("dialogue.md", "yaml", "vllm-server"))
    rows = [{"scenario": f"Guard gate {number}.", "request": f"Pass gate {number}"} for number in range(12)]
    short = ("env.max_turns=2", "env.counterpart.max_tokens=2", "sampling.max_completion_length=3", "train.audit=false")

    def grade(request):
        return f"Grade: {('achieved', 'partly', 'failed')[sum(request.prompt.encode()) % 3]}"

    with served(qwen, tmp_path) as url, serving(grade) as judge:
        models = (f"model.name={qwen}", f"env.counterpart.model={qwen}", "model.dtype=float32", "rewards.0.model=judge")
        urls = (*through(url), f"env.counterpart.url={url}/v1", f"rewards.0.url={judge.url}")
        reading = "rewards.0.include_reasoning=true"  # random weights never get beyond it
        run_dir = pawl.train(config, *models, *urls, reading, NO_THINKING, *SMALL, *short, rows=rows).run_dir
    steps = lines(run_dir / "metrics.jsonl")
    assert [(step["turns"], step["unscored"]) for step in steps] == [(12, 0)] * 2
    assert max(step["logprob_gap"] for step in steps) < 1e-3 < max(step["grad_norm"] for step in steps)
    assert {request.prompt.count("<assistant>") for request in judge.requests if "Pass gate" in request.prompt} == {2}
    assert json.loads((run_dir / "gate.json").read_text())["rows"] == 4


def test_the_documented_class_is_a_game(config):
    (config.parent / "guess.py").write_text(in_the_docs("environments.md", "python", "class Guess"))
    env = in_the_docs("environments.md", "yaml", "guess.py").strip().replace(": ", "=", 1)
    rows = [{"player": name} for name in ("Ada", "Bo", "Cy")]
    settings = (env, "rewards=[]", "data.prompt=null", "data.eval_size=1", "sampling.min_completion_length=4")
    assert pawl.eval(config, *settings, rows=rows).metrics["reward"].mean == pytest.approx(-0.5)


def test_the_dialogue_example_runs_to_a_verdict_with_a_second_model(base, tmp_path):
    second = tiny.save(tmp_path / "second", "qwen3")
    short = ("sampling.max_completion_length=3", "env.counterpart.max_tokens=3")
    models = (f"model.name={base}", f"env.counterpart.model={second}")
    run_dir = pawl.train(pawl.init("dialogue", tmp_path), *models, *ONE_STEP, *short).run_dir
    assert (run_dir / "audit.json").exists()
    for episode in lines(run_dir / "rollouts.jsonl"):
        assert [message["role"] for message in episode["messages"][episode["opening"] :]] == ["assistant", "user"] * 2
        assert episode["row"]["city"] not in json.dumps(episode["messages"])
        assert (episode["stop_reason"], episode["reward"]) == ("max_turns", 0)
    assert json.loads((run_dir / "gate.json").read_text())["verdict"] == "inconclusive"


def test_the_dialogue_example_pays_for_a_question_only_if_the_guest_then_gives_the_answer():
    from pawl.examples.dialogue.rewards import guest_said_it

    for turn in range(4):
        messages = [{"content": "In Oslo." if index == turn else "..."} for index in range(4)]
        assert guest_said_it(messages, "oslo") == (turn == 1)


def test_the_tools_example_pays_an_episode_that_calls_and_then_answers(base, tmp_path, monkeypatch):
    """Random weights make no calls, so what they sample is read as the right call, and then as its result."""
    from pawl.model.renderer import Renderer

    config = pawl.init("tools", tmp_path)
    rows = lines(tmp_path / "questions.jsonl")

    def answer(self, prompt_ids, sampled_ids):
        if not sampled_ids:
            return ""
        last = self.decode(prompt_ids).rpartition("user\n")[2].removesuffix("assistant\n")
        if last.startswith("<tool_response>"):
            return last.partition(">")[2].partition("<")[0] if sampled_ids[0] % 2 else "No idea"
        field = next(row["asks_for"] for row in rows if row["question"] == last)
        call = {"name": "order", "arguments": {"number": int("".join(filter(str.isdigit, last))), "field": field}}
        return f"<tool_call>{json.dumps(call)}</tool_call>"

    monkeypatch.setattr(Renderer, "answer", answer)
    settings = (f"model.name={base}", "model.dtype=float32", "sampling.max_completion_length=2", "data.eval_size=2")
    run_dir = pawl.train(config, *ONE_STEP, *settings).run_dir
    assert (run_dir / "audit.json").exists()
    episodes = lines(run_dir / "rollouts.jsonl")
    for episode in episodes:
        result, last = episode["messages"][-2:]
        assert result == {"role": "tool", "name": "order", "content": episode["row"]["answer"]}
        assert episode["reward"] == (last["content"] != "No idea")
    assert {episode["reward"] for episode in episodes} == {0, 1}
    assert max(step["logprob_gap"] for step in lines(run_dir / "metrics.jsonl")) < 1e-3
    assert (run_dir / "gate.json").exists()

    asked = []
    monkeypatch.setattr(Renderer, "answer", lambda self, prompt_ids, _: asked.append(self.decode(prompt_ids)) or "")
    pawl.sample(run_dir, "Whose is order 5?")
    assert ["Look up an order." in prompt for prompt in asked] == [True, True]
