"""The script that runs one answer and its tests. It imports nothing of pawl, which the sandbox cannot see.

It forks at once. One half runs the code. The other waits until pawl closes standard input or dies, and then kills
every process that the first half left.

A pass is reported by writing a password, new for each answer, to a pipe of its own once the last test has run.
Neither an exit status nor anything printed counts.
"""

import importlib
import json
import os
import resource
import signal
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
    if (child := os.fork()) == 0:
        _run(order)
    os.close(order["report"])
    os.read(0, 1)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    if adopts:
        _kill_descendants()
    os.killpg(0, signal.SIGKILL)


def _kill_descendants() -> None:
    with suppress(ChildProcessError):  # there are none left
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                import psutil

                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()


def _run(order: dict[str, Any]) -> None:
    report, write, leave, pid = order["report"], os.write, os._exit, os.getpid()
    referee = _load_referee()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(report, False)
    limits = {resource.RLIMIT_AS: order["memory"], resource.RLIMIT_FSIZE: order["file_size"], resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # it is lower already, or this is macOS, which cannot limit memory
            resource.setrlimit(kind, (limit, limit))
    write(report, b"started\n")
    try:
        referee.run(order["code"], order["tests"], order["entries"])
        result = order["password"]
    except BaseException as error:
        result = _explained(error, order["tests"])
    if os.getpid() == pid:  # and not a fork, which would be a second try
        write(report, result.encode(errors="replace") + b"\n")
    leave(0)


def _load_referee() -> ModuleType:
    """From beside this script, and not left where the answer could import it."""
    sys.path.insert(0, __file__.rpartition("/")[0])
    importlib.import_module("referee")
    del sys.path[0]
    return sys.modules.pop("referee")


def _explained(error: BaseException, tests: str) -> str:
    place, trace = "", error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == "<tests>":
            place = " at: " + "".join(tests.split("\n")[trace.tb_lineno - 1 : trace.tb_lineno])[:200]
        trace = trace.tb_next
    return " ".join((f"{type(error).__name__}: {str(error)[:200]}".removesuffix(": ") + place).split())


if __name__ == "__main__":
    main()
