"""Loading the user's Python, and finding their line in a traceback."""

import functools
import hashlib
import importlib
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pawl.errors import InputError, RunError, did_you_mean

FILE_MODULE_PREFIX = "_pawl_file_"
IN_MEMORY = "<object"

_LIBRARIES = ("<", f"{Path(__file__).parent}/", *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib")))
_siblings: dict[str, Path] = {}
"""The modules that loaded files imported from beside them, each with its folder."""


def load_object(spec: str) -> Any:
    """The object that `file.py:name` or `package.module:name` names. A file runs again only if it has changed."""
    source, _, name = spec.rpartition(":")
    if not (source and name):
        raise InputError(f'"{spec}" must have the form file.py:name or package.module:name.')
    path, is_file = Path(source), source.endswith(".py")
    if is_file and not path.is_file():
        nearby = (other.name for other in path.parent.glob("*.py"))
        raise InputError(f"There is no such file.{did_you_mean(path.name, nearby)}", source)
    try:
        found: Any = _run_file(path.resolve(), path.read_bytes()) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{source} could not be imported. {summary(error)}", place_of(error)) from error
    for part in name.split("."):
        if not hasattr(found, part):
            raise InputError(f'"{name}" is not defined here.{did_you_mean(part, dir(found))}', source)
        found = getattr(found, part)
    return found


def name_for_a_config(function: Callable[..., Any], place: int | str, may_import: bool = True) -> str:
    """`package.module:name` if another process would find the function there, and otherwise a stand-in."""
    named = next(
        layer for layer in layers(function) if hasattr(layer, "__name__") or not isinstance(layer, functools.partial)
    )
    name = getattr(named, "__name__", type(named).__name__).strip("<>")
    module = getattr(function, "__module__", None) or "__main__"
    is_importable = module != "__main__" and not module.startswith(FILE_MODULE_PREFIX)
    if may_import and is_importable and getattr(sys.modules.get(module), name, None) is function:
        return f"{module}:{name}"
    return f"{IN_MEMORY} {place}>:{name}"


def find_function(
    use: str, given: Mapping[str, Callable[..., Any]], kind: str = "reward", argument: str = "rewards=[...]"
) -> Callable[..., Any]:
    """`given` are those that were passed from Python, in `argument`."""
    if use.startswith(IN_MEMORY) and use not in given:
        raise InputError(
            f'The {kind} "{use.rpartition(":")[2]}" was passed from Python, and a config cannot hold its code. '
            f"Pass it again in {argument}, or put it in a file and name it as file.py:function."
        )
    function = given[use] if use in given else load_object(use)
    if isinstance(function, type):
        raise InputError(f"The {kind} {use} is a class. Give an instance of it.")
    if not callable(function):
        raise InputError(f"The {kind} {use} is a {type(function).__name__}, not a function.")
    return function


def layers(function: Any) -> list[Any]:
    """Where a callable's name, mark or `async` may be: on itself, under its partials, or on its `__call__`."""
    if isinstance(function, functools.partial):
        return [function, *layers(function.func)]
    return [function, type(function).__call__]


@contextmanager
def explained(who: str) -> Iterator[None]:
    """For the user's code, where whatever it raises ends the run."""
    try:
        yield
    except Exception as error:
        place = place_of(error)
        raise RunError(f"{f'{place}  ' if place else ''}{who} raised {summary(error)}") from error


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def place_of(error: BaseException) -> str | None:
    """`file:line` of the deepest frame that the user wrote, if they wrote any."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    return next((f"{file}:{line}" for file, line in reversed(places) if not file.startswith(_LIBRARIES)), None)


@functools.cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    # A name of its own, so that a file called math.py replaces nothing. Dataclasses and pickle look it up.
    name = FILE_MODULE_PREFIX + hashlib.sha256(bytes(path) + source).hexdigest()[:12]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    with _importing_from(path.parent):
        # Not through importlib, whose bytecode cache misses an edit of the same size within the same second.
        exec(compile(source, path, "exec"), vars(module))
    return module


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Put `folder` first on the path, as for a script. Afterwards it goes last, where it hides no library."""
    # Another project's common.py must not stand in for this one's.
    for name in [name for name, home in _siblings.items() if home != folder and (folder / f"{name}.py").is_file()]:
        del _siblings[name]
        sys.modules.pop(name, None)
    known = set(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        for name in set(sys.modules) - known:
            if (folder / f"{name}.py").is_file():
                _siblings[name] = folder
