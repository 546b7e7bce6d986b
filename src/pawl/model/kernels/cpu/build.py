"""Compiling the C sources for this machine. The library is kept in the user's cache, so that happens once."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from platformdirs import user_cache_path

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent


class BuildError(Exception):
    """Its message completes "... because"."""


def load_library(dtype: torch.dtype, target: Sequence[str] = ()) -> ctypes.CDLL:
    """`target` replaces the flags that build for this processor."""
    flags = ["-O3", "-fPIC", "-shared", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"]
    flags += [*(target or _native_flags()), *_openmp_flags()]
    if dtype == torch.bfloat16:
        flags.append("-DBFLOAT16")
    # Its predefined macros name the compiler and the processor's instructions. Machines may share a home folder.
    macros = _run_compiler(*flags, "-dM", "-E", str(SOURCES / "kernels.h"))
    identity = hashlib.sha256(repr((flags, sorted(macros.splitlines()))).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        identity.update(source.read_bytes())
    library = user_cache_path("pawl") / f"kernels-{identity.hexdigest()[:16]}.so"
    try:
        if not library.exists():
            _compile(flags, library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(f"they cannot be loaded from {library.parent} ({error})") from error


def _compile(flags: list[str], library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:  # other processes may be doing the same
        built = Path(folder) / library.name
        _run_compiler(*flags, *map(str, sorted(SOURCES.glob("*.c"))), "-lm", "-o", str(built))
        built.replace(library)
    log.info("Compiled the CPU kernels, once for this machine, into %s.", library.parent)


def _run_compiler(*arguments: str) -> str:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        result = subprocess.run([*compiler, *arguments], capture_output=True, text=True, errors="replace", check=False)
    except OSError:
        raise BuildError(f"there is no C compiler ({compiler[0]}). Install gcc, or name one in CC") from None
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        raise BuildError(f"{compiler[0]} failed: {next((line for line in lines if 'error' in line), lines[0])}")
    return result.stdout


def _native_flags() -> list[str]:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return ["-march=native", "-mprefer-vector-width=512"] if is_x86 else ["-mcpu=native"]


def _openmp_flags() -> list[str]:
    """The kernels run on PyTorch's own threads. Apple's compiler has no OpenMP runtime, and PyTorch brings one."""
    if platform.system() == "Darwin":
        return ["-Xclang", "-fopenmp", "-undefined", "dynamic_lookup"]
    return ["-fopenmp"]
