"""Servers on loopback: a small chat server with scripted replies, and a proxy that spoils a share of requests."""

import json
import math
import random
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@dataclass
class Request:
    path: str
    headers: dict
    body: dict | None

    @property
    def prompt(self):
        return self.body["messages"][-1]["content"]


@dataclass
class Response:
    body: object = ""
    status: int = 200
    headers: dict = field(default_factory=dict)


STALL, HANG_UP = Response("accepts the request and never answers"), Response("closes the connection")


def completion(text, first_tokens=None, finish_reason="stop", tokens=10):
    top = [{"token": token, "logprob": math.log(chance)} for token, chance in (first_tokens or {}).items()]
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    logprobs = {"logprobs": {"content": [{"token": text, "top_logprobs": top}]}} if top else {}
    return Response({"choices": [choice | logprobs], "usage": tokens and {"total_tokens": tokens}})


def refusal(status, message, **headers):
    return Response({"error": {"message": message}}, status, {name.replace("_", "-"): v for name, v in headers.items()})


def in_turn(*responses):
    """The last is repeated."""
    left = list(responses)
    return lambda _: left.pop(0) if len(left) > 1 else left[0]


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving(respond):
    """`respond` turns a Request into a Response, or into the model's words. The server has `url` and `requests`."""
    stopping = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests.append(request := Request(self.path, dict(self.headers), json.loads(content or "null")))
            response = respond(request)
            if response is STALL:
                stopping.wait()
            elif response is not HANG_UP:
                with suppress(ConnectionError):
                    self.send(completion(response) if isinstance(response, str) else response)

        do_GET = do_POST

        def send(self, response):
            content = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
            self.send_response(response.status)
            for name, value in {"Content-Length": len(content), **response.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}/v1", []
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            stopping.set()
            server.shutdown()


FAULTS = {
    "429": [refusal(429, "Rate limit reached. Grade: 1", Retry_After="0.05")],
    "time-out": [STALL],
    "garbage": [
        Response("<html>Bad gateway. Grade: 1</html>"),
        Response('{"choices": [{"message": {"content": "Grade: 1'),
        completion("I would give it 1 star."),
        completion("Grade: 1", finish_reason="length"),
    ],
}


class FaultyProxy:
    """For `serving`. Every fault holds a grade, for a careless reader to find."""

    def __init__(self, upstream, share=0.3, spares=lambda request: False):
        self._upstream, self._share, self._spares = upstream.removesuffix("/v1"), share, spares
        self._seen, self._lock = Counter(), threading.Lock()
        self._client = httpx.Client(timeout=None, trust_env=False)
        self.faults = Counter()
        self.passed = []
        """Each prompt that reached the real server, with the choice that came back."""

    def __call__(self, request):
        with self._lock:  # the draw goes by content, so that the order of arrival has no say
            self._seen[request.prompt] += 1
            draw = random.Random(f"{request.prompt}{self._seen[request.prompt]}")
            if draw.random() < self._share and not self._spares(request):
                self.faults[kind := draw.choice(list(FAULTS))] += 1
                return draw.choice(FAULTS[kind])
        reply = self._client.post(self._upstream + request.path, json=request.body)
        if reply.is_success:
            self.passed.append((request.prompt, reply.json()["choices"][0]))
        return Response(reply.text, reply.status_code)
