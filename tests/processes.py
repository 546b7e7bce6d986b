"""Processes that begin at once: each is forked from one that has imported torch already."""

import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["tests.tiny", "pawl.commands.train", "transformers.models.llama.modeling_llama"])


class Forked:
    """The part of `subprocess.Popen` that tests use."""

    def __init__(self, process, outputs):
        self._process, self._outputs, self.pid = process, outputs, process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def communicate(self, timeout=600):
        self._process.join(timeout)
        assert not self._process.is_alive(), "it did not end"
        return tuple(path.read_text() for path in self._outputs)


@contextmanager
def forked(module, *arguments, environment, before=None):
    """Like `python -m MODULE`, after a call to `before`. It skips the interpreter's own teardown."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = forks.Process(target=_run, args=([module, *map(str, arguments)], environment, before, outputs))
        process.start()
        try:
            yield Forked(process, outputs)
        finally:
            process.kill()
            process.join()


def _run(command, environment, before, outputs):
    import torch

    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    os.environ.update(environment)
    if threads := environment.get("OMP_NUM_THREADS"):  # torch has read it already
        torch.set_num_threads(int(threads))
    if before:
        before()
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)
