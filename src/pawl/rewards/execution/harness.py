"""The script that runs one answer and its tests. It imports nothing of pawl, which the sandbox cannot see.

It forks at once. One half confines itself and runs the code. The other supervises it until pawl closes standard input
or dies, and then kills every process that the first half left.

A pass is reported by writing a password, new for each answer, to a pipe of its own once the last test has run.
Neither an exit status nor anything printed counts.
"""

import importlib
import json
import os
import resource
import select
import signal
import socket
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    order = json.loads(sys.stdin.buffer.readline())
    if adopts := order["adopt_orphans"]:
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    referee = _load("referee")
    confinement = _load("confinement") if order["containment"] != "none" else None
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        with ours, theirs:
            if confinement:
                _confine(confinement, order, theirs)
        _run(order, referee)
    os.close(order["report"])
    theirs.close()
    listeners = socket.recv_fds(ours, 1, 1)[1]
    if confinement and listeners:
        _supervise(confinement.Supervisor(listeners[0], order["max_processes"]), listeners[0])
    os.read(0, 1)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    if adopts:
        _kill_descendants()
    os.killpg(0, signal.SIGKILL)


def _confine(confinement: ModuleType, order: dict[str, Any], supervisor: socket.socket) -> None:
    """A failure here ends the process before it has run any of the answer."""
    try:
        if is_isolated := order["containment"] == "bubblewrap":
            listener = None
            with suppress(OSError):  # a kernel without seccomp
                listener = confinement.restrict_calls(is_isolated)
        else:
            confinement.restrict_files(order["readable"], ".")
            listener = confinement.restrict_calls(is_isolated)
    except OSError as error:
        print(f"the code cannot be contained: {error}")
        os._exit(1)
    if listener is not None:
        socket.send_fds(supervisor, [b"."], [listener])
        os.close(listener)


def _supervise(supervisor: Any, listener: int) -> None:
    """Until there is word from pawl, or nothing left to supervise."""
    events = select.poll()
    for descriptor in (0, listener):
        events.register(descriptor, select.POLLIN)
    while events.poll() == [(listener, select.POLLIN)]:
        supervisor.answer()


def _kill_descendants() -> None:
    with suppress(ChildProcessError):  # there are none left
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                import psutil

                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()


def _run(order: dict[str, Any], referee: ModuleType) -> None:
    report, write, leave, pid = order["report"], os.write, os._exit, os.getpid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(report, False)
    limits = {resource.RLIMIT_AS: order["memory"], resource.RLIMIT_FSIZE: order["file_size"], resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # it is lower already, or this is macOS, which cannot limit memory
            resource.setrlimit(kind, (limit, limit))
    write(report, b"started\n")
    if "stdin" in order:
        try:
            write(report, (order["password"] + _run_program(order)).encode(errors="replace"))
        finally:
            leave(0)
    try:
        referee.run(order["code"], order["tests"], order["entries"])
        result = order["password"]
    except BaseException as error:
        result = _explained(error, order["tests"])
    if os.getpid() == pid:  # and not a fork, which would be a second try
        write(report, result.encode(errors="replace") + b"\n")
    leave(0)


def _run_program(order: dict[str, Any]) -> str:
    """As a script in a Python of its own, which prints to the report. Returns why it failed, if it did."""
    import subprocess

    for name, text in (("solution.py", order["code"]), ("input.txt", order["stdin"])):
        with open(name, "w", encoding="utf-8", errors="replace") as file:  # noqa: PTH123
            file.write(text)
    with open("input.txt", "rb") as given, open("errors.txt", "w+b") as errors:  # noqa: PTH123
        status = subprocess.call([sys.executable, "solution.py"], stdin=given, stdout=order["report"], stderr=errors)
        errors.seek(max(0, errors.seek(0, os.SEEK_END) - 1000))
        last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
    return (last_line or f"exited with {status}") if status else ""


def _load(name: str) -> ModuleType:
    """From beside this script, and not left where the answer could import it."""
    sys.path.insert(0, __file__.rpartition("/")[0])
    importlib.import_module(name)
    del sys.path[0]
    return sys.modules.pop(name)


def _explained(error: BaseException, tests: str) -> str:
    place, trace = "", error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == "<tests>":
            place = " at: " + "".join(tests.split("\n")[trace.tb_lineno - 1 : trace.tb_lineno])[:200]
        trace = trace.tb_next
    return " ".join((f"{type(error).__name__}: {str(error)[:200]}".removesuffix(": ") + place).split())


if __name__ == "__main__":
    main()
