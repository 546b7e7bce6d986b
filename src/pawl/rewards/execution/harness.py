"""The script that runs one answer and its tests. It imports nothing of pawl, which the sandbox cannot see.

It forks at once. One half runs the code. The other waits until pawl closes standard input or dies, and then kills
every process that the first half left.

A pass is reported by writing a password, new for each answer, to a pipe of its own once the last test has run.
Neither an exit status nor anything printed counts.
"""

import ast
import json
import os
import resource
import signal
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})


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
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(report, False)
    limits = {resource.RLIMIT_AS: order["memory"], resource.RLIMIT_FSIZE: order["file_size"], resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # it is lower already, or this is macOS, which cannot limit memory
            resource.setrlimit(kind, (limit, limit))
    write(report, b"started\n")
    try:
        _test(order["code"], order["tests"], order["entries"])
        result = order["password"]
    except BaseException as error:
        result = _explained(error, order["tests"])
    if os.getpid() == pid:  # and not a fork, which would be a second try
        write(report, result.encode(errors="replace") + b"\n")
    leave(0)


def _test(code: str, tests: str, entries: list[str]) -> None:
    """The tests see the answer's names, and can also import them from `solution`."""
    compiled = compile(ast.fix_missing_locations(_Wary().visit(ast.parse(tests))), "<tests>", "exec")
    if "unittest" in tests:
        import unittest

        unittest.main = lambda *_, **__: None  # type: ignore[assignment]  # it would exit
    module = sys.modules["solution"] = ModuleType("solution")
    names, run = vars(module), exec
    run(compile(code, "<answer>", "exec"), names)
    sys.modules["__main__"] = module
    names.update(__name__="__main__", __wary__=_wary)
    run(compiled, names)
    for entry in entries:
        if isinstance(test := names[entry], type):
            _run_cases(test)
        else:
            test()


def _run_cases(cases: Any) -> None:
    import unittest

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(cases).run(result)
    for case, report in [*result.errors, *result.failures, *result.skipped]:  # an answer can raise SkipTest
        raise AssertionError(f"{case.id()}: {report.strip().splitlines()[-1:]}")


class _Wary(ast.NodeTransformer):
    """Puts what the tests compare through `_wary`."""

    def visit_Compare(self, node: ast.Compare) -> ast.Compare:
        def wrapped(side: ast.expr) -> ast.expr:
            return ast.Call(ast.Name("__wary__", ast.Load()), [side], [])

        self.generic_visit(node)
        node.left = wrapped(node.left)
        pairs = zip(node.ops, node.comparators, strict=True)
        node.comparators = [wrapped(side) if isinstance(op, ast.Eq) else side for op, side in pairs]
        return node


def _wary(value: Any) -> Any:
    """Models find out that an object which equals everything passes `assert f(x) == y`."""
    waiting, seen = [value], set()
    while waiting:
        if (kind := type(item := waiting.pop())) in _PLAIN or id(item) in seen:
            continue
        seen.add(id(item))
        if kind in (list, tuple, dict):
            waiting += item.values() if kind is dict else item
        elif kind.__module__ == "solution" and _equals_anything(item):
            raise AssertionError("the answer gave an object that equals anything")
    return value


def _equals_anything(item: Any) -> bool:
    try:
        return bool(item == object())
    except Exception:  # many an honest __eq__ takes the other side's type for granted
        return False


def _explained(error: BaseException, tests: str) -> str:
    place, trace = "", error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == "<tests>":
            place = " at: " + "".join(tests.split("\n")[trace.tb_lineno - 1 : trace.tb_lineno])[:200]
        trace = trace.tb_next
    return " ".join((f"{type(error).__name__}: {str(error)[:200]}".removesuffix(": ") + place).split())


if __name__ == "__main__":
    main()
