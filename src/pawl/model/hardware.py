"""Which device and number format to compute in, and how much memory there is."""

import ctypes
import mmap
import os
import platform
from functools import cache
from pathlib import Path

import psutil
import torch

from pawl.errors import InputError


def choose_device(setting: str) -> torch.device:
    """Under `torchrun`, each process takes the GPU of its local rank, unless the setting names one."""
    found = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if setting == "auto":
        setting = next(kind for kind, count in found.items() if count)
    if setting == "cuda" and found["cuda"] and (rank := os.environ.get("LOCAL_RANK", "")).isdecimal():
        if int(rank) >= found["cuda"]:
            cause = f"This process has local rank {rank}, and PyTorch finds {found['cuda']} GPUs on this machine."
            raise InputError(f"{cause} Start one process for each GPU.", "model.device")
        return torch.device("cuda", int(rank))
    device = torch.device(setting)
    if (device.index or 0) >= found[device.type]:
        raise InputError(f"PyTorch finds no {setting} device on this machine. Use auto or cpu.", "model.device")
    return device


def choose_dtype(setting: str, device: torch.device) -> torch.dtype:
    """For `auto`, 16 bits only where the hardware has them: emulated bfloat16 is several times slower than float32."""
    if setting != "auto":
        return getattr(torch, setting)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if device.type == "mps":
        return torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    threads = f"{torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}, {threads})"


def total_memory(device: torch.device) -> int:
    """The bytes that this process can count on.

    On CUDA that leaves out what others hold. Elsewhere it does not, so that a resumed run picks the same sizes.
    """
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        return min(allowed, free + torch.cuda.memory_reserved(device))
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    return min(psutil.virtual_memory().total, int(limit)) if limit.isdigit() else psutil.virtual_memory().total


def free_memory(device: torch.device) -> int:
    """Of a CUDA device, with what PyTorch holds and does not use."""
    return total_memory(device) - torch.cuda.memory_allocated(device)


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process began. MPS keeps no peak, so there it is what the driver holds now."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if platform.system() == "Windows":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse freed blocks. By default it unmaps each large tensor, and the next one faults in every page.

    Call this before any threads start, so that they share the main arena: only it can hold blocks of any size.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    trim_threshold, top_pad, mmap_max, arena_max = -1, -2, -4, -8
    for option, value in ((trim_threshold, -1), (top_pad, 2**26), (mmap_max, 0), (arena_max, 1)):
        libc.mallopt(option, value)
    # Stretch the heap now and ask for huge pages in it. This takes addresses, and no memory until they are used.
    libc.malloc.restype, size = ctypes.c_size_t, ctypes.c_size_t(total_memory(torch.device("cpu")) // 2)
    if start := libc.malloc(size):
        libc.madvise(ctypes.c_size_t(start - start % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_size_t(start))
