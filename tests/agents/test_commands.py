"""Agents that a config names, through `train`, `eval` and `check`."""

import pytest

import pawl
from pawl.errors import InputError
from tests.projects import GATE_OFF

AGENTS = """
import json

async def quiet(client, row, word="Say"):
    reply = await client.responses.create(model="m", input=f"{word} {row['text']}")
    return None if len(reply.output_text) % 2 else 0.0

async def costly(client, row):
    reply = await client.responses.create(model="m", input=row["text"])
    if row["kind"] == "cats":
        json.loads(reply.output_text + "{" if reply.status == "incomplete" else reply.output_text)
    return -2.0

def blocking(client, row): ...

async def lonely(client): ...

async def broken(client, row):
    return row["absent"]
"""


@pytest.fixture
def config(project):
    (project.parent / "agents_of_mine.py").write_text(AGENTS)
    return lambda name: (
        project,
        "data.prompt=null",
        "data.system=null",
        f"env.use={project.parent}/agents_of_mine.py:{name}",
    )


def test_other_rewards_apply_and_an_agent_may_leave_the_scoring_to_them(config):
    run = pawl.train(*config("quiet"), "train.max_steps=1", *GATE_OFF)
    (line,) = run.history
    assert line["reward"] == line["reward/low_tokens"] > 0 and not line["unscored"] and line["grad_norm"]
    assert "Repeat " in pawl.check(*config("quiet"), "env.options={word: Repeat}").first_prompt


def test_a_step_s_line_counts_the_forfeited(config, caplog):
    caplog.set_level("INFO", "pawl")
    (line,) = pawl.train(*config("costly"), "train.max_steps=1", "train.prompts_per_step=8", *GATE_OFF).history
    assert 0 < line["forfeited"] < 64 and f"forfeited {line['forfeited']}" in caplog.text


def test_a_model_gains_nothing_by_failing_where_rewards_are_negative(config):
    for samples in ([], ["gate.samples=3", "gate.temperature=1"]):
        assert pawl.eval(*config("costly"), "rewards=[]", *samples).metrics["reward"].mean == pytest.approx(-2)


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        ("blocking", [], "async def rollout"),
        ("lonely", [], "takes a client and a row"),
        ("broken", [], "raised KeyError: 'absent' at .*agents_of_mine.py:19"),
        ("quiet", ["env.options={wrod: a}"], "Did you mean word"),
        ("quiet", ["data.system=Hello"], "writes its own prompts"),
    ],
)
def test_check_names_what_is_wrong_with_an_agent(config, name, overrides, cause):
    with pytest.raises(InputError, match=cause):
        pawl.check(*config(name), *overrides)
