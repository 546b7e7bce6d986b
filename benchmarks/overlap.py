"""Asynchronous against synchronous training, with a judge that takes as long as a step's computation."""

import argparse
import json
import logging
import random
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean, median

from transformers import AutoTokenizer

import pawl
from benchmarks.workloads import WORKLOADS, rows

WORKLOAD = WORKLOADS["short"]


class SlowJudge(ThreadingHTTPServer):
    """Speaks the OpenAI API, and gives a random grade after `delay` seconds."""

    request_queue_size, delay = 512, 0.0

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            time.sleep(self.server.delay)
            message = {"role": "assistant", "content": f"Grade: {random.randint(1, 1000)}"}
            reply = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()


def train(model: str, judge: SlowJudge, steps: int, staleness: int) -> list[dict]:
    """Each step's metrics. The run has a folder of its own, so no grade comes from a cache."""
    url = f"http://127.0.0.1:{judge.server_port}/v1"
    reward = {"use": "judge", "url": url, "model": "slow", "rubric": "Is it good?", "scale": [1, 1000]}
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "model": {"name": model},
            "data": {"eval_size": 0},
            "rewards": [reward | {"concurrency": 256}],
            "sampling": dict.fromkeys(("min_completion_length", "max_completion_length"), WORKLOAD.answer_tokens),
            "train": {"max_steps": steps, "prompts_per_step": WORKLOAD.prompts_per_step, "max_staleness": staleness},
            "gate": {"enabled": False},
            "run": {"dir": Path(folder) / "run", "merge": False, "save_steps": 0},
        }
        run = pawl.train(config, "train.audit=false", rows=rows(WORKLOAD, steps, AutoTokenizer.from_pretrained(model)))
        return run.history


def main(model: str, steps: int, staleness: list[int]) -> None:
    logging.basicConfig(level=logging.ERROR)
    logging.getLogger("pawl").setLevel(logging.ERROR)
    judge = SlowJudge()
    judge.delay = median(line["step_seconds"] for line in train(model, judge, 4, 0)[1:])
    print(f"A step computes for {judge.delay:.2f} s, and the judge now takes as long.\n")
    print(
        f"| `max_staleness` | {steps} steps | Times faster | Trainer idle | Tokens trained |",
        "|---" * 5 + "|",
        sep="\n",
    )
    synchronous = None
    for limit in (0, *staleness):
        lines = train(model, judge, steps, limit)
        seconds = sum(line["step_seconds"] for line in lines)  # with the time that the pipeline takes to fill
        synchronous = synchronous or seconds
        idle, tokens = fmean(line["trainer_idle"] for line in lines), sum(line["trained_tokens"] for line in lines)
        print(f"| {limit} | {seconds:.1f} s | {synchronous / seconds:.2f} | {idle:.0%} | {tokens:,} |", flush=True)
    judge.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    parser.add_argument("--steps", type=int, default=16, help="in each timed run")
    parser.add_argument("--staleness", type=int, nargs="+", default=[1, 2], help="the limits to compare with 0")
    main(**vars(parser.parse_args()))
