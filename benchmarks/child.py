"""Running part of a benchmark in a process of its own, for a limited time."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]


class Failed(Exception):
    """The message ends with the last of what the process printed."""


class OutOfTime(Failed):
    pass


def run_python(arguments: list[str], given: str = "", seconds: float | None = None) -> str:
    """From the repository's root, with `given` as its input. Returns its standard output."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, text=True, errors="replace", **pipes) as process:
        try:
            output, errors = process.communicate(given, timeout=seconds)
        except subprocess.TimeoutExpired as expired:
            so_far = (expired.output or b"").decode(errors="replace")[-3000:]
            raise OutOfTime(f"{so_far}\nout of time after {seconds:.0f} s".strip()) from None
        finally:
            if process.poll() is None:
                _kill_with_descendants(process.pid)
    if process.returncode:
        raise Failed(f"Exit status {process.returncode}\n{output[-3000:]}\n{errors[-3000:]}".strip())
    return output


def _kill_with_descendants(pid: int) -> None:
    """One that lived on would hold GPU memory that the next process needs."""
    parent = psutil.Process(pid)
    for process in [*parent.children(recursive=True), parent]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
