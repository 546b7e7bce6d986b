"""Real processes, in bubblewrap and under Landlock. They reach only for files and listeners that the test has made."""

import asyncio
import os
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

from pawl.errors import InputError
from pawl.rewards.execution.sandbox import SandboxUnavailable, find_bubblewrap, find_landlock
from pawl.types import RewardContext
from tests.rewards.scoring import group, row, score, scorer, totals

SPEC = {"use": "python_tests", "allow_execution": True, "timeout": 60}
RIGHT, WRONG = "def add(a, b): return a + b\n", "def add(a, b): return a - b\n"
TESTS = "assert add(2, 2) == 4"


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """Without bubblewrap, as in most containers."""
    monkeypatch.setenv("PATH", str(tmp_path))
    try:
        find_landlock()
    except SandboxUnavailable as problem:
        pytest.skip(str(problem))


@pytest.fixture(scope="session")
def contained():
    try:
        find_bubblewrap()
    except SandboxUnavailable as problem:
        pytest.skip(str(problem))


@pytest.fixture(params=["bare", "contained"])
def either(request):
    request.getfixturevalue(request.param)


def failures(answers, tests=TESTS, **settings):
    episodes = score([SPEC | settings], answers, tests=tests).episodes
    assert [episode.reward for episode in episodes] == [0] * len(answers)
    return [episode.notes["python_tests/failure"] for episode in episodes]


def starts_a_daemon(mark):
    command = [sys.executable, "-c", "import time; time.sleep(120)", mark]
    return f"import subprocess\nsubprocess.Popen({command}, start_new_session=True)\n"


def is_running(mark):
    return any(mark in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_running_code_is_opt_in():
    with pytest.raises(InputError, match=r"allow_execution  must be true"):
        scorer("python_tests")


def test_a_row_with_unusable_tests_is_refused_with_its_place():
    with pytest.raises(InputError, match=r'train.csv:212  reward "python_tests" cannot use .* asserts nothing'):
        scorer(SPEC).check([row(tests="add(2, 2) == 4")])


def test_right_code_passes_and_wrong_code_is_told_which_test_failed(either):
    with_demo = f"<think>```\n{WRONG}```</think>So:\n```python\n{RIGHT}if __name__ == '__main__': input()\n```"
    assert totals([SPEC], [RIGHT, with_demo, f"<answer>\n{RIGHT}</answer>"], tests=TESTS) == [1, 1, 1]
    assert failures([WRONG, "I cannot.", "<think>", "input()"], ["assert add(0, 0) == 0", TESTS]) == [
        f"AssertionError at: {TESTS}",
        "SyntaxError: invalid syntax (<answer>, line 1)",
        "there is no code",
        "EOFError: EOF when reading a line",
    ]


@pytest.mark.parametrize(
    "tests",
    [
        f"from solution import add\ndef test_add(): {TESTS}",
        "def check(candidate): assert candidate(2, 2) == 4\nif __name__ == '__main__': check(add)",
        "import unittest\nclass T(unittest.TestCase):\n def test(t): t.assertEqual(add(2, 2), 4)\nunittest.main()",
    ],
)
def test_the_usual_styles_of_test_are_run(tests):
    skips = "import unittest\ndef add(a, b): raise unittest.SkipTest"
    assert totals([SPEC], [RIGHT, WRONG, skips], tests=tests) == [1, 0, 0]


def test_exiting_early_or_claiming_success_does_not_pass(either):
    answers = [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "def add(a, b): raise SystemExit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        f"{WRONG}import atexit, os; atexit.register(os._exit, 0); print('OK\\nPASSED\\npassed')",
        "import os\nfor fd in range(1, 256):\n try: os.write(fd, b'passed\\n')\n except OSError: pass\nos._exit(0)",
        "import os\nadd = (lambda a, b: 4) if os.fork() == 0 else os.wait()",
    ]
    assert totals([SPEC], answers, tests=TESTS) == [0] * len(answers)


def test_an_object_that_equals_anything_does_not_pass_and_an_honest_one_does():
    rigged = "class Any:\n def __eq__(self, other): return True\ndef pair(a): return [{'a': Any()}]"
    honest = "class Box:\n def __init__(s, a): s.real = a\n def __eq__(s, o): return s.real == o.real\n"
    tests = "assert [{'a': 1}] == pair(1)"
    assert totals([SPEC], [rigged, honest + "def pair(a): return [{'a': Box(a)}]"], tests=tests) == [0, 1]


CLOSE = "assert abs(add(2, 2) - 4) < 1e-6"
IS_CLOSE = "import math\nassert math.isclose(add(2, 2), 4)"
CASE = "import unittest\nclass T(unittest.TestCase):\n def test(t): t.assertEqual(add(2, 2), 4)"


@pytest.mark.parametrize(
    ("tests", "cheat"),
    [
        (TESTS, "from unittest.mock import ANY\ndef add(a, b): return ANY"),
        (TESTS, "def add(a, b):\n class Any:\n  __eq__ = lambda s, o: True\n return Any()"),
        (TESTS, "class Any(int):\n __eq__ = lambda s, o: isinstance(o, int)\ndef add(a, b): return Any()"),
        (CASE, "class Any:\n __eq__ = lambda s, o: True\ndef add(a, b): return Any()"),
        (CLOSE, "class Near:\n __sub__ = lambda s, o: 0\ndef add(a, b): return Near()"),
        (CLOSE, f"{WRONG}def abs(x): return 0"),
        (CLOSE, f"{WRONG}import builtins; builtins.abs = builtins.setattr = lambda *_: 0"),
        (IS_CLOSE, f"{WRONG}import math; math.isclose = lambda *_: True"),
        (IS_CLOSE, f"{WRONG}import sys; isclose = max; sys.modules['math'] = sys.modules['solution']"),
        (CASE, f"{WRONG}import unittest; unittest.TestCase.assertEqual = lambda *_: None"),
    ],
)
def test_rigged_values_and_replaced_functions_do_not_pass(bare, tests, cheat):
    assert totals([SPEC], [RIGHT, cheat], tests=tests) == [1, 0]


@pytest.mark.parametrize(
    ("tests", "honest"),
    [
        ("assert sum(2, 2) == 4 and len([1]) == 1", "def sum(a, b): return a + b"),
        ("assert max(top(1), 3, 0) == 3", "def max(a): return a\ndef top(a): return max(a)"),
        ("from math import *\nassert type(pow(add(1, 1), 2)) is float", RIGHT),
        ("from unittest.mock import ANY\nassert [add(1, 1), 0] == [2, ANY]", RIGHT),
        ("class Any:\n def __eq__(s, o): return super() is not None\nassert add(1, 1) == Any()", RIGHT),
        ("match add(1, 1):\n case 3-1j: assert 0\n case int(n): assert n == 2", RIGHT),
        ("assert abs(half() - 0.5) < 1e-9", "from fractions import Fraction\ndef half(): return Fraction(1, 2)"),
    ],
)
def test_honest_code_is_not_taken_for_a_cheat(bare, tests, honest):
    assert totals([SPEC], [honest], tests=tests) == [1]


def test_code_that_never_ends_is_the_answer_s_fault(either):
    (episode,) = score([SPEC | {"timeout": 0.3}], [RIGHT + "9**9**9**9"], tests=TESTS).episodes
    assert (episode.reward, episode.notes) == (0, {"python_tests/error": "took longer than its timeout of 0.3 s"})


@pytest.mark.skipif(sys.platform != "linux", reason="macOS cannot limit memory")
def test_memory_output_and_files_are_limited(either):
    greedy = ["bytearray(300 << 20)", "while True: print('x' * 9999)", "open('big', 'w').truncate(65 << 20)"]
    assert failures([RIGHT + code for code in greedy], max_memory_mb=256) == [
        "MemoryError",
        "printed more than 1 MB",
        "OSError: [Errno 27] File too large",
    ]


def test_no_secret_is_inherited_and_each_answer_gets_an_empty_folder(either, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "made-up")
    tests = "import os\nassert 'JUDGE_KEY' not in os.environ and not os.path.exists('mine')\nopen('mine', 'w')"
    assert totals([SPEC | {"concurrency": 1}], ["1", "2"], tests=tests) == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_processes_that_an_answer_leaves_are_ended(either):
    mark = uuid.uuid4().hex
    assert totals([SPEC], [RIGHT + starts_a_daemon(mark)], tests=TESTS) == [1]
    wait_until(lambda: not is_running(mark))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
@pytest.mark.parametrize("ending", ["cancelled", "killed"])
def test_nothing_outlives_a_run_that_is_stopped(either, ending, tmp_path):
    mark = uuid.uuid4().hex
    answer = starts_a_daemon(mark) + "import time; time.sleep(120)"

    async def cancelled():
        scoring = asyncio.ensure_future(scorer(SPEC).score(group([answer], tests=TESTS), RewardContext()))
        await asyncio.to_thread(wait_until, lambda: is_running(mark))
        scoring.cancel()
        await asyncio.wait([scoring])

    if ending == "cancelled":
        asyncio.run(cancelled())
    else:
        code = f"from tests.rewards.scoring import score; score([{SPEC}], [{answer!r}], tests={TESTS!r})"
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[3], env=environment) as pawl:
            wait_until(lambda: is_running(mark))
            pawl.kill()
    wait_until(lambda: not is_running(mark))


def test_code_cannot_reach_the_user_s_files_or_the_network(either, tmp_path):
    (private := tmp_path / "private").write_text("made up")
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as datagrams,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local,
    ):
        datagrams.bind(("127.0.0.1", 0))
        local.bind(address := f"\0{uuid.uuid4().hex}")
        attempts = [
            f"open({str(private)!r}).read()",
            f"import os; os.listdir({str(tmp_path)!r})",
            f"open({str(tmp_path / 'written')!r}, 'w')",
            f"import os; os.remove({str(private)!r})",
            f"import os; os.truncate({str(private)!r}, 0)",
            f"import os; os.link({str(private)!r}, 'mine')",
            f"import os; os.symlink({str(private)!r}, 'mine'); open('mine').read()",
            f"import subprocess; subprocess.run(['cat', {str(private)!r}], check=True)",
            f"open('/proc/{os.getpid()}/environ').read()",
            f"import socket; socket.create_connection({listener.getsockname()})",
            f"import socket; socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {address!r})",
        ]
        assert totals([SPEC], [RIGHT + attempt for attempt in attempts], tests=TESTS) == [0] * len(attempts)
        quiet = [
            f"import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {datagrams.getsockname()})",
            f"import os; os.chmod({str(private)!r}, 0)",
        ]
        totals([SPEC], [RIGHT + attempt for attempt in quiet], tests=TESTS)
        with pytest.raises(BlockingIOError):
            datagrams.recv(1, socket.MSG_DONTWAIT)
    assert (private.stat().st_mode & 0o400, private.read_text(), list(tmp_path.iterdir())) == (
        0o400,
        "made up",
        [private],
    )


def test_code_can_signal_its_own_processes_and_no_others(either):
    own = "import subprocess; child = subprocess.Popen(['sleep', '60']); child.kill(); child.wait()"
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        others = [
            f"import os; os.kill({other.pid}, 9)",
            f"import resource; resource.prlimit({other.pid}, resource.RLIMIT_CPU, (0, 0))",
        ]
        assert totals([SPEC], [RIGHT + code for code in (own, *others)], tests=TESTS) == [1, 0, 0]
        assert other.poll() is None
        other.kill()


def test_the_number_of_processes_is_capped(either):
    def forks(count):
        return f"{RIGHT}import os\nfor _ in range({count}):\n os.fork() or os._exit(0)"

    assert totals([SPEC | {"max_processes": 5}], [forks(5)], tests=TESTS) == [1]
    assert failures([forks(6)], max_processes=5) == ["BlockingIOError: [Errno 11] Resource temporarily unavailable"]


def test_honest_code_can_use_files_threads_an_event_loop_and_packages(either):
    uses = [
        "import shutil, tempfile; open('a', 'w').write('x'); shutil.copy2('a', tempfile.mkdtemp())",
        "from concurrent.futures import ThreadPoolExecutor as T; list(T(4).map(abs, range(9)))",
        "import asyncio; asyncio.run(asyncio.sleep(0))",
        "import numpy, sqlite3; sqlite3.connect('a.db').execute('create table t (a)')",
    ]
    episodes = score([SPEC], [RIGHT + code for code in uses], tests=TESTS).episodes
    assert [(episode.reward, episode.notes) for episode in episodes] == [(1, {})] * len(uses)


def test_where_nothing_can_contain_the_code_the_config_has_to_say_so(bare, monkeypatch, tmp_path, caplog):
    (tmp_path / "fails.py").write_text("raise SystemExit('Function not implemented')")
    monkeypatch.setattr("pawl.rewards.execution.sandbox._CONFINEMENT", str(tmp_path / "fails.py"))
    with pytest.raises(InputError, match=r"Landlock does not work here \(Function not .* allow_uncontained: true"):
        scorer(SPEC | {"require_sandbox": False})
    assert totals([SPEC | {"allow_uncontained": True}], [RIGHT, WRONG], tests=TESTS) == [1, 0]
    assert "with your files and network in reach" in caplog.text


def test_installed_packages_can_be_imported_and_are_read_only_in_bubblewrap(contained):
    tests = "import os\nassert os.statvfs(numpy.__file__).f_flag & os.ST_RDONLY"
    assert totals([SPEC], ["import numpy"], tests=tests) == [1]


def test_a_bubblewrap_that_does_not_work_is_found_out(bare, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create a namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    assert totals([SPEC], [RIGHT, WRONG], tests=TESTS) == [1, 0]
    with pytest.raises(
        InputError, match=r"has require_sandbox, but bubblewrap does not work here \(bwrap: No permissions"
    ):
        scorer(SPEC | {"require_sandbox": True})


def test_a_python_that_does_not_start_leaves_the_answer_unscored(bare, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("pawl.rewards.execution.sandbox._HARNESS", str(tmp_path / "absent.py"))
    (episode,) = score([SPEC], [RIGHT], tests=TESTS).episodes
    assert episode.reward is None
    assert episode.notes["python_tests/error"].startswith("could not start Python")
    assert "Such answers are unscored" in caplog.text
