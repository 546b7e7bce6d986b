"""The real Ollama and `llama-server`, on loopback, if they are on the PATH. Neither is a dependency of the tests."""

import os
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.real_vllm import free_url


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on the PATH")


@contextmanager
def _listening(command, health, log, variables=None):
    with log.open("w") as output:
        server = subprocess.Popen(command, env=variables, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 120
        while True:
            with suppress(httpx.HTTPError):
                if httpx.get(health, trust_env=False).is_success:
                    break
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-5000:]
            time.sleep(0.1)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@contextmanager
def ollama(home):
    """Yields its URL, and a function that runs one of its command lines and returns the output."""
    require("ollama")
    url = free_url()
    variables = os.environ | {"HOME": str(home), "OLLAMA_MODELS": str(home), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}

    def run(line):
        done = subprocess.run(shlex.split(line), env=variables, input="", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with _listening(["ollama", "serve"], url, home / "ollama.log", variables):
        yield url, run


@contextmanager
def llama_server(line, log):
    """Run a `llama-server` line on a free port."""
    require("llama-server")
    url = free_url()
    with _listening([*shlex.split(line), "--port", url.rpartition(":")[2], "--threads", "1"], f"{url}/health", log):
        yield url
