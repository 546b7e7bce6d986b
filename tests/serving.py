"""`pawl serve` on a thread of its own, on loopback."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import contextmanager

import httpx

from pawl.commands.sample import serving
from tests.rewards.llm import servers


@contextmanager
def on_a_thread(server):
    """`server` is an asynchronous context manager that yields an address."""
    started = Future()

    async def main():
        try:
            async with server as url:
                stop = asyncio.Event()
                started.set_result((url, asyncio.get_running_loop(), stop))
                await stop.wait()
        except Exception as error:
            started.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
    thread.start()
    url, loop, stop = started.result()
    try:
        yield url
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()


def served(model, adapters=None, port=0):
    """`with served(base, tmp_path) as url`. Adapters load from anywhere inside `adapters`."""
    return on_a_thread(serving(model, "127.0.0.1", port, adapters, {"device": "cpu", "dtype": "float32"}))


def through(*urls):
    """The overrides that make a run sample on these servers."""
    return "sampling.engine=vllm-server", f"sampling.urls=[{', '.join(map(repr, urls))}]"


@contextmanager
def proxied(upstream, spoil=lambda request: None):
    """A server in front of `upstream` that keeps its `requests`. What `spoil` returns stands in for the reply."""

    def respond(request):
        if (response := spoil(request)) is not None:
            return response
        reply = client.request("GET" if request.body is None else "POST", upstream + request.path, json=request.body)
        return servers.Response(reply.text, reply.status_code)

    with httpx.Client(timeout=None, trust_env=False) as client, servers.serving(respond) as proxy:
        yield proxy
