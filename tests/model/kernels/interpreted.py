"""The CUDA kernels on a CPU, in a process that was not started with TRITON_INTERPRET=1.

    with interpreted() as kernels:
        ...

The interpreter's bfloat16 products are wrong, so use float32 or float16. It runs one kernel at a time: no two threads
may launch at once.
"""

from contextlib import contextmanager
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from pawl.model.kernels.cuda.kernels import CudaKernels


class Launch(NamedTuple):
    kernel: JITFunction
    grid: tuple
    arguments: tuple
    settings: dict


def kernels_for(capability=None, processors=1):
    kernels = CudaKernels(torch.device("cpu"), capability)
    kernels._card = kernels._card._replace(processors=processors)
    return kernels


@contextmanager
def recorded(run=False):
    """Yields a list that each launch is added to."""
    launches, start = [], JITFunction.run

    def record(kernel, *arguments, grid, warmup, **settings):
        launches.append(Launch(kernel, grid, arguments, settings))
        if run:
            start(kernel, *arguments, grid=grid, warmup=warmup, **settings)

    with patch.object(JITFunction, "run", record):
        yield launches


@contextmanager
def interpreted(capability=None, processors=1):
    """Triton is as it was afterwards, so the same process can still compile."""
    kernels = kernels_for(capability, processors)
    # The interpreter would patch the language again for each launch and inner call, and undo only some of that.
    language = interpreter._patch_lang(_modules_to_patch)
    try:
        with (
            patch.object(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope()),
            patch.object(JITFunction, "run", _run),
            patch.object(JITFunction, "__call__", _call),
        ):
            yield kernels
    finally:
        language.restore()


def _modules_to_patch():
    """The interpreter finds them among a function's globals."""
    return tl, core


@cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _run(kernel, *arguments, **settings):
    with np.errstate(all="ignore"):  # padding rows hold anything
        _interpreted(kernel.fn).run(*arguments, **settings)


def _call(function, *arguments, **settings):
    return _interpreted(function.fn)(*arguments, **settings)
