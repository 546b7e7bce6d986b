"""Who may ask, and how much they may send."""

import secrets

from starlette.requests import Request

from pawl.endpoint import is_loopback
from pawl.server.bodies import Parsed, parse
from pawl.server.refusal import Refusal

MAX_BODY_BYTES = 4 * 2**20


def admit(request: Request, key: str | None) -> None:
    """With no key, the Host header keeps out web pages that have pointed a name of their own at this machine."""
    if key is None:
        if not is_loopback(request.url.hostname):
            raise Refusal("Without an API key, this server answers only at a loopback address.", 403)
    elif not secrets.compare_digest(request.headers.get("Authorization", "").encode(), f"Bearer {key}".encode()):
        raise Refusal("The API key is missing or wrong.", 401)


async def read_body(request: Request, kind: type[Parsed]) -> Parsed:
    """A web page can post to any address, but not with JSON's content type."""
    if request.headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal("Send JSON, with the header Content-Type: application/json.", 415)
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise Refusal(f"The request is too large: the limit is {MAX_BODY_BYTES >> 20} MB.", 413)
    return parse(kind, bytes(content))
