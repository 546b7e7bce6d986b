"""A child process that runs one reward function, and can be killed whatever that function is doing.

The child forks at once. One half runs the function. The other waits on a pipe from pawl, and kills the first, with
all that it started, when pawl writes to the pipe or dies. A thread could not do that: `9**9**9**9` holds the GIL.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from pawl.errors import RunError
from pawl.rewards.calls import Call, Failed, Function, Outcome, invoke
from pawl.usercode import summary

Loader = Callable[[], Function]
"""Gives the function. It is pickled, and called in the child."""


def timed_out(seconds: float | None) -> Failed:
    return Failed(f"took longer than its timeout of {seconds:g} s")


class Worker:
    def __init__(self, load: Loader) -> None:
        self._load: Loader | None = load
        self._stopping = threading.Lock()
        self._connection, theirs = Pipe()
        with theirs:
            # Not multiprocessing: its spawn would run the user's script again, and a fork would copy the model.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import main; main({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=2,  # standard output may be promised to --json
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONUNBUFFERED": "1"},
                start_new_session=True,  # Ctrl-C is for pawl, which may want to finish the step
            )

    @property
    def is_running(self) -> bool:
        return self._process.returncode is None

    def call(self, call: Call, timeout: float) -> Outcome:
        """Blocks. After a time-out or a crash, the worker is no longer running."""
        if self._load is not None:
            self._start()
        try:
            self._connection.send(call)
            if self._connection.poll(timeout):
                return self._connection.recv()
            failure = timed_out(timeout)
        except (EOFError, OSError):
            failure = Failed("ended the process that it ran in")
        self.stop()
        return failure

    def stop(self) -> None:
        with self._stopping:
            if self.is_running:
                self._process.communicate(b"stop")

    def _start(self) -> None:
        try:
            self._connection.send(self._load)
            problem = self._connection.recv()
        except (EOFError, OSError):
            problem = "The process ended."
        if problem:
            raise RunError(f"A reward with a timeout runs in a process of its own, where it failed to load. {problem}")
        self._load = None


def main(descriptor: int) -> None:
    connection = Connection(descriptor)
    if (child := os.fork()) == 0:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.set_inheritable(descriptor, False)
        with suppress(EOFError, ConnectionError):
            _serve(connection)
        return
    connection.close()
    with suppress(OSError):
        os.setpgid(child, child)  # in both halves, since either may run first
    os.read(0, 1)
    with suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    os.waitpid(child, 0)
    os._exit(0)


def _serve(connection: Connection) -> None:
    try:
        function = connection.recv()()
    except Exception as error:
        connection.send(summary(error))
        return
    connection.send(None)
    while True:
        connection.send(invoke(function, connection.recv()))
