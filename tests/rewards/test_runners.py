import asyncio
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from pawl import threads
from pawl.errors import RunError
from pawl.rewards.decorator import reward
from pawl.types import RewardContext
from tests.rewards.scoring import group, score, scorer, totals

REWARDS = """
import os, subprocess, time
import pawl

@pawl.reward
def evaluate(completion):
    return eval(completion)

def evaluate_all(completions, log_extra):
    log_extra("seen", completions)
    return [eval(text) for text in completions]
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    return tmp_path / "mine.py"


def test_a_plain_function_runs_on_the_thread_that_called_pawl():
    database = sqlite3.connect(":memory:")

    @reward
    def query(completion):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return database.execute(completion).fetchone()[0]

    assert totals([query], ["select 4", "selct"]) == [4, None]


def test_concurrency_runs_sync_calls_side_by_side():
    barrier = threading.Barrier(3, timeout=30)
    assert sorted(totals([{"use": reward(lambda completion: barrier.wait()), "concurrency": 3}], "abc")) == [0, 1, 2]


def test_concurrency_limits_async_calls_across_groups():
    running = set()

    @reward
    async def crowd(completion):
        running.add(completion)
        await asyncio.sleep(0)
        size = len(running)
        running.remove(completion)
        return size

    limited = scorer({"use": crowd, "concurrency": 2})

    async def largest_crowd():
        groups = await asyncio.gather(*(limited.score(group(answers), RewardContext()) for answers in ("abc", "def")))
        return max(episode.reward for scored in groups for episode in scored.episodes)

    assert asyncio.run(largest_crowd()) == 2


def test_an_async_call_times_out_and_those_queued_behind_it_do_not():
    @reward
    async def sleep(completion):
        return await asyncio.sleep(float(completion), 1)

    assert totals([{"use": sleep, "timeout": 0.5, "concurrency": 1}], ["inf", "inf", "0"]) == [None, None, 1]


def test_a_stuck_object_is_abandoned():
    release = threading.Event()
    stuck = reward(lambda completion: completion == "fine" or release.wait())
    assert totals([{"use": stuck, "timeout": 0.5, "on_error": -1}], ["stuck", "fine"]) == [-1, 1]
    release.set()


@pytest.mark.parametrize("function", ["evaluate", "evaluate_all"])
def test_a_timeout_stops_work_that_holds_the_gil(file, function):
    episodes = score([{"use": f"{file}:{function}", "timeout": 0.5}], ["1", "9**9**9**9", "3"]).episodes
    assert [episode.reward for episode in episodes] == [1, None, 3]
    assert episodes[1].notes == {f"{function}/error": "took longer than its timeout of 0.5 s"}


def test_a_timeout_stops_a_built_in():
    assert totals([{"use": "regex", "pattern": "(a+)+$", "timeout": 0.5}], ["a" * 60 + "!", "a"]) == [None, 1]


def test_a_worker_is_reused_until_it_crashes_and_ends_with_the_scorer(file):
    answers = ["os.getpid()", "1 / 0", "os.getpid()", "os._exit(1)", "os.getpid()"]
    first, raised, second, crashed, third = totals([{"use": f"{file}:evaluate", "timeout": 30}], answers)
    assert (raised, crashed) == (None, None)
    assert os.getpid() != first == second != third
    with pytest.raises(ProcessLookupError):
        os.kill(int(third), 0)


def test_notes_come_back_from_a_worker_and_its_prints_stay_off_standard_output(file, capfd):
    (episode,) = score([{"use": f"{file}:evaluate_all", "timeout": 30}], ["print('hi') or 1"]).episodes
    assert (episode.reward, episode.notes) == (1, {"seen": "print('hi') or 1"})
    assert capfd.readouterr() == ("", "hi\n")


def test_a_slow_import_does_not_count_against_the_timeout(file):
    file.write_text(f"{REWARDS}\nif os.getpid() != {os.getpid()}: time.sleep(1)")
    assert totals([{"use": f"{file}:evaluate", "timeout": 0.5}], ["1"]) == [1]


def test_a_function_that_a_worker_cannot_load_stops_the_run(file):
    with scorer({"use": f"{file}:evaluate", "timeout": 30, "on_error": 0}) as scoring:
        file.unlink()
        with pytest.raises(RunError, match=r"failed to load.*no such file"):
            threads.run(scoring.score(group(["1"]), RewardContext()))


def test_a_busy_worker_and_its_children_end_when_pawl_is_killed(file):
    answer = "subprocess.Popen(['sleep', '60']), print('busy'), 9**9**9**9"
    spec = {"use": f"{file}:evaluate", "timeout": 60}
    code = f"from tests.rewards.scoring import score; score([{spec}], [{answer!r}])"
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2], stderr=subprocess.PIPE) as pawl:
        assert pawl.stderr.readline() == b"busy\n"
        pawl.kill()
        # They all hold this pipe, so it closes only when the last of them has gone.
        assert pawl.communicate(timeout=30) == (None, b"")
