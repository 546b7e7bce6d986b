"""The socket, and the web server on it."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from starlette.types import ASGIApp

from pawl.endpoint import is_loopback
from pawl.errors import InputError

KEY_VARIABLE = "PAWL_API_KEY"


def required_key(host: str) -> str | None:
    """A key that is set applies on loopback too."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The key in {KEY_VARIABLE} must be plain ASCII.")
    if not key and not is_loopback(host):
        fix = f"Put one in the environment variable {KEY_VARIABLE}, or leave out --host."
        raise InputError(f'Other machines could reach "{host}", so it needs an API key. {fix}', "--host")
    return key or None


def bind(host: str, port: int) -> socket.socket:
    """It does not listen yet. Until the model is ready, clients are refused and not kept waiting."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if os.name == "posix":  # so that a restart need not wait for old connections to expire
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host, port))
    except (OSError, OverflowError, TypeError) as error:
        bound.close()
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port.") from None
    return bound


@asynccontextmanager
async def listening(app: ASGIApp, bound: socket.socket) -> AsyncIterator[str]:
    """Yields the address. Requests that are under way at the end are cut off, and clients can send them elsewhere."""
    options = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_keep_alive=30)
    server = uvicorn.Server(options)
    bound.listen(options.backlog)
    running = asyncio.create_task(server.serve([bound]))
    host, port = bound.getsockname()[:2]
    try:
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        server.should_exit = True
        while not running.done():
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([running], timeout=0.05)
        running.result()
