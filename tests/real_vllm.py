"""The real vLLM, from the environment whose Python is in PAWL_VLLM_PYTHON. It is no dependency of the tests."""

import os
import shlex
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

import pawl

_QUIET_AND_LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def python():
    return os.environ.get("PAWL_VLLM_PYTHON") or pytest.skip("PAWL_VLLM_PYTHON is not set")


def environment():
    return os.environ | _QUIET_AND_LOCAL | {"PYTHONPATH": str(Path(pawl.__file__).parents[1])}


def free_url():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{bound.getsockname()[1]}"


@contextmanager
def started(line, url, log):
    """Run a `vllm serve` line as pawl prints it. The command goes by its module, as builds for CPUs need."""
    assignments, _, arguments = line.partition(" vllm serve ")
    command = [python(), "-m", "vllm.entrypoints.openai.api_server", "--model", *shlex.split(arguments)]
    small = ["--enforce-eager", "--max-num-seqs", "16", "--max-num-batched-tokens", "512"]
    variables = environment() | dict(word.split("=") for word in assignments.split())
    with log.open("w") as output:
        server = subprocess.Popen(command + small, env=variables, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 900
        while not _is_healthy(url):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-5000:]
            time.sleep(1)
        yield url
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def _is_healthy(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.HTTPError:
        return False
