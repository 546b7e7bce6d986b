"""Real servers on loopback, and a way to play on them without a model.

Each poses numbered cases. An action is `{"pick": N}`, and earns 1 if N is the case's number.
"""

import json
import random
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pawl import threads
from pawl.config.load import load_config
from pawl.envs.load import Sources, load_envs
from pawl.types import EnvFailure


class Flat:
    """One global episode. Tests override `reset` and `step`, which may return a status with the reply."""

    def __init__(self, seeded=False, cases=10**6):
        self.seeded, self.cases, self.choose, self.requests = seeded, cases, random.Random(0), []
        self.case = self.key = None

    def reset(self, body):
        self.case = (body["seed"] if self.seeded else self.choose.randrange(10**9)) % self.cases
        return {"case": self.case}

    def step(self, body):
        return {"observation": {"reward": float(body["payload"].get("pick") == self.case)}}


@contextmanager
def flat_server(flat):
    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            flat.requests.append((self.path, body))
            if flat.key and self.headers["Authorization"] != f"Bearer {flat.key}":
                reply = 401, {"detail": "who are you?"}
            elif (reply := getattr(flat, self.path[1:])(body)) is None:
                self.close_connection = True
                return
            status, content = reply if isinstance(reply, tuple) else (200, reply)
            self.send_response(status)
            self.send_header("Content-Length", str(len(text := json.dumps(content).encode())))
            self.end_headers()
            self.wfile.write(text)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client that has timed out
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Host:
    """An ASGI app under uvicorn. It can be stopped, and started again on the same port."""

    def __init__(self, app):
        self.app, self.port, self._thread = app, 0, None

    def start(self):
        import uvicorn

        listener = socket.create_server(("127.0.0.1", self.port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._server = uvicorn.Server(uvicorn.Config(self.app, log_config=None, log_level="critical", lifespan="off"))
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        while not self._server.started and self._thread.is_alive():
            time.sleep(0.005)
        return self

    def stop(self):
        self._server.should_exit = True
        self._thread.join(60)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


def settings(url, use, eval_size=2, watch_size=0, **env):
    return {
        "model": {"name": "owner/unused"},
        "env": {"use": use, "url": url, "num_prompts": 4, "retries": 0, **env},
        "data": {"eval_size": eval_size, "watch_size": watch_size},
        "run": {"eval_steps": int(watch_size > 0)},
    }


def connect(url, use, **changes):
    """The environments' builder, and its splits."""
    config = load_config(settings(url, use, **changes), ())
    with threads.EventLoop() as loop:
        return load_envs(config, Sources(None, None, []), None, None, loop, exact=False)


def run(env_builder, job):
    async def closing():
        try:
            return await job
        finally:
            await env_builder.close()

    return threads.run(closing())


def said(answer):
    return {"role": "assistant", "content": answer if isinstance(answer, str) else json.dumps(answer)}


def case_of(row):
    return row.values["observation"]["case"]


def right(row):
    return {"pick": case_of(row)}


async def episode(problem, *answers):
    """Its steps, with the failure in place of the last if there is one. An answer may be a function of the row."""
    env, steps = problem.new_env(0), []
    try:
        assert await env.reset(problem.row) == problem.row.messages
        for answer in answers:
            steps.append(await env.step(said(answer(problem.row) if callable(answer) else answer)))
    except EnvFailure as failure:
        steps.append(failure)
    finally:
        await env.close()
    return steps


async def group(env_builder, row, *answers):
    """What each answer earns in an episode of its own, or why it is unscored."""
    async with env_builder.open_group(row, 0) as problem:
        ends = await threads.all_of(episode(problem, answer) for answer in answers)
    return [str(end) if isinstance(end, EnvFailure) else end.reward for (end,) in ends]


async def conversation(env_builder, row, *answers):
    async with env_builder.open_group(row, 0) as problem:
        return await episode(problem, *answers)
