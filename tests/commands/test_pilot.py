import json

import pytest

import pawl
from pawl.config.load import load_config
from pawl.sampling import sample
from tests import tiny
from tests.projects import GATE_OFF, lines, write_project

AUTO = ("sampling.max_completion_length=auto", "train.max_steps=1", "train.prompts_per_step=1")
SMALL = (*AUTO, *GATE_OFF, "sampling.num_generations=2", "data.eval_size=2")


@pytest.fixture
def thinker(tmp_path, monkeypatch):
    """A project whose model ends each answer after so many tokens, within a context of 1,100."""

    def write(tokens):
        def reason_to_stop(sampled, params, _):
            return "eos" if len(sampled) == tokens else "length" if len(sampled) == params.max_tokens else None

        monkeypatch.setattr(sample, "reason_to_stop", reason_to_stop)
        return write_project(tmp_path, tiny.save(tmp_path / "base", max_position_embeddings=1100))

    return write


def limit_of(run):
    return load_config(run.run_dir / "config.yaml").sampling.max_completion_length


@pytest.mark.parametrize(("tokens", "limit"), [(5, 256), (300, 512)])
def test_the_limit_is_the_least_that_lets_answers_end(thinker, tokens, limit):
    run = pawl.train(thinker(tokens), *SMALL)
    assert limit_of(run) == limit
    assert {line["completion_tokens"] for line in lines(run.run_dir / "rollouts.jsonl")} == {tokens}
    assert json.loads((run.adapter / "pawl.json").read_text())["sampling"]["max_completion_length"] == limit


def test_a_model_that_never_ends_keeps_the_least_limit(thinker, caplog):
    assert limit_of(pawl.train(thinker(None), *SMALL)) == 256
    assert "16 of 16 pilot answers do not end within 1024 tokens" in caplog.text


def test_the_limit_leaves_room_for_the_longest_prompt(thinker):
    rows = [{"text": f"row {number}"} for number in range(20)] + [{"text": "q z " * 200}]
    assert limit_of(pawl.train(thinker(300), *SMALL, rows=rows)) == 256


def test_a_resume_and_an_evaluation_keep_the_limit_of_the_run(thinker, caplog):
    project = thinker(300)
    run = pawl.train(project, *SMALL)
    caplog.clear()
    assert limit_of(pawl.train(project, "train.max_steps=2", resume=True)) == 512
    length = [lambda completion_ids, **_: list(map(len, completion_ids))]
    assert pawl.eval(project, *SMALL, model=run.run_dir, rewards=length).metrics["reward"].mean > 256
    assert "pilot" not in caplog.text
    assert pawl.eval(project, *SMALL, "run.name=none", rewards=length).metrics["reward"].mean > 256
