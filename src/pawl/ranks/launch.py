"""Joining the processes that `torchrun` or `accelerate launch` started."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from pawl.errors import RunError
from pawl.ranks.link import SILENCE


@contextmanager
def joined() -> Iterator[Any]:
    """Yields a process group for links. Tensors go through the default group, which uses NCCL between GPUs."""
    try:
        if not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        dist.barrier(group := dist.new_group(backend="gloo", timeout=SILENCE))
    except (RuntimeError, ValueError) as error:
        fix = "Check the launcher's addresses. With several network interfaces, set GLOO_SOCKET_IFNAME."
        raise RunError(f"The ranks cannot reach each other: {str(error).splitlines()[0]} {fix}") from error
    atexit.unregister(_leave)  # after a failure, NCCL could wait at exit for a rank that is gone
    yield group
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
