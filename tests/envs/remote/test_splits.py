from collections import Counter
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from pawl.config.load import load_config
from pawl.envs.remote.openenv import simplest
from pawl.envs.remote.probe import apportion
from pawl.errors import InputError
from tests.envs.remote.hosts import Flat, case_of, connect, episode, flat_server, run, settings


class ByTask(Flat):
    def reset(self, body):
        return super().reset(body) | {"level": body.get("level"), "episode_id": len(self.requests), "reward": None}


def cases(rows):
    return [case_of(row) for row in rows]


def splits_of(flat, **changes):
    with flat_server(flat) as url:
        return connect(url, "http", **changes)[1]


def test_every_split_has_the_tasks_in_the_shares_of_their_weights():
    tasks = [{"reset": {"id": "a", "level": 1}, "weight": 2}, {"reset": {"level": 2}, "name": "b"}]
    splits = splits_of(ByTask(seeded=True), tasks=tasks, num_prompts=9, eval_size=6, watch_size=3)
    shares = [Counter(row.task for row in rows) for rows in (splits.train, splits.confirm, splits.watch)]
    assert shares == [{"a/1": 6, "b": 3}, {"a/1": 4, "b": 2}, {"a/1": 2, "b": 1}]
    first = splits.confirm[0]
    assert first.values == {"task": "a/1", "seed": 0, "id": "a", "level": 1, "observation": {"case": 0, "level": 1}}
    assert first.messages == ({"role": "user", "content": '{"case": 0, "level": 1}'},)


def test_seeds_that_give_the_same_problem_stay_on_one_side(caplog):
    splits = splits_of(ByTask(seeded=True, cases=12), num_prompts=20, eval_size=10, watch_size=2)
    assert (cases(splits.confirm), cases(splits.watch)) == ([0, 1, 2, 3, 4, 5], [6])
    assert Counter(cases(splits.train)) == dict.fromkeys(range(7, 12), 4)
    assert "12 distinct problems" in caplog.text


@pytest.mark.parametrize("pool", [6, 1000])
def test_tasks_that_give_the_same_problems_do_not_leak_into_each_other(pool):
    tasks = [{"reset": {"ignored": level}} for level in (1, 2)]
    splits = splits_of(Flat(seeded=True, cases=pool), tasks=tasks, num_prompts=8, eval_size=4)
    assert Counter(row.task for row in splits.train) == {"1": 4, "2": 4}
    assert len(set(cases(splits.confirm))) == len(splits.confirm) > 0
    assert set(cases(splits.confirm)).isdisjoint(cases(splits.train))


def test_a_single_fixed_problem_is_trained_on_and_never_held_out():
    splits = splits_of(Flat(cases=1))
    assert (len(splits.train), splits.confirm) == (4, ())


def test_more_prompts_leave_the_held_out_rows_as_they_were():
    assert splits_of(Flat(seeded=True)).confirm == splits_of(Flat(seeded=True), num_prompts=9).confirm


def test_a_server_that_deals_in_a_cycle_does_not_pass_for_seeded():
    class Cycle(Flat):
        def reset(self, body):
            return {"case": len(self.requests) % 2}

    with flat_server(Cycle()) as url:
        assert not connect(url, "http")[0].is_repeatable


def test_without_a_seed_the_rows_hash_the_same_each_time():
    with flat_server(Flat()) as url:
        assert connect(url, "http")[1].hashes() == connect(url, "http")[1].hashes()


def test_without_a_seed_the_splits_get_different_problems_and_held_out_ones_never_repeat(monkeypatch):
    monkeypatch.setattr("pawl.envs.remote.unseeded.MAX_RESETS", 100)

    async def given(env_builder, rows):
        found = []
        for row in rows:
            async with env_builder.open_group(row, 0) as problem:
                found += [] if await episode(problem) else [case_of(problem.row)]
        return found

    with flat_server(Flat(cases=16)) as url:
        env_builder, splits = connect(url, "http", num_prompts=40, eval_size=16)
        train, first, again = (
            run(env_builder, given(env_builder, rows)) for rows in (splits.train, *[splits.confirm] * 2)
        )
    assert len(train) == 40 and set(train).isdisjoint(first)
    assert 0 < len(set(first)) == len(first) and sorted(first) == sorted(again)


def test_prompts_come_from_templates_or_a_function(tmp_path):
    (tmp_path / "prompts.py").write_text("def plan(observation):\n    return f'Plan {observation[\"case\"]}'\n")
    tasks = [
        {"reset": {"level": "easy"}, "system": "It is {{ level }}.", "prompt": "Case {{ observation.case }}"},
        {"prompt": f"{tmp_path}/prompts.py:plan"},
    ]
    texts = [[m["content"] for m in row.messages] for row in splits_of(Flat(seeded=True), tasks=tasks).confirm]
    assert texts == [["It is easy.", "Case 0"], ["Plan 0"]]


def test_a_template_that_names_a_missing_field_lists_those_that_there_are():
    with pytest.raises(InputError, match=r"env\.tasks\.0\.prompt.*'cas'.*The observation has case"):
        splits_of(Flat(), tasks=[{"prompt": "{{ observation.cas }}"}])


def test_a_refused_reset_is_quoted():
    flat = Flat()
    flat.reset = lambda _: (400, {"detail": "unknown task"})
    with pytest.raises(InputError, match=r'env\.tasks\.0\.reset .*task "triag".*unknown task'):
        splits_of(flat, tasks=[{"reset": {"task_id": "triag"}}])


def test_tasks_need_different_names():
    with pytest.raises(InputError, match='2 tasks called "a"'):
        load_config(settings("http://127.0.0.1:1", "http", tasks=[{"reset": {"x": "a"}}, {"name": "a"}]), ())


@given(st.integers(0, 10**4), st.lists(st.floats(1e-300, 1e300), min_size=1, max_size=6))
def test_shares_sum_to_the_total_and_follow_the_weights(total, weights):
    shares = apportion(total, weights)
    assert sum(shares) == total
    assert all(abs(share - total * (w / sum(weights))) <= 1 for share, w in zip(shares, weights, strict=True))


def test_the_probes_action_follows_the_schema():
    class Stop(BaseModel):
        at: Literal["here", "there"]
        minutes: int = Field(ge=5)

    class Plan(BaseModel):
        stops: list[Stop] = Field(min_length=2)
        note: str | None
        is_final: bool
        spare: float = 0

    assert Plan.model_validate(simplest(Plan.model_json_schema())).stops[1].minutes == 5


def test_a_schema_that_requires_itself_is_given_up_on():
    part = {"type": "array", "minItems": 10**9, "items": {"$ref": "#/$defs/part"}}
    with pytest.raises(ValueError, match="too much"):
        simplest({"$defs": {"part": part}, **part})
