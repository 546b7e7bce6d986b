import random
import threading

import pytest

from pawl.config.envs import CustomEnv
from pawl.envs.custom import UserEnv, load_class
from pawl.envs.single import RowEnvBuilder
from pawl.errors import InputError, RunError
from tests.playing import play, row, said


def run(kind, problem=None, size=1, **limits):
    env_builder = RowEnvBuilder(lambda seed, _: UserEnv(kind, seed))
    return play(env_builder, CustomEnv(use="env.py:Env", **limits), ["one", "two"], problem, size)


def answering(result=(None, 1, True), opening=None):
    class Fixed:
        def reset(self, row):
            return opening

        def step(self, message):
            return result() if callable(result) else result

    return Fixed


class Counting:
    def reset(self, row):
        self.left = row.pop("turns")
        return "Count."

    def step(self, message):
        self.left -= 1
        return f"Heard {message['content']}.", len(message["content"]) + self.left, self.left == 0


class AsyncCounting(Counting):
    async def reset(self, row):
        return super().reset(row)

    async def _step(self, message):
        return dict(zip(("messages", "reward", "done"), super().step(message), strict=True))

    def step(self, message):  # as a decorator would leave it
        return self._step(message)


@pytest.mark.parametrize("kind", [Counting, AsyncCounting])
def test_each_episode_has_an_instance_and_a_row_of_its_own_and_is_paid_by_the_turn(kind):
    for episode in run(kind, row(None, "Be brief.", turns=2), size=2):
        assert said(episode.opening) == [("system", "Be brief."), ("user", "Count.")]
        assert [content for _, content in said(episode.replies)] == ["one", "Heard one.", "two", "Heard two."]
        assert (episode.turn_rewards, episode.stop_reason) == ((4.0, 3.0), "eos")


def test_a_reset_that_says_nothing_leaves_the_row_s_prompt():
    assert said(run(answering())[0].opening) == [("user", "Go")]
    with pytest.raises(RunError, match="as the row has no prompt"):
        run(answering(), row(None))


def test_synchronous_episodes_do_not_wait_for_each_other():
    barrier = threading.Barrier(4, timeout=30)
    episodes = run(answering(lambda: (None, barrier.wait(), True)), size=4)
    assert sorted(episode.turn_rewards[0] for episode in episodes) == [0, 1, 2, 3]


def test_a_group_shares_a_seed_and_a_class_that_does_without_one_is_warned_of(caplog):
    class Seeded(answering()):
        def reset(self, row, seed):
            return str(random.Random(seed).random())

    class Unseeded(answering()):
        def reset(self, row):
            return str(random.random())

    assert len({episode.opening[0]["content"] for episode in run(Seeded, size=3)}) == 1
    assert not caplog.messages
    run(Unseeded, size=3)
    assert "reset(self, row, seed)" in caplog.text


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda: 1 / 0, f"ZeroDivisionError: division by zero at {__file__}:"),
        (lambda: next(iter([])), "StopIteration"),
        (lambda: exit(), "SystemExit"),
        (("Again.", float("nan"), False), "step paid nan"),
    ],
)
def test_a_step_that_fails_leaves_the_episode_unscored_and_closed(result, cause):
    closed = []

    class Closing(answering(result)):
        def close(self):
            closed.append(True)

    (episode,) = run(Closing)
    assert (episode.stop_reason, closed) == ("env_error", [True])
    assert cause in episode.notes["env/error"]


def test_a_step_that_is_stuck_runs_out_of_time():
    release = threading.Event()
    (episode,) = run(answering(release.wait), max_seconds=0.05)
    release.set()
    assert (episode.stop_reason, episode.has_failed) == ("max_seconds", True)


@pytest.mark.parametrize(
    "result",
    [None, "abc", ("a", 1), ("a", "1", True), ("a", 1, "no"), (None, 1, False), {"text": "a"}, ({"x": 1}, 1, False)],
)
def test_a_step_of_the_wrong_shape_stops_the_run_and_names_the_class(result):
    with pytest.raises(RunError, match="Fixed"):
        run(answering(result))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("Half", {}, "the methods reset"),
        ("Whole", {}, "missing a required"),
        ("Whole", {"size": 1, "x": 2}, 'no option "x". It takes size'),
        ("Whole", {"sise": 1}, 'no option "sise". Did you mean size'),
    ],
)
def test_a_class_that_cannot_be_made_is_refused_before_the_run(tmp_path, name, options, cause):
    source = "class Half:\n def reset(s, row): ...\nclass Whole(Half):\n step = print\n def __init__(s, size): ..."
    (tmp_path / "env.py").write_text(source)
    with pytest.raises(InputError, match=cause):
        load_class(CustomEnv(use=f"{tmp_path}/env.py:{name}", options=options))
