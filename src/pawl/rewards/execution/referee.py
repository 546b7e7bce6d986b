"""An answer and its tests in one interpreter, with the cheap ways to fake a pass closed.

The harness loads this inside the sandbox, so it imports nothing of pawl.
"""

import ast
import builtins
import importlib
import sys
from collections import deque
from contextlib import suppress
from types import ModuleType, WrapperDescriptorType
from typing import Any

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_NUMBERS = (982_451, 982_452)
_UNEQUAL: list[Any] = [(object(), object()), _NUMBERS, (0.137, 7.31), ("pq", "qrs"), ([1], [2, 3]), ((1,), (2, 3))]
_LEFT_ALONE = ("super", "print", "input", "open")  # the first needs its name, and tests mock the others
_BUILT_INS = {name: value for name, value in vars(builtins).items() if name[0] != "_" and name not in _LEFT_ALONE}
_WILDCARDS = {"mock": "unittest.mock", "approx": "_pytest."}
"""Tests that hold one of these words may use that module's objects, which are meant to equal many values."""


def run(code: str, tests: str, entries: list[str]) -> None:
    """Raises unless the answer passes. The tests see its names, and can also import them from `solution`."""
    tree = ast.parse(tests)
    unbound, imported = _unbound_names(tree), _imported_modules(tree)
    built_ins = unbound & _BUILT_INS.keys()
    compiled = compile(ast.fix_missing_locations(_Guard(built_ins).visit(tree)), "<tests>", "exec")
    if "unittest" in tests:
        import unittest

        unittest.main = lambda *_, **__: None  # type: ignore[assignment]  # it would exit
    tools = _Tools(imported - {"solution", "__main__"})

    module = sys.modules["solution"] = sys.modules["__main__"] = ModuleType("solution")
    names = vars(module)
    exec(compile(code, "<answer>", "exec"), names)
    tools.restore()

    # If the tests ask the answer for nothing else, a name such as `sum` is the function that it was to write.
    asked_for = [names[name] for name in unbound - built_ins if name in names and name[:2] != "__"]
    has_subject = "solution" in imported or any(not isinstance(value, ModuleType) for value in asked_for)
    for name in built_ins:
        names[_alias(name)] = _BUILT_INS[name] if has_subject else names.get(name, _BUILT_INS[name])
    trusted = tuple(source for word, source in _WILDCARDS.items() if word in tests)
    names.update(__name__="__main__", __unrigged__=lambda value: _unrigged(value, trusted))
    exec(compiled, names)
    for test in [names[entry] for entry in entries]:
        if isinstance(test, type):
            _run_cases(test)
        else:
            test()


def _run_cases(cases: Any) -> None:
    import unittest

    result = unittest.TestResult()
    unittest.TestLoader().loadTestsFromTestCase(cases).run(result)
    for case, report in [*result.errors, *result.failures, *result.skipped]:  # an answer can raise SkipTest
        raise AssertionError(f"{case.id()}: {report.strip().splitlines()[-1:]}")


class _Tools:
    """The functions that the tests rely on, as they were before the answer could replace one."""

    def __init__(self, imported: set[str]) -> None:
        self._modules: dict[str, ModuleType] = {}
        for name in {"builtins", "math", *imported}:
            with suppress(Exception):  # the tests will meet it again, on their own line
                self._modules[name] = importlib.import_module(name)
        owners: list[Any] = list(self._modules.values())
        if unittest := self._modules.get("unittest"):
            owners += [unittest.TestCase, unittest.TestResult, unittest.TestLoader, unittest.TestSuite]
        self._functions = [
            (owner, name, value) for owner in owners for name, value in vars(owner).items() if callable(value)
        ]

    def restore(self, setattr: Any = setattr) -> None:  # bound now, as the answer may have replaced it too
        sys.modules.update(self._modules)
        for owner, name, value in self._functions:
            if owner.__dict__.get(name) is not value:
                setattr(owner, name, value)


def _unbound_names(tree: ast.AST) -> set[str]:
    """Those that the tests read and never define: Python's, or the answer's."""
    read, bound = set[str](), set[object]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            (read if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.ImportFrom) and node.module != "solution" and node.names[0].name == "*":
            with suppress(Exception):
                bound.update(dir(importlib.import_module(node.module or "")))
        elif not isinstance(node, ast.keyword):
            bound.update(getattr(node, field, None) for field in ("name", "asname", "arg"))
    return read - bound


def _imported_modules(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    whole = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return whole | {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module}


def _alias(built_in: str) -> str:
    return f"__built_in_{built_in}__"


class _Guard(ast.NodeTransformer):
    """Renames the built-ins, so that the answer's names cannot hide them, and checks what is compared or subtracted."""

    def __init__(self, built_ins: set[str]) -> None:
        self._built_ins = built_ins

    def visit_Name(self, node: ast.Name) -> ast.Name:
        node.id = _alias(node.id) if node.id in self._built_ins else node.id
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.Compare:
        self.generic_visit(node)
        node.left = self._checked(node.left)
        pairs = zip(node.ops, node.comparators, strict=True)
        node.comparators = [self._checked(side) if isinstance(op, ast.Eq) else side for op, side in pairs]
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.BinOp:
        self.generic_visit(node)
        if isinstance(node.op, ast.Sub):
            node.left, node.right = self._checked(node.left), self._checked(node.right)
        return node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if getattr(node.func, "attr", getattr(node.func, "id", "")).startswith("assert"):
            node.args = [self._checked(argument) for argument in node.args]
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.match_case:
        """A pattern can hold no call."""
        node.body = [self.visit(statement) for statement in node.body]
        return node

    def _checked(self, value: ast.expr) -> ast.expr:
        return value if isinstance(value, ast.Starred) else ast.Call(ast.Name("__unrigged__", ast.Load()), [value], [])


def _unrigged(value: Any, trusted: tuple[str, ...]) -> Any:
    """Models find out that an object which equals everything passes `assert f(x) == y`."""
    waiting, seen = [value], set()
    while waiting:
        if (kind := type(item := waiting.pop())) in _PLAIN or id(item) in seen:
            continue
        seen.add(id(item))
        if issubclass(kind, list | tuple | set | frozenset | deque | dict):
            waiting += item.values() if issubclass(kind, dict) else item
        if not kind.__module__.startswith(trusted) and _may_be_rigged(kind) and _matches_anything(item):
            raise AssertionError("the answer gave an object that equals anything")
    return value


def _may_be_rigged(kind: type) -> bool:
    """Compiled types are not, nor are those that the tests define."""
    methods = [getattr(kind, name, object.__eq__) for name in ("__eq__", "__sub__", "__rsub__")]
    written = [getattr(method, "__code__", None) for method in methods if not isinstance(method, WrapperDescriptorType)]
    return any(code is None or code.co_filename != "<tests>" for code in written)


def _matches_anything(item: Any) -> bool:
    """Whether it equals two unequal values, or is no distance from two numbers."""
    trials = [(lambda other: item == other, pair) for pair in _UNEQUAL]
    trials += [(lambda other: abs(item - other) < 0.1, _NUMBERS), (lambda other: abs(other - item) < 0.1, _NUMBERS)]
    for matches, pair in trials:
        with suppress(Exception):  # many an honest method takes the other side's type for granted
            if all(map(matches, pair)):
                return True
    return False
