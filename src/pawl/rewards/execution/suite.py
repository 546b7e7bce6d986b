"""A row's tests as one program, refused if it would pass whatever the answer."""

import ast
import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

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
        raise ValueError("is not Python code, or a list of pieces of it")
    tree = _parse(source := "\n".join(parts))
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
