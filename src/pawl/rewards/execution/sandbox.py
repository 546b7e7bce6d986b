"""Starting the harness, contained as well as this machine allows, and holding it to its limits."""

import ast
import asyncio
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any, Literal

from pawl.rewards.execution.stdio import Case, is_expected
from pawl.text import excerpt
from pawl.threads import cancel

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True, slots=True)
class Suite:
    source: str
    entries: list[str]
    """The test functions and `TestCase` classes that it defines and does not run itself."""


def read_suite(cell: Any) -> Suite:
    """Raises ValueError."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # how a CSV file holds a list
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    parts = cell if isinstance(cell, list | tuple) else [cell]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("is not Python code, or a list of pieces of it. For inputs and outputs, set format: stdio")
    source = "\n".join(parts)
    tree = _parse(source)
    nodes = list(ast.walk(tree))
    if not any(map(_can_fail, nodes)):
        raise ValueError("asserts nothing, so any answer would pass")
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    idle = [node for node in tree.body if isinstance(node, _Definition) and node.name not in used]
    entries = [node.name for node in tree.body if isinstance(node, _Definition) and _is_entry(node, node in idle)]
    for node in idle:
        if node.name not in entries and node.name.lower().startswith(("test", "check")):
            raise ValueError(f"defines {node.name} and never runs it. Add a line that does")
    return Suite(source, entries)


def _parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "tests", "exec", dont_inherit=True)  # finds more than parsing does
            return ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"is not valid Python, on its line {error.lineno}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError):
        raise ValueError("is not valid Python") from None


def _can_fail(node: ast.AST) -> bool:
    name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
    return isinstance(node, ast.Assert | ast.Raise) or bool(re.match("assert|raises|fail", name))


def _is_entry(node: _Definition, is_idle: bool) -> bool:
    if isinstance(node, ast.ClassDef):
        return any(ast.unparse(base).endswith("TestCase") for base in node.bases)
    needs_arguments = len(node.args.posonlyargs + node.args.args) > len(node.args.defaults)
    return is_idle and node.name.startswith("test") and isinstance(node, ast.FunctionDef) and not needs_arguments


MAX_OUTPUT = 1 << 20
MAX_FILE = 64 << 20

_HARNESS, _REFEREE, _CONFINEMENT = (
    str(Path(__file__).with_name(name)) for name in ("harness.py", "referee.py", "confinement.py")
)
_SYSTEM = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime", "/nix/store", "/usr/share")
_INSTALLED = ("bin", "lib", "lib64", "libexec", "share/zoneinfo", "pyvenv.cfg")
"""Of each prefix. The rest may be the user's: a project in `/usr/src/app`, or one that is its own environment."""
_PATIENCE = 60
"""Seconds for Python to start on a busy machine."""
_GRACE = 10
"""Seconds for the harness to clean up."""


class SandboxUnavailable(Exception):
    """The code could not be run, through no fault of its own."""


@dataclass(frozen=True, slots=True)
class RunResult:
    kind: Literal["passed", "failed", "timed_out"]
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Containment:
    kind: Literal["bubblewrap", "landlock", "none"]
    command: tuple[str, ...] = ()
    """What goes before the harness's."""


@dataclass(frozen=True, slots=True)
class SandboxLimits:
    seconds: float
    memory: int
    processes: int


def find_landlock() -> Containment:
    """It is tried, as a kernel may be built without it."""
    if sys.platform != "linux":
        raise SandboxUnavailable("Landlock is part of Linux")
    try:
        subprocess.run([sys.executable, "-I", _CONFINEMENT], capture_output=True, timeout=_PATIENCE, check=True)
    except subprocess.CalledProcessError as error:
        raise SandboxUnavailable(f"Landlock does not work here ({_last_line(error.stderr)})") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxUnavailable(f"Landlock does not work here ({type(error).__name__})") from None
    return Containment("landlock")


def find_bubblewrap() -> Containment:
    """It is tried, as many containers forbid the namespaces that it needs."""
    program = shutil.which("bwrap")
    if program is None:
        raise SandboxUnavailable("bubblewrap is not installed")
    readable = [*_readable(), _HARNESS, _REFEREE, _CONFINEMENT]
    for size in (["--size", str(MAX_FILE)], []):  # which came with bubblewrap 0.7
        command = [
            *(program, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--dev", "/dev"),
            *(*size, "--tmpfs", "/tmp", *size, "--tmpfs", "/dev/shm", "--chdir", "/tmp"),
            *(word for path in readable for word in ("--ro-bind-try", path, path)),
            *("--remount-ro", "/dev", "--remount-ro", "/", "--"),
        ]
        try:
            probe = [*command, sys.executable, "-c", "import json"]
            subprocess.run(probe, env=_environment("/tmp"), capture_output=True, timeout=_PATIENCE, check=True)
            return Containment("bubblewrap", tuple(command))
        except subprocess.CalledProcessError as error:
            problem = _last_line(error.stderr)
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = type(error).__name__
    raise SandboxUnavailable(f"bubblewrap does not work here ({problem})")


async def run_tests(code: str, suite: Suite, containment: Containment, limits: SandboxLimits) -> RunResult:
    work = {"code": code, "tests": suite.source, "entries": suite.entries}
    return await _run(work, containment, limits, _read_verdict)


async def run_program(code: str, case: Case, containment: Containment, limits: SandboxLimits) -> RunResult:
    """The expected output never enters the sandbox, so no program can find it there."""
    work = {"code": code, "stdin": case.input if case.input.endswith("\n") else f"{case.input}\n"}
    return await _run(work, containment, replace(limits, processes=limits.processes + 1), partial(_read_output, case))


_ReadReport = Callable[[asyncio.StreamReader, str], Awaitable[RunResult]]
"""Given the pipe and the password."""


async def _read_verdict(report: asyncio.StreamReader, password: str) -> RunResult:
    words = (await report.read(1000)).decode(errors="replace").strip()
    if words == password:
        return RunResult("passed")
    return RunResult("failed", words or "exited before the tests had ended")


async def _read_output(case: Case, report: asyncio.StreamReader, password: str) -> RunResult:
    """What the program printed, then the password, and then why it failed if it did."""
    try:
        await report.readexactly(MAX_OUTPUT + 2 * len(case.output.encode(errors="replace")))
        return RunResult("failed", "printed far more than was expected")
    except asyncio.IncompleteReadError as ended:
        printed, is_whole, failure = ended.partial.decode(errors="replace").rpartition(password)
    if failure or not is_whole:
        return RunResult("failed", failure if is_whole else "was ended by its limits")
    if is_expected(printed, case.output):
        return RunResult("passed")
    return RunResult("failed", f"printed {excerpt(printed, 60)!r}, and not {excerpt(case.output, 60)!r}")


async def _run(work: dict[str, Any], containment: Containment, limits: SandboxLimits, read: _ReadReport) -> RunResult:
    is_isolated = containment.kind == "bubblewrap"
    with ExitStack() as stack:
        try:
            folder = tempfile.TemporaryDirectory(prefix="pawl-", ignore_cleanup_errors=True)
            home = stack.enter_context(folder)
            report, report_end = await _pipe(stack)
            output, output_end = await _pipe(stack)
            with report_end, output_end:
                descriptor = report_end.fileno()
                process = await asyncio.create_subprocess_exec(
                    *(*containment.command, sys.executable, "-P", "-u", _HARNESS),
                    stdin=subprocess.PIPE,
                    stdout=output_end,
                    stderr=output_end,
                    pass_fds=[descriptor],
                    cwd=home,
                    env=_environment("/tmp" if is_isolated else home),
                    start_new_session=True,
                )
        except OSError as error:
            raise SandboxUnavailable(f"could not start Python: {error}") from error
        password = secrets.token_hex(16)
        order = {
            **work,
            "password": password,
            **{"memory": limits.memory, "file_size": MAX_FILE, "max_processes": limits.processes},
            **{"containment": containment.kind, "readable": _readable(), "report": descriptor},
            "adopt_orphans": sys.platform == "linux" and not is_isolated,
        }
        assert process.stdin is not None
        try:
            process.stdin.write(json.dumps(order).encode() + b"\n")
            await _started(report, output)
            return await _result(read(report, password), output, limits.seconds)
        finally:
            process.stdin.close()
            await _ended(process)


def _readable() -> list[str]:
    """Programs, libraries and Python with its packages."""
    prefixes = ("/", "/usr", "/usr/local", sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix))
    return [*_SYSTEM, *dict.fromkeys(str(Path(prefix, part)) for prefix in prefixes for part in _INSTALLED)]


def _environment(home: str) -> dict[str, str]:
    """Nothing is inherited but what Python may need to start."""
    own = {"PATH": os.defpath, "HOME": home, "TMPDIR": home, "PYTHONUTF8": "1", "PYTHONHASHSEED": "0"}
    # Pools of threads, and their arenas, would fill the address space on a machine with many cores.
    lean = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_ARENA_MAX"), "1")
    return own | lean | {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}


async def _pipe(stack: ExitStack) -> tuple[asyncio.StreamReader, FileIO]:
    ours, theirs = (stack.enter_context(FileIO(end, mode)) for end, mode in zip(os.pipe(), "rw", strict=True))
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), ours
    )
    stack.callback(transport.close)
    return reader, theirs


async def _started(report: asyncio.StreamReader, output: asyncio.StreamReader) -> None:
    try:
        async with asyncio.timeout(_PATIENCE):
            if not await report.readline():
                raise SandboxUnavailable(f"could not start Python: {_last_line(await output.read(1 << 16))}")
    except TimeoutError:
        raise SandboxUnavailable(f"could not start Python within {_PATIENCE} s") from None


async def _result(reading: Awaitable[RunResult], output: asyncio.StreamReader, seconds: float) -> RunResult:
    said, flood = asyncio.ensure_future(reading), asyncio.ensure_future(_flood(output))
    try:
        await asyncio.wait([said, flood], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if flood.done():
            return RunResult("failed", f"printed more than {MAX_OUTPUT >> 20} MB")
        return said.result() if said.done() else RunResult("timed_out")
    finally:
        await cancel([said, flood])


async def _flood(output: asyncio.StreamReader) -> None:
    """Returns only if there is too much."""
    total = 0
    while total <= MAX_OUTPUT:
        total += len(await output.read(1 << 16) or await asyncio.Future[bytes]())


async def _ended(process: asyncio.subprocess.Process) -> None:
    """The harness cleans up after the answer. If the answer has stopped or killed it, this ends their group."""
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _GRACE)
    finally:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    await process.wait()


def _last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2][:200]
