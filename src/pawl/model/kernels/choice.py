"""Which kernels a model gets: the fastest that this machine can build, if they give what the plain ones do."""

import logging
from functools import cache
from importlib.util import find_spec

import torch

from pawl.model.hardware import dtype_name, is_out_of_memory
from pawl.model.kernels.check import Sizes, first_mismatch
from pawl.model.kernels.cpu.build import BuildError, load_library
from pawl.model.kernels.cpu.kernels import DTYPES, CpuKernels
from pawl.model.kernels.plain import Kernels

log = logging.getLogger(__name__)


def choose_kernels(sizes: Sizes, device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type not in ("cpu", "cuda"):
        return Kernels()
    if not (reason := _why_not(sizes, device, dtype)):
        try:
            return _compiled(device, dtype)
        except BuildError as error:  # the compiler has gone since they were checked
            reason = str(error)
    log.warning("Using plain PyTorch kernels, which are slower, because %s.", reason.rstrip("."))
    return Kernels()


def _compiled(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu":
        return CpuKernels(load_library(dtype), dtype)
    from pawl.model.kernels.cuda.kernels import CudaKernels

    return CudaKernels(device)


@cache
def _why_not(sizes: Sizes, device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cpu" and dtype not in DTYPES:
        return f"there are no compiled ones for {dtype_name(dtype)} on a CPU"
    if device.type == "cuda" and not find_spec("triton"):
        return "Triton is not installed"
    try:
        wrong = first_mismatch(_compiled(device, dtype), sizes, device, dtype)
    except BuildError as error:
        return str(error)
    except Exception as error:  # Triton's compiler and the driver raise errors of many kinds
        if is_out_of_memory(error):
            raise
        return f"the compiled ones failed here ({type(error).__name__}: {str(error).strip().splitlines()[-1:]})"
    return wrong and f"the compiled {wrong} kernel gave a wrong result here. Please report this"
