"""The commands, on a tiny model that has a token for each of two actions."""

import json
import random
import runpy
import sys

import pytest
import torch

import pawl
from pawl.commands.setup import open_job
from pawl.errors import InputError, RunError
from tests import tiny
from tests.envs.remote import environments as kinds
from tests.envs.remote.hosts import Flat, Host, flat_server, group, run, settings
from tests.projects import lines, manifest


def pick_for(case):
    return int(case % 7 > 0)


class Mostly(kinds.Cases):
    def step(self, action):
        return kinds.Case(case=self.case, reward=action.pick == pick_for(self.case), done=True)


class FlatMostly(Flat):
    def step(self, body):
        return {"reward": float(body["payload"].get("pick") == pick_for(self.case))}


@pytest.fixture(scope="module")
def picker(tmp_path_factory):
    """At first it leans to the pick 0, which is mostly wrong."""
    folder, model, tokenizer = tmp_path_factory.mktemp("picker"), tiny.model(), tiny.tokenizer()
    tokenizer.add_tokens([json.dumps({"pick": pick}) for pick in (0, 1)])
    head, zero, one = model.get_output_embeddings().weight, len(tokenizer) - 2, len(tokenizer) - 1
    model.get_input_embeddings().weight[:, 0] = 30
    head[:, 0], head[zero, 0], head[one, 0] = 0, 1.6, 1.45
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def config(picker, folder, url, use, eval_size=20, **env):
    tasks = [{"reset": {"offset": offset}, "prompt": "{{ observation.case }}"} for offset in (0, 1000)]
    return settings(url, use, eval_size, 2, **{"tasks": tasks, "range": [-0.1, 1], "num_prompts": 8, **env}) | {
        "model": {"name": str(picker), "device": "cpu", "dtype": "float32"},
        "lora": {"r": 4, "alpha": 8},
        "sampling": {"max_completion_length": 1},
        "train": {"max_steps": 4, "prompts_per_step": 4, "learning_rate": 5e-2, "audit": False},
        "gate": {"guards": {"general_ability": None, "same_answer": None}},
        "run": {"dir": str(folder / "run"), "eval_steps": 4},
    }


@pytest.fixture(params=["openenv", "http"])
def served(request):
    if request.param == "http":
        with flat_server(FlatMostly()) as url:
            yield url, "http"
    else:
        with kinds.hosted(Mostly, 3) as host:
            yield host.url, "openenv"


def test_a_model_is_trained_promoted_and_measured_on_a_server(picker, served, tmp_path):
    settings = config(picker, tmp_path, *served)
    result = pawl.train(settings)
    assert result.verdict.promoted and result.model and set(result.verdict.types) == {"0", "1000"}
    for line in lines(result.run_dir / "rollouts.jsonl"):
        case, answer = (message["content"] for message in line["messages"])
        paid = json.loads(answer)["pick"] == pick_for(int(case)) if "pick" in answer else -0.1
        assert (line["reward"], line["row"]["observation"]["case"]) == (paid, int(case))
    assert {"reward/env", "task/0", "task/1000"} <= {key for m in lines(result.run_dir / "metrics.jsonl") for key in m}

    evaluation = pawl.eval(settings, "data.eval_size=8", model=result.adapter)
    assert evaluation.rows == 8 and evaluation.metrics["reward"].mean > 0.5 and len(evaluation.types) == 2


def test_sampling_ahead_still_scores_each_answer_on_its_own_problem(picker, served, tmp_path):
    settings = ("train.max_staleness=2", "run.eval_steps=2", "gate.enabled=false", "run.merge=false")
    rollouts = lines(pawl.train(config(picker, tmp_path, *served), *settings).run_dir / "rollouts.jsonl")
    assert any(line["policy_version"] < line["step"] - 1 for line in rollouts)
    for line in rollouts:
        case, answer = (message["content"] for message in line["messages"])
        assert line["reward"] == (json.loads(answer)["pick"] == pick_for(int(case)) if "pick" in answer else -0.1)


@pytest.mark.parametrize("seeded", [False, True])
def test_the_gate_shows_both_models_the_same_problems(picker, tmp_path, seeded):
    class Luck(Flat):
        def step(self, body):
            return {"reward": random.Random(self.case).random()}

    with flat_server(Luck(seeded)) as url:
        verdict = pawl.gate(config(picker, tmp_path, url, "http", eval_size=6), candidate=picker)
    assert verdict.metrics["reward"].before > 0 and verdict.metrics["reward"].gain == 0


def test_a_run_whose_server_dies_stops_with_a_checkpoint_and_resumes(picker, tmp_path):
    class Mortal(FlatMostly):
        is_dead = False

        def reset(self, body):
            return None if self.is_dead else super().reset(body)

    def kill(trainer_state, completions, **_):
        flat.is_dead = is_doomed and trainer_state.global_step == 1
        return [0.0] * len(completions)

    flat, is_doomed = Mortal(), True
    with flat_server(flat) as url:
        settings, overrides = config(picker, tmp_path, url, "http"), ("gate.enabled=false", "run.merge=false")
        overrides += ("run.eval_steps=0", "train.max_steps=3")
        with pytest.raises(RunError, match="stopped answering"):
            pawl.train(settings, *overrides, rewards=[kill])
        assert list((tmp_path / "run" / "checkpoints").iterdir())
        flat.is_dead = is_doomed = False
        assert manifest(pawl.train(settings, *overrides, rewards=[kill], resume=True).run_dir)["steps"] == 3


def test_other_rewards_see_the_observation_and_a_metric_can_bring_its_own_rows(picker, served, tmp_path):
    @pawl.reward
    def is_a_case(completion, observation):
        return float(isinstance(observation["case"], int))

    (tmp_path / "other.jsonl").write_text('{"prompt": "Say no.", "answer": "no"}\n')
    metrics = [is_a_case, {"use": "exact_match", "data": str(tmp_path / "other.jsonl")}]
    scores = pawl.eval(config(picker, tmp_path, *served, eval_size=4), metrics=metrics).metrics
    assert [(score.mean, score.rows) for score in scores.values()] == [(1, 4), (0, 1)]


def test_check_shows_a_prompt_from_the_server_and_refuses_one_that_is_down(picker, tmp_path):
    with kinds.hosted(Mostly) as host:
        findings = pawl.check(settings := config(picker, tmp_path, host.url, "openenv"))
        with pytest.raises(InputError, match="Remove rows"):
            pawl.check(settings, rows=["Hello"])
    assert (findings.train_rows, findings.watch_rows, findings.eval_rows, findings.rewards) == (8, 2, 20, ["env"])
    assert "user\n11<|end|>" in findings.first_prompt
    with pytest.raises(InputError, match="Start the server"):
        pawl.check(settings)


def test_the_example_fits_its_server_and_demonstrates_no_held_out_problem(picker, tmp_path, monkeypatch):
    written = pawl.init("env-server", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    app, desk = runpy.run_path(str(tmp_path / "server.py"))["app"], sys.modules.pop("desk")
    overrides = [f"model.name={picker}", "env.num_prompts=8"]
    with Host(app) as host, open_job(written, [*overrides, f"env.url={host.url}"], None, None, None, None) as job:
        row = job.splits.confirm[-1]
        _, action = desk.pose(row.values["task_id"], row.values["difficulty"], row.values["seed"])
        assert run(job.env_builder, group(job.env_builder, row, action, {"floor": 0}, {"storey": 1})) == [1, 0, -0.1]
    demonstrations = lines(tmp_path / "demonstrations.jsonl")
    assert {row["system"] for row in demonstrations} == {row.messages[0]["content"] for row in job.splits.confirm}
    assert {row["prompt"] for row in demonstrations}.isdisjoint(r.messages[1]["content"] for r in job.splits.confirm)


def test_sample_words_a_prompt_as_the_chosen_task_did(picker, tmp_path):
    tasks = [
        {"name": "first", "reset": {"offset": 0}, "prompt": "Case {{ observation.case }}"},
        {"name": "second", "reset": {"offset": 1000}, "system": "Pick well."},
    ]
    overrides = ("data.system=Pick.", "train.max_steps=1", "run.eval_steps=0", "gate.enabled=false", "run.merge=false")
    with flat_server(FlatMostly()) as url:
        run_dir = pawl.train(config(picker, tmp_path, url, "http", 2, tasks=tasks), *overrides).run_dir

    def shown(prompt, task=None):
        return [message["content"] for message in pawl.sample(run_dir, prompt, task=task).messages]

    assert shown('{"observation": {"case": 7}}') == ["Pick.", "Case 7"]
    assert shown('{"case": 7}', "second") == ["Pick well.", '{"case": 7}']
    with pytest.raises(InputError, match="no prompt template"):
        shown({"observation": {"case": 7}}, "second")
    with pytest.raises(InputError, match="Choose from: first, second"):
        shown("Case 7", "third")
