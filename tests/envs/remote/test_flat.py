import asyncio
import threading

import pytest

from pawl.errors import InputError, RunError
from pawl.threads import all_of, cancel
from tests.envs.remote.hosts import Flat, case_of, connect, conversation, flat_server, group, right, run

WRONG = {"pick": -1}


@pytest.mark.parametrize("seeded", [False, True])
def test_groups_posed_at_once_are_each_scored_on_their_own_problem(seeded):
    with flat_server(Flat(seeded)) as url:
        env_builder, splits = connect(url, "http")
        rewards = run(env_builder, all_of(group(env_builder, row, WRONG, right, "?", right) for row in splits.rows))
    assert rewards == [[0, 1, -0.1, 1]] * 6
    assert env_builder.is_repeatable == seeded


def test_requests_have_the_flat_shape_and_no_seed_for_a_server_that_refuses_one():
    class Strict(Flat):
        def reset(self, body):
            return (422, {"detail": "extra key"}) if "seed" in body else {"observation": super().reset(body)}

    task = {"task_id": "triage", "difficulty": "easy"}
    with flat_server(flat := Strict()) as url:
        env_builder, splits = connect(url, "http", eval_size=0, tasks=[{"reset": task}])
        flat.requests.clear()
        assert run(env_builder, group(env_builder, splits.train[0], WRONG, WRONG)) == [0, 0]
    assert flat.requests == [("/reset", task | {"payload": {}}), *[("/step", task | {"payload": WRONG})] * 2]


@pytest.mark.parametrize(
    ("reply", "earned"),
    [
        ({"reward": 0.5}, 0.5),
        ({"observation": {"reward": 0.5, "done": True}, "reward": None}, 0.5),
        ({"observation": {"reward": 0.5}, "reward": 0}, 0),
        ({"observation": "Right!", "reward": True}, 1),
        ((422, {"detail": "no such field"}), -0.1),
        ({"observation": {}}, "without a reward"),
        ({"reward": float("nan")}, "without a reward"),
        ({"reward": "1"}, "without a reward"),
        ({"reward": 10**400}, "without a reward"),
        ((500, "KeyError"), "HTTP 500"),
        ([1], "not in the expected form"),
    ],
)
def test_the_reward_is_beside_the_observation_or_in_it_and_a_missing_one_is_not_zero(reply, earned):
    flat = Flat(seeded=True)
    flat.step = lambda _: reply
    with flat_server(flat) as url:
        env_builder, splits = connect(url, "http")
        (found,) = run(env_builder, group(env_builder, splits.train[0], WRONG))
    assert earned in found if isinstance(earned, str) else earned == found


class Penalising(Flat):
    def step(self, body):
        return {"reward": -len(self.requests)}


class OneStep(Flat):
    def step(self, body):
        is_first = self.requests[-2][0] == "/reset"
        return super().step(body) if is_first else (400, {"detail": "The episode is over."})


class Advancing(Flat):
    def step(self, body):
        return {"reward": super().step(body)["observation"]["reward"], "observation": self.reset(body)}


@pytest.mark.parametrize(
    ("kind", "finding"), [(Penalising, "and then -"), (OneStep, "episode is over"), (Advancing, "a new problem")]
)
def test_the_probe_stops_a_server_whose_steps_do_not_repeat_and_says_what_to_change(kind, finding):
    with flat_server(kind()) as url, pytest.raises(InputError, match=f"{finding}.*reset takes `seed`"):
        connect(url, "http")


def test_a_server_that_takes_a_seed_need_not_repeat_its_steps():
    with flat_server(OneStep(seeded=True)) as url:
        env_builder, splits = connect(url, "http")
        assert run(env_builder, group(env_builder, splits.train[0], right, WRONG, right)) == [1, 0, 1]


def test_a_server_that_moves_on_unseen_stops_the_run_at_the_first_answer_that_earns_something():
    class Quiet(Advancing):
        def step(self, body):
            return {"reward": super().step(body)["reward"]}

    with flat_server(Quiet()) as url:
        env_builder, splits = connect(url, "http")
        with pytest.raises(RunError, match=r"earned 1\.0 and then 0\.0.*reset takes `seed`"):
            run(env_builder, group(env_builder, splits.train[0], right, WRONG))


class Interrupted(Flat):
    """At the pick 0 it loses its episode, and does what `then` says."""

    def then(self, body):
        return None

    def step(self, body):
        if body["payload"].get("pick") != 0:
            return super().step(body)
        self.reset(body)
        return self.then(body)


def test_a_lost_connection_leaves_the_rest_of_a_held_group_unscored():
    with flat_server(Interrupted()) as url:
        env_builder, splits = connect(url, "http", retries=3)
        first, *rest = run(env_builder, group(env_builder, splits.train[0], right, {"pick": 0}, WRONG))
        assert first == 1 and all("connection failed" in failure for failure in rest)
        assert run(env_builder, group(env_builder, splits.train[1], right, WRONG)) == [1, 0]


def test_one_stray_reset_costs_a_sound_server_only_the_rest_of_that_group():
    flat = Interrupted()
    flat.then = lambda _: {"reward": 0}
    with flat_server(flat) as url:
        env_builder, splits = connect(url, "http")
        assert run(env_builder, all_of(group(env_builder, row, right, WRONG) for row in splits.train)) == [[1, 0]] * 4
        first, *rest = run(env_builder, group(env_builder, splits.train[0], right, {"pick": 0}, WRONG))
        assert first == 1 and all("earned 1.0 and then 0.0" in failure for failure in rest)
        with pytest.raises(RunError, match="No other client"):
            run(env_builder, group(env_builder, splits.train[0], right, {"pick": 0}))


@pytest.mark.parametrize("seeded", [False, True])
def test_a_busy_server_is_tried_again(seeded):
    class Busy(Flat):
        refusals = 0

        def step(self, body):
            self.refusals -= 1
            return (429, {}) if self.refusals >= 0 else super().step(body)

    with flat_server(flat := Busy(seeded)) as url:
        env_builder, splits = connect(url, "http", retries=1)
        flat.refusals = 1
        assert run(env_builder, group(env_builder, splits.train[0], right)) == [1]


def test_the_reset_of_a_cancelled_pose_cannot_land_in_the_next():
    reached, next_reset, landed = threading.Event(), threading.Event(), threading.Event()

    class Late(Flat):
        is_armed = False

        def reset(self, body):
            if not self.is_armed:
                return super().reset(body)
            if reached.is_set():
                reply = super().reset(body)
                next_reset.set()
                landed.wait(60)
                return reply
            reached.set()
            next_reset.wait(0.3)  # it lands after the next reset, if there is one meanwhile
            reply = super().reset(body)
            landed.set()
            return reply

    async def cancelled_then_right(env_builder, row):
        first = asyncio.create_task(group(env_builder, row, right))
        await asyncio.to_thread(reached.wait, 60)
        await cancel([first])
        return await group(env_builder, row, right)

    with flat_server(flat := Late()) as url:
        env_builder, splits = connect(url, "http", eval_size=0)
        flat.is_armed = True
        assert run(env_builder, cancelled_then_right(env_builder, splits.train[0])) == [1]


def test_a_reset_for_scoring_must_show_the_problem_that_was_answered():
    with flat_server(flat := Flat(seeded=True)) as url:
        env_builder, splits = connect(url, "http")
        flat.cases = 1
        assert "another problem" in run(env_builder, group(env_builder, splits.train[0], right))[0]


def test_a_seeded_episode_can_have_several_turns():
    class Twice(Flat):
        def step(self, body):
            is_first = self.requests[-2][0] == "/reset"
            return {"hint": self.case, "reward": None, "done": False} if is_first else super().step(body)

    with flat_server(Twice(seeded=True)) as url:
        env_builder, splits = connect(url, "http", tasks=[{"prompt": "Case {{ observation.case }}"}])
        played = run(env_builder, all_of(conversation(env_builder, row, WRONG, right) for row in splits.train))
    for row, (hint, end) in zip(splits.train, played, strict=True):
        assert (hint.messages[0]["content"], end.reward) == (f'{{"hint": {case_of(row)}}}', 1)


def test_a_server_that_resets_but_never_scores_stops_the_run(monkeypatch):
    stuck = threading.Event()
    with flat_server(flat := Flat(seeded=True)) as url:
        env_builder, splits = connect(url, "http")
        timeout = asyncio.timeout  # short only from here, or a busy machine would fail the probes
        monkeypatch.setattr(asyncio, "timeout", lambda seconds: timeout(seconds and 0.05))
        flat.step = lambda _: stuck.wait(60)
        with pytest.raises(RunError, match="stopped answering: there was no reply"):
            run(env_builder, group(env_builder, splits.train[0], *[WRONG] * 8))
        stuck.set()


def test_the_key_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("DESK_KEY", "sesame")
    with flat_server(flat := Flat()) as url:
        flat.key = "sesame"
        assert connect(url, "http", api_key_env="DESK_KEY")[1].train
        with pytest.raises(InputError, match=r"HTTP 401.*env\.api_key_env"):
            connect(url, "http")
